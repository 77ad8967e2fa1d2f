"""Settling a write with no ack of success: from what is known to the next action, with no I/O.

A write that was not answered may be stored, or may yet be, so a later refusal proves nothing: the
write's own first send may be what moved its guard. It is settled once it is found, or once a
guard has moved past it for good. Until then it is resent, which its guard or its id makes safe.
"""

from collections.abc import Iterator
from enum import Enum
from types import MappingProxyType
from typing import Literal, NamedTuple, Self

from natsoc._log.write.commit import Guards
from natsoc._wire.acks import NOT_SENT, READ_FIRST, WRONG_SEQUENCE, Ack, Verdict


class Receipt(NamedTuple):
    sequence: int  # of the commit's last message
    duplicate: bool  # An earlier call under the same key stored it.


class StaleGuard(NamedTuple):
    filter: str
    actual: int


class Lookup(Enum):
    """A question to the stream. `lookup.py` asks it."""

    KEY_OWNER = "whether the commit that has the key is this call's, or an earlier call's"
    AFTER_CUT = "whether the commit was stored before the server ran out of storage"
    GUARDS = "which guards have failed, since an ack does not say"
    GUARDS_AGAIN = "the same, of a leader that is confirmed to have a majority"
    UNDER_GUARDS = "whether this commit is what moved a guard"
    STREAM_END = "whether the stream ends in a part of this commit"
    WINDOW = "whether the duplicate window has its message id"
    SCAN = "whether any message since the first send has that id"


NextAction = Receipt | StaleGuard | Lookup | Literal["resend", "reject"]


class Known(NamedTuple):
    guards: Guards
    key_marker: str | None
    """The guard that keeps a permanent key. If it fails, the write is a duplicate."""
    keyed: bool
    search_key: bool
    """Whether a conflict is first checked for being an earlier call under the same key."""
    replicated: bool
    moves_a_guard: bool
    within_window: bool = True
    """Whether the server is sure to remember the message id of the first send."""
    unanswered: bool = False
    """Whether a send may have been stored, or may yet be."""
    unanswered_before: bool = False
    """The same, for the sends before the latest. After one silence, a resend is the quickest test.
    """
    doubted: bool = False
    """Whether a send was refused by what may be a deposed leader. As a partition ends, that one
    and its successor both hear a write, and the refusal is quicker than the storing."""
    # The rest is the latest ack, and what was looked up since.
    ack: Ack = NOT_SENT
    asked: frozenset[Lookup] = frozenset()
    lookup_failed: bool = False
    failed_guards: Guards = MappingProxyType({})
    """The guards that do not hold, each with the sequence found instead."""
    displaced: bool = False
    """Whether another commit stands where this one would, had it passed its guard."""
    key_at: int = 0  # where the duplicate window has the message id
    found: Receipt | None = None

    @property
    def may_be_stored(self) -> bool:
        return self.unanswered or self.doubted

    @property
    def may_resend(self) -> bool:
        """Only a guard or the message id can stop a second copy."""
        return not self.may_be_stored or self.moves_a_guard or self.within_window

    def after_ack(self, ack: Ack) -> Self:
        certain = _binds_every_leader(self, ack)
        names_guard = certain and ack.verdict is Verdict.STALE and len(self.guards) == 1
        return self._replace(
            unanswered=self.unanswered or ack.verdict is Verdict.SILENT,
            unanswered_before=self.unanswered,
            doubted=self.doubted or not certain,
            ack=ack,
            asked=frozenset([Lookup.GUARDS, Lookup.GUARDS_AGAIN] if names_guard else ()),
            lookup_failed=False,
            failed_guards=dict.fromkeys(self.guards, ack.sequence) if names_guard else {},
            displaced=False,
            key_at=ack.sequence if ack.verdict is Verdict.DUPLICATE else 0,
        )

    def after_lookup_error(self, lookup: Lookup) -> Self:
        if lookup is Lookup.WINDOW and not self.may_resend:
            return self  # The window has closed meanwhile, and a scan takes over.
        cut = self.ack.verdict is Verdict.CUT
        return self._replace(lookup_failed=True, unanswered=self.unanswered or cut)


def next_action(known: Known) -> NextAction:
    if known.found:
        return known.found
    if not known.lookup_failed:
        if known.key_at:
            may_be_own = known.keyed and known.may_be_stored
            return Lookup.KEY_OWNER if may_be_own else Receipt(known.key_at, duplicate=known.keyed)
        for lookup in _needed_lookups(known):
            if lookup not in known.asked:
                return lookup
        if stale := _stale_guard(known):
            return stale
    refused = known.ack.verdict in (Verdict.REFUSED, Verdict.CUT)
    return "reject" if refused and not known.unanswered else "resend"


def _needed_lookups(known: Known) -> Iterator[Lookup]:
    ack = known.ack
    must_search = known.unanswered_before or not known.may_resend
    duplicate = ack.verdict is Verdict.DUPLICATE
    if ack.verdict is Verdict.CUT:
        yield Lookup.AFTER_CUT
    # Guards are read first: once one has moved, this commit is either stored or never will be.
    if known.guards and (must_search or ack.code == WRONG_SEQUENCE):
        yield Lookup.GUARDS
        failed = known.failed_guards.items()
        if known.doubted and any(actual < known.guards[filter] for filter, actual in failed):
            yield Lookup.GUARDS_AGAIN
    search_key = known.search_key or known.key_marker in known.failed_guards
    if must_search or duplicate or (known.failed_guards and (search_key or known.doubted)):
        yield Lookup.UNDER_GUARDS
        if must_search:
            yield Lookup.STREAM_END
        if must_search or duplicate or search_key or not known.displaced:
            yield Lookup.WINDOW if known.may_resend else Lookup.SCAN


def _stale_guard(known: Known) -> StaleGuard | None:
    if known.ack.verdict is Verdict.DUPLICATE:
        return None  # The key is stored, though it was not found just now.
    refused = known.ack.verdict is Verdict.STALE and not known.unanswered
    for filter, actual in known.failed_guards.items():
        # A guard below the actual sequence can never pass. One above it might yet.
        if filter != known.key_marker and (refused or actual > known.guards[filter]):
            return StaleGuard(filter, actual)
    return None


def _binds_every_leader(known: Known, ack: Ack) -> bool:
    """Whether no leader heard the send, or every leader must answer it as this one did."""
    if not known.replicated:
        return True
    if ack.verdict is Verdict.STALE and len(known.guards) == 1:
        ((filter, expected),) = known.guards.items()
        # For the whole stream, a leader also counts writes that it proposed and could not store.
        return ack.sequence > expected and filter != ">"
    lasting = ack.verdict in (Verdict.DUPLICATE, Verdict.REFUSED, Verdict.CUT)
    return lasting or not ack.code or ack is READ_FIRST
