"""What `check --deep` looks for in the messages themselves."""

from collections import Counter
from collections.abc import Iterator

from natsoc._cli.aggregates import Aggregates, guards_of
from natsoc._errors import DecodeError
from natsoc._format import headers
from natsoc._format.commits import MAX_MESSAGES, is_marker, read_stamp
from natsoc._format.events import stored_version
from natsoc._format.record import Record, find_header, was_ingested, was_sourced
from natsoc._log.fitness import Finding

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
    """Takes a stream's messages in order."""

    def __init__(self, aggregates: Aggregates, mirror: bool) -> None:
        self.messages = 0
        self.versions: dict[str, int] = {}
        self.fatal: Counter[bool] = Counter()
        """How many findings are fatal and how many are not, shown or otherwise."""
        self.misjudged = False
        """A layout came to light, so earlier messages may have been put in wrong aggregates."""
        self._aggregates = aggregates
        self._mirror = mirror
        self._held: list[Record] = []
        self._held_id: str | bytes | None = None
        self._counts: Counter[str] = Counter()
        self._found: list[Finding] = []

    def add(self, record: Record) -> None:
        stamp = read_stamp(record)
        # Another program's commit is its batch.
        id = stamp.commit if stamp else find_header(record, _BATCH)
        if id is None or id != self._held_id or len(self._held) == MAX_MESSAGES:
            self._release()
        self._held.append(record)
        self._held_id = None if stamp and stamp.place == stamp.size else id

    def finish(self) -> Iterator[Finding]:
        if not (self._mirror and isinstance(self._held_id, str)):  # It may still be copying that.
            self._release()
        yield from self._found
        for kind, count in self._counts.items():
            if count > SHOWN:
                yield Finding(_KINDS[kind][0], f"{count - SHOWN:,} more {kind}", "as above")

    def _release(self) -> None:
        commit, self._held = self._held, []
        if not commit:
            return
        self.misjudged |= self._aggregates.learn(commit)
        guards, records = guards_of(commit), [r for r in commit if not is_marker(r)]
        self.messages += len(records)
        if (stamp := read_stamp(commit[0])) and len(records) != stamp.size:
            self._note(
                "torn commits",
                f"commit {stamp.commit} at sequence {commit[0].sequence} is torn: it has "
                f"{len(records)} of its {stamp.size} messages",
            )
        for record in records:
            filter = self._aggregates.filter(record.subject)
            self._count(filter or record.subject, record)
            # A copy has lost the guards that its original was written under.
            copied = self._mirror or was_ingested(record) or was_sourced(record)
            if filter and filter not in guards and not copied:
                self._note(
                    "unguarded writes",
                    f"the write to {record.subject} at sequence {record.sequence} lacks its "
                    f"aggregate's guard filter {filter}",
                )

    def _count(self, filter: str, record: Record) -> None:
        previous = self.versions.get(filter, 0)
        try:
            version = stored_version(record) or previous + 1
        except DecodeError as error:
            self._note("unreadable versions", str(error))
            version = previous + 1
        self.versions[filter] = version
        where = f"at sequence {record.sequence}"
        if version > previous + 1:
            problem = f"{filter} has a gap from version {previous} to {version} {where}"
            self._note("version gaps", problem)
        elif version <= previous:
            self._note("repeated versions", f"{filter} repeats version {version} {where}")

    def _note(self, kind: str, problem: str) -> None:
        fatal, cure = _KINDS[kind]
        self._counts[kind] += 1
        self.fatal[fatal] += 1
        if self._counts[kind] <= SHOWN:
            self._found.append(Finding(fatal, problem, cure))
