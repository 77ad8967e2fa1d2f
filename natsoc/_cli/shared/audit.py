"""What `check --deep` and `repair` look for in the messages themselves."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from natsoc._cli.shared.aggregates import Aggregates, stored_guards
from natsoc._cli.shared.scan import Condition, Walk, walk
from natsoc._cli.shared.terminal import plural, say
from natsoc._errors import REPAIR_EVENT, REPAIR_STREAM, DecodeError
from natsoc._format import headers
from natsoc._format.commits import MAX_MESSAGES, is_marker, read_stamp
from natsoc._format.events import next_version
from natsoc._format.record import Record, find_header, was_ingested, was_sourced
from natsoc._format.removals import is_removal
from natsoc._log.jetstream import Finding
from natsoc._log.read.commits import is_whole
from natsoc._log.session import Session

SHOWN = 10
"""How many findings of each kind are shown. The others are only counted."""

_BATCH = headers.needle("Nats-Batch-Id")


class _FindingKind(NamedTuple):
    name: str
    fatal: bool
    cure: str


_VERSION_GAP = _FindingKind(
    "version gaps", fatal=True, cure="it cannot be loaded until the missing events are restored"
)
_REPEATED_VERSION = _FindingKind(
    "repeated versions",
    fatal=True,
    cure="two writers decided on one state, or the layout is another (give --layout); append an "
    "event that corrects it, and make every writer use the aggregate's guard filter",
)
_UNREADABLE_VERSION = _FindingKind("unreadable versions", fatal=True, cure=REPAIR_EVENT)
_TORN_COMMIT = _FindingKind(
    "torn commits", fatal=True, cure=f"restore the rest from a backup, or {REPAIR_STREAM}"
)
_UNGUARDED_WRITE = _FindingKind(
    "unguarded writes",
    fatal=False,
    cure="on a cluster such a write can slip past another's guard, so make every writer use "
    "exactly that filter",
)


class EventCheck(Protocol):
    """A further check of each event, which shares the audit's pass over the stream."""

    async def prepare(self, session: Session, page: list[Record]) -> None:
        """Do the I/O for a page of messages, before `add` gets any of them."""

    def add(self, record: Record, aggregate: str, is_lost: bool) -> None:
        """`is_lost` says that a load would stop at this event's version, before any decoding."""


class Audit:
    """Takes a stream's commits in order, and checks their wholeness, versions and guards."""

    def __init__(self, aggregates: Aggregates, mirror: bool, checks: Sequence[EventCheck]) -> None:
        self.messages = 0
        self.findings: list[Finding] = []
        """The first few findings of each kind."""
        self.versions: dict[str, int] = {}
        """The latest version of each aggregate, by its filter."""
        self.fatal: Counter[bool] = Counter()
        """How many findings are fatal and how many are not, shown or otherwise."""
        self.has_learnt_layout = False
        """If so, earlier messages may have been put in the wrong aggregates."""
        self.torn: list[list[Record]] = []
        self.after_tear: Record | None = None
        """The first event that follows a torn commit in one of its aggregates."""
        self._torn_aggregates: set[str] = set()
        self._aggregates = aggregates
        self._mirror = mirror
        self._checks = checks
        self._foreign_batch: list[Record] = []
        self._batch: bytes | None = None
        self._batch_guards: set[str] = set()
        self._counts: Counter[_FindingKind] = Counter()

    def add(self, commit: list[Record], condition: Condition) -> None:
        # Another program's messages are commits of one, but a guard covers their whole batch.
        batch = None if read_stamp(commit[0]) else find_header(commit[0], _BATCH)
        held = self._foreign_batch
        if held and (batch != find_header(held[0], _BATCH) or len(held) == MAX_MESSAGES):
            self._check_foreign_batch()
        if batch:
            self._foreign_batch += commit
        # A mirror may still be copying the end of its last commit.
        elif not (self._mirror and condition is Condition.UNFINISHED):
            self._check(commit, condition)

    def finish(self) -> None:
        self._check_foreign_batch()
        for kind, count in self._counts.items():
            if count > SHOWN:
                more = f"{count - SHOWN:,} more {kind.name}"
                self.findings.append(Finding(kind.fatal, more, "as above"))

    def _check_foreign_batch(self) -> None:
        if self._foreign_batch:
            self._check(self._foreign_batch, Condition.WHOLE)
        self._foreign_batch = []

    def _check(self, commit: list[Record], condition: Condition) -> None:
        self.has_learnt_layout |= self._aggregates.learn(commit)
        records = [record for record in commit if not is_marker(record)]
        self.messages += len(records)
        guards = self._guards_over(commit, records)
        is_torn = condition in (Condition.TORN, Condition.UNFINISHED)
        if is_torn:
            self.torn.append(commit)
        # The guard of a whole commit may have been on a message that was purged since.
        lacks_guards = condition is Condition.WHOLE and not is_whole(commit)
        stamp = None if condition is Condition.WHOLE else read_stamp(commit[0])
        if stamp:
            self._note(
                _TORN_COMMIT,
                f"commit {stamp.commit} at sequence {commit[0].sequence} is torn: it has "
                f"{len(records)} of its {stamp.size} messages",
            )
        for record in records:
            filter = self._aggregates.filter(record.subject)
            aggregate = filter or record.subject
            is_lost = self._check_version(aggregate, record)
            if is_torn:
                self._torn_aggregates.add(aggregate)
            elif aggregate in self._torn_aggregates and self.after_tear is None:
                self.after_tear = record
            for check in self._checks:
                check.add(record, aggregate, is_lost)
            # A copy has lost the guards that its original was written under.
            copied = self._mirror or was_ingested(record) or was_sourced(record)
            if filter and filter not in guards and not copied and not lacks_guards:
                self._note(
                    _UNGUARDED_WRITE,
                    f"the write to {record.subject} at sequence {record.sequence} lacks its "
                    f"aggregate's guard filter {filter}",
                )

    def _guards_over(self, commit: list[Record], records: list[Record]) -> set[str]:
        """The filters that guarded a commit. `records` are its messages without the markers.

        The server takes a guard on a literal subject only on a batch's first write to that subject.
        So such a guard also counts for the later commits of the same batch.
        """
        guards = stored_guards(commit)
        batch = find_header(commit[0], _BATCH)
        if batch is None or batch != self._batch:
            self._batch = batch
            self._batch_guards = set()
        self._batch_guards.update(guards.intersection(record.subject for record in records))
        return guards | self._batch_guards

    def _check_version(self, filter: str, record: Record) -> bool:
        """Returns whether the event's version makes a load of its aggregate fail."""
        previous = self.versions.get(filter, 0)
        try:
            version = next_version(record, previous)
        except DecodeError as error:
            self._note(_UNREADABLE_VERSION, str(error))
            self.versions[filter] = previous + 1
            return True
        self.versions[filter] = version
        where = f"at sequence {record.sequence}"
        # A purge deletes all that comes before the `Removed`, so a gap there is no fault.
        is_gap = version > previous + 1 and not is_removal(record)
        if is_gap:
            problem = f"{filter} has a gap from version {previous} to {version} {where}"
            self._note(_VERSION_GAP, problem)
        elif version <= previous:
            self._note(_REPEATED_VERSION, f"{filter} repeats version {version} {where}")
        return is_gap

    def _note(self, kind: _FindingKind, problem: str) -> None:
        self._counts[kind] += 1
        self.fatal[kind.fatal] += 1
        if self._counts[kind] <= SHOWN:
            self.findings.append(Finding(kind.fatal, problem, kind.cure))


