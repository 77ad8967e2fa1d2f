"""Trying the application's code on a store's whole history, for `check --deep --with`."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from natsoc._cli.check.causes import Cause, describe_raise, why_undecodable
from natsoc._cli.check.dropped import Dropped
from natsoc._cli.shared.application import StoreCode
from natsoc._cli.shared.terminal import plural
from natsoc._domain.event import Event
from natsoc._domain.history.fold import NoState
from natsoc._domain.history.states import States
from natsoc._domain.personal.sealing import Opened, Secrets
from natsoc._domain.personal.split import join
from natsoc._domain.values.losses import find_losses
from natsoc._errors import REPAIR_EVENT
from natsoc._format.commits import is_marker
from natsoc._format.events import stored_revision
from natsoc._format.record import Record
from natsoc._format.removals import is_removal
from natsoc._log.jetstream import Finding
from natsoc._log.session import Session

MOST_GROUPS = 50
"""Groups of failures for each store. Under a wrong layout, each event can make a group."""
MOST_LISTED = 100
"""Sequences that one finding lists."""

_FAILURES = (Exception, SystemExit)  # An exit with status 0 would pass for a successful check.
_RETURNS_NONE = Cause(
    "evolve returns None",
    "return the state, or if None is one, annotate evolve's result with `| None`",
)
_VARIES = Cause(
    "it has another value at each read", "make upcast and the validators use only the stored data"
)
_UNESCAPED = Cause(
    "its id is not escaped as natsoc's are",
    "export the stream, escape those ids as docs/format.md says, and import it",
)


class Trial:
    """Takes a stream's events in order, decodes those of one store, and folds them.

    It keeps a state for each aggregate and repository. Failures with the same event name and the
    same cause form a group, and each group becomes one finding.
    """

    def __init__(self, code: StoreCode) -> None:
        self._codec = code.codec
        self._folds = {target: _TrialStates(states) for target, states in code.repositories.items()}
        self._store = f"store {code.codec.store}"
        self._events = 0
        self._aggregates: set[str] = set()
        self._unreadable: set[str] = set()
        self._counts: Counter[tuple[str, Cause]] = Counter()
        self._first: dict[tuple[str, Cause], int] = {}
        self._ungrouped = 0
        self._dropped = Dropped()
        self._secrets: dict[int, Secrets] = {}  # by sequence, until `add` takes them
        self._in_the_clear: dict[str, list[int]] = {}  # sequences, by marked field

    async def prepare(self, session: Session, page: list[Record]) -> None:
        """Decrypt the personal values of the store's events in `page`."""
        codec = self._codec
        if codec.sealing:
            own = [r for r in page if codec.layout.matches(r.subject) and not is_marker(r)]
            self._secrets |= await codec.unseal(session, own, session.deadline())

    def add(self, record: Record, aggregate: str, is_lost: bool) -> None:
        codec = self._codec
        if not codec.layout.matches(record.subject):
            return
        self._events += 1
        self._aggregates.add(aggregate)
        if is_lost:
            self._unreadable.add(aggregate)
        secrets = self._secrets.pop(record.sequence, None)
        if not codec.layout.can_reach(record.subject):
            self._unreadable.add(aggregate)
            return self._note(f"{self._store} cannot reach", record, _UNESCAPED)
        try:
            event = codec.decode(record, secrets)
        except _FAILURES as error:
            self._unreadable.add(aggregate)
            cause = why_undecodable(codec, record, secrets, error)
            return self._note(f"{self._store} cannot decode", record, cause)
        if event is not None:
            self._look_closely(record, secrets, event)
        if aggregate in self._unreadable or is_removal(record):
            return
        for index, (target, folding) in enumerate(self._folds.items()):
            if index > 0:
                # A state may keep and change an event's lists, so repositories share no event.
                event = codec.decode(record, secrets)
            if failure := folding.add(aggregate, event):
                self._note(f"{target} cannot fold", record, failure)

    def _look_closely(self, record: Record, secrets: Secrets | None, event: Event) -> None:
        """Find what raises no error: personal values in the clear, varying reads, unread fields."""
        codec = self._codec
        for mark in codec.marked.keyless.in_the_clear(record, secrets):
            field = f"{type(event).__name__}.{mark.field}"
            self._in_the_clear.setdefault(field, []).append(record.sequence)
        payload = codec.by_name[event.__event_name__]
        assert payload
        data = record.data or b"{}"
        if isinstance(secrets, Opened):
            data, _ = join(data, secrets.parts)
        revision = stored_revision(record, may_be_encrypted=True)
        runs_code = payload.runs_own_code or revision < payload.revision
        if runs_code and self._reads_otherwise(record, secrets, event):
            return self._note(f"{self._store} has no one reading of", record, _VARIES)
        for name in sorted(self._dropped.find(payload, event, data, revision)):
            cause = Cause(
                f"it has the field {name!r:.80}, which {type(event).__name__} lacks",
                "if that was renamed, raise the revision and write upcast; if it was removed, list "
                "it in the class's dropped=",
            )
            self._note(f"{self._store} reads only part of", record, cause)

    def _reads_otherwise(self, record: Record, secrets: Secrets | None, event: Event) -> bool:
        """Whether decoding the record a second time gives another event."""
        try:
            again = self._codec.decode(record, secrets)
        except _FAILURES:
            return True
        if again is None:
            return True
        for name, value in vars(event).items():
            if any(find_losses(value, vars(again).get(name), name)):
                return True
        return False

    def findings(self) -> Iterator[Finding]:
        for (what, cause), first in self._first.items():
            events = f"{plural(self._counts[what, cause], 'event')}, first at sequence {first}"
            yield Finding(True, f"{what} ({events}): {cause.problem}", cause.cure)
        if self._ungrouped:
            more = plural(self._ungrouped, "more failure")
            yield Finding(True, f"{self._store} has {more}", "mend those above, and check again")
        for field, sequences in self._in_the_clear.items():
            listed = ", ".join(map(str, sequences[:MOST_LISTED]))
            if len(sequences) > MOST_LISTED:
                listed += ", ..."
            yield Finding(
                True,
                f"{self._store} has {field} in the clear in {plural(len(sequences), 'event')}, "
                f"at sequence {listed}",
                f"erase can only hide them, so remove and purge each aggregate, or {REPAIR_EVENT}",
            )

    def summary(self) -> Iterator[str]:
        total = plural(len(self._aggregates), "aggregate")
        unreadable = f"{len(self._unreadable):,} of {total} cannot be read"
        yield f"Store {self._codec.store}: {plural(self._events, 'event')}; {unreadable}."
        for target, folding in self._folds.items():
            failed = len(self._unreadable | folding.failed)
            yield f"Repository {target}: {failed:,} of {total} cannot be loaded."

    def _note(self, failure: str, record: Record, cause: Cause) -> None:
        name = self._codec.name_of(record) or "what has no name"
        group = f"{failure} {name:.80}", cause
        if group in self._first or len(self._first) < MOST_GROUPS:
            self._first.setdefault(group, record.sequence)
            self._counts[group] += 1
        else:
            self._ungrouped += 1


class _TrialStates:
    """One repository's states. It folds them itself: `replay` would copy a state at each event."""

    def __init__(self, states: States[Any, Any]) -> None:
        self.failed: set[str] = set()
        self._initial = states.initial
        self._fold = states.fold
        self._states: dict[str, Any] = {}

    def add(self, aggregate: str, event: Event | None) -> Cause | None:
        """Fold `event`, which is `None` if the store ignores it. Returns the cause of any failure.

        An aggregate that has failed is not folded any further.
        """
        if aggregate in self.failed:
            return None
        if cause := self._evolve(aggregate, event):
            self.failed.add(aggregate)
        return cause

    def _evolve(self, aggregate: str, event: Event | None) -> Cause | None:
        states = self._states
        step = "initial"
        try:
            state = states.pop(aggregate) if aggregate in states else self._initial().lend()
            if event is not None:
                step = "evolve"
                state = self._fold.after(state, event)
        except NoState:
            return _RETURNS_NONE
        except _FAILURES as error:
            cure = "accept all stored events" if step == "evolve" else "return a copyable state"
            return Cause(f"{step} {describe_raise(error)}", f"make {step} {cure}")
        states[aggregate] = state
        return None
