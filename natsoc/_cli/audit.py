"""What `check --deep` looks for in the messages themselves."""

from collections import Counter
from collections.abc import Iterator, Sequence

from natsoc._cli.aggregates import Aggregates, stored_guards
from natsoc._cli.trial import Trial
from natsoc._errors import DecodeError
from natsoc._format import headers
from natsoc._format.commits import MAX_MESSAGES, is_marker, read_stamp
from natsoc._format.events import next_version
from natsoc._format.record import Record, find_header, was_ingested, was_sourced
from natsoc._log.jetstream import Finding
from natsoc._log.read.commits import Grouper, is_whole

SHOWN = 10
"""Findings of each kind; the others are only counted."""

_BATCH = headers.needle("Nats-Batch-Id")
_KINDS = {
    "version gaps": (True, "it cannot be loaded until the missing events are restored"),
    "repeated versions": (
        True,
        "two writers decided on one state, or the layout is another (give --layout); append an "
        "event that corrects it, and make every writer use the aggregate's guard filter",
    ),
    "unreadable versions": (True, "repair it in an export, and import that into a new stream"),
    "torn commits": (True, "unless the rest was erased on purpose, restore it from a backup"),
    "unguarded writes": (
        False,
        "on a cluster such a write can slip past another's guard, so make every writer use "
        "exactly that filter",
    ),
}


class Audit:
    """Takes a stream's messages in order, and passes each but the markers on to `trials`."""

    def __init__(self, aggregates: Aggregates, mirror: bool, trials: Sequence[Trial]) -> None:
        self.messages = 0
        self.versions: dict[str, int] = {}
        self.fatal: Counter[bool] = Counter()
        """How many findings are fatal and how many are not, shown or otherwise."""
        self.misjudged = False
        """A layout came to light, so earlier messages may have been put in wrong aggregates."""
        self._aggregates = aggregates
        self._mirror = mirror
        self._trials = trials
        self._grouper = Grouper()
        self._foreign_batch: list[Record] = []
        self._batch: bytes | None = None
        self._batch_guards: set[str] = set()
        self._counts: Counter[str] = Counter()
        self._found: list[Finding] = []

    def add(self, record: Record) -> None:
        for commit in self._grouper.add(record):
            # Another program's messages are commits of one, but a guard covers their whole batch.
            batch = None if read_stamp(commit[0]) else find_header(commit[0], _BATCH)
            held = self._foreign_batch
            if held and (batch != find_header(held[0], _BATCH) or len(held) == MAX_MESSAGES):
                self._check_foreign_batch()
            if batch:
                self._foreign_batch += commit
            else:
                self._check(commit)

    def finish(self) -> Iterator[Finding]:
        self._check_foreign_batch()
        for commit in () if self._mirror else self._grouper.flush():  # A mirror may be copying it.
            self._check(commit)
        yield from self._found
        for kind, count in self._counts.items():
            if count > SHOWN:
                yield Finding(_KINDS[kind][0], f"{count - SHOWN:,} more {kind}", "as above")

    def _check_foreign_batch(self) -> None:
        if self._foreign_batch:
            self._check(self._foreign_batch)
        self._foreign_batch = []

    def _check(self, commit: list[Record]) -> None:
        self.misjudged |= self._aggregates.learn(commit)
        guards, records = stored_guards(commit), [r for r in commit if not is_marker(r)]
        self.messages += len(records)
        # The server takes a guard on a literal subject only on a batch's first write to it.
        if (batch := find_header(commit[0], _BATCH)) is None or batch != self._batch:
            self._batch, self._batch_guards = batch, set()
        self._batch_guards.update(guards.intersection(record.subject for record in records))
        guards |= self._batch_guards
        if (stamp := read_stamp(commit[0])) and not is_whole(commit):
            self._note(
                "torn commits",
                f"commit {stamp.commit} at sequence {commit[0].sequence} is torn: it has "
                f"{len(records)} of its {stamp.size} messages",
            )
        for record in records:
            filter = self._aggregates.filter(record.subject)
            lost = self._count(filter or record.subject, record)
            for trial in self._trials:
                trial.add(record, filter or record.subject, lost)
            # A copy has lost the guards that its original was written under.
            copied = self._mirror or was_ingested(record) or was_sourced(record)
            if filter and filter not in guards and not copied:
                self._note(
                    "unguarded writes",
                    f"the write to {record.subject} at sequence {record.sequence} lacks its "
                    f"aggregate's guard filter {filter}",
                )

    def _count(self, filter: str, record: Record) -> bool:
        """Returns whether its version makes a load of the aggregate fail."""
        previous = self.versions.get(filter, 0)
        try:
            version = next_version(record, previous)
        except DecodeError as error:
            self._note("unreadable versions", str(error))
            self.versions[filter] = previous + 1
            return True
        self.versions[filter] = version
        where = f"at sequence {record.sequence}"
        if version > previous + 1:
            problem = f"{filter} has a gap from version {previous} to {version} {where}"
            self._note("version gaps", problem)
        elif version <= previous:
            self._note("repeated versions", f"{filter} repeats version {version} {where}")
        return version > previous + 1

    def _note(self, kind: str, problem: str) -> None:
        fatal, cure = _KINDS[kind]
        self._counts[kind] += 1
        self.fatal[fatal] += 1
        if self._counts[kind] <= SHOWN:
            self._found.append(Finding(fatal, problem, cure))