async def run_audit(
    session: Session, aggregates: Aggregates, checks: Sequence[EventCheck] = ()
) -> tuple[Audit, Walk]:
    """Audit the whole stream, and do so again if the first pass has learnt a layout."""
    audit, walked = await _one_pass(session, "Checking", aggregates, checks)
    if audit.has_learnt_layout:
        # The checks go by their stores' own layouts, which a learnt layout never overrides.
        audit, walked = await _one_pass(session, "Checking by layout", aggregates, ())
    await walked.confirm_left_over(session)
    return audit, walked


async def _one_pass(
    session: Session, action: str, aggregates: Aggregates, checks: Sequence[EventCheck]
) -> tuple[Audit, Walk]:
    async def prepare(page: list[Record]) -> None:
        for check in checks:
            await check.prepare(session, page)

    audit = Audit(aggregates, session.stream.is_mirror, checks)
    walked = await walk(session, action, audit.add, prepare)
    audit.finish()
    return audit, walked


def gap_findings(session: Session, walked: Walk) -> list[Finding]:
    """Findings on messages that are gone and not recorded, or recorded and not gone."""
    stream = session.stream.name
    findings = missing_findings(stream, walked.missing.count, walked.head)
    torn = len(walked.torn_left_over)
    if torn:
        problem = f"a repair has left {plural(torn, 'message')} of torn commits in stream {stream}"
        findings.append(Finding(True, problem, REPAIR_STREAM))
    purged = walked.left_over.count - torn
    if purged:
        problem = f"a purge has yet to delete {plural(purged, 'message')} from stream {stream}"
        findings.append(Finding(False, problem, "unless it is still running, run it again"))
    return findings


def missing_findings(stream: str, missing: int, head: int) -> list[Finding]:
    if missing <= 0:
        return []
    problem = (
        f"stream {stream} lacks {missing:,} of its {plural(head, 'sequence')}, so a new projection "
        "stops with HistoryLost"
    )
    return [Finding(False, problem, f"restore them; or to go on without them, {REPAIR_STREAM}")]


def show_findings(findings: Sequence[Finding]) -> None:
    for finding in sorted(findings, key=lambda finding: not finding.fatal):
        label, style = ("error: ", "bold red") if finding.fatal else ("warning: ", "yellow")
        say(finding.problem, label, style)
        say(finding.cure, "  cure: ", "dim")
