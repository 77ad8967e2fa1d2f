"""Before an import writes: is the file sound, and which of its commits does the stream lack?

1. `check_file` reads the file, checks it, and counts the events of each aggregate.
2. `compare` reads the stream, and takes a digest of as many events of each of those aggregates.
3. `missing` reads the file again. It passes over the events that the stream has, checks that they
   have the same digest, and gives the other commits.

So memory grows with the number of aggregates, and not with that of messages.
"""

from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass

from natsoc._cli.shared.aggregates import Aggregates
from natsoc._cli.shared.export_file.reading import Archive, FileCommit
from natsoc._cli.shared.scan import scan
from natsoc._cli.shared.terminal import plural, tell
from natsoc._cli.transfer.relinking import Relinker
from natsoc._cli.transfer.soundness import Soundness
from natsoc._cli.transfer.versions import Fault
from natsoc._errors import InvalidInput, Unsupported
from natsoc._format.commits import MAX_MESSAGES, event_id, is_marker
from natsoc._format.events import VERSION
from natsoc._format.headers import needle
from natsoc._format.keys import kept_key
from natsoc._format.record import Outgoing, Record, find_header
from natsoc._log.read.commits import is_whole
from natsoc._log.session import Session, Stream
from natsoc._log.transfer.chunk import Chunk, bare_key_marker, restamp

_VERSION = needle(VERSION)


@dataclass(slots=True)
class _FileAggregate:
    """One aggregate of the file."""

    length: int = 0
    """How many events the file has for it."""
    stored: int = 0
    """How many events the stream has for it, up to `length`."""
    digest: int = 0
    """A digest of those stored events."""
    head: int = 0
    """The sequence of the stream's last message under its filter, which guards the next write."""


class ImportPlan:
    def __init__(
        self, archive: Archive, aggregates: Aggregates, soundness: Soundness, as_is: bool
    ) -> None:
        self.messages = 0
        """How many messages the file has."""
        self.present = 0
        """How many of them the stream has already."""
        self.relinker = Relinker()
        self._archive = archive
        self._aggregates = aggregates
        self._soundness = soundness
        self._clash: Fault | None = None
        self._as_is = as_is
        self._histories: dict[str, _FileAggregate] = {}
        self._bare_keys: dict[str, bool] = {}
        """The keys that the file has as a marker with no event, and whether the stream has each."""

    async def check_file(self, stream: Stream) -> None:
        subjects: Counter[str] = Counter()
        torn = 0
        first_torn = 0
        with self._archive.reading("Checking the file") as commits:
            async for commit in commits:
                self._check_commit(stream, commit)
                if key := kept_key(commit.records[0]):
                    self._bare_keys[key] = False
                    continue
                if not is_whole(commit.records):
                    if not torn:
                        first_torn = commit.lines[0]
                    torn += 1
                self._soundness.add(commit.records, commit.lines)
                subjects.update(record.subject for record in commit.records)
        self._judge()
        if torn:
            tell(
                f"warning: the file has only part of {plural(torn, 'commit')}, first at line "
                f"{first_torn}; each part becomes a commit by itself"
            )
        for subject, count in subjects.items():
            self._histories.setdefault(self._filter(subject), _FileAggregate()).length += count
        self.messages = subjects.total() + len(self._bare_keys)

    async def compare(self, session: Session) -> None:
        """Raise unless, for each aggregate, one of the two histories is the start of the other."""
        await scan(session, "Reading the stream", self._note_stored)
        if self.present:
            with self._archive.reading("Comparing") as commits:
                async for _ in self.missing(commits):  # It raises where they differ.
                    pass
        if self._clash:
            self._report(self._clash)

    async def missing(self, commits: AsyncIterator[FileCommit]) -> AsyncIterator[FileCommit]:
        """The commits that the stream lacks. Raises where the stream contradicts the file."""
        passed: dict[str, tuple[int, int]] = {}  # each aggregate's count and digest so far
        async for commit in commits:
            if key := kept_key(commit.records[0]):
                if not self._bare_keys.get(key):
                    yield commit
                continue
            present = []
            for record, line in zip(commit.records, commit.lines, strict=True):
                filter = self._filter(record.subject)
                history = self._histories.get(filter)
                if history is None:
                    raise self._archive.fault(line, "the file changed during the import")
                count, digest = passed.get(filter, (0, 0))
                if count < history.stored:
                    count += 1
                    digest = _chain(digest, record)
                    passed[filter] = count, digest
                    if count == history.stored and digest != history.digest:
                        raise self._archive.fault(
                            line,
                            f"the stream already has other events in {filter}; import into a new "
                            "stream, or give --layout if that is not one aggregate",
                        )
                    present.append(filter)
            if not present:
                yield commit
            elif len(present) < len(commit.records):
                raise self._archive.fault(
                    commit.lines[0],
                    f"the stream has only the part of this commit that is in {present[0]}, or "
                    "other events there; import into a new stream",
                )

    def guard(self, subject: str) -> tuple[str, int]:
        """The filter and the sequence that guard the next write to `subject`."""
        filter = self._filter(subject)
        return filter, self._histories[filter].head

    def move_heads(self, subject: str, sequence: int) -> None:
        """Note that the stream has a message on `subject` at `sequence`."""
        for filter in self._aggregates.covering(subject):
            if history := self._histories.get(filter):
                history.head = sequence

    def _filter(self, subject: str) -> str:
        return self._aggregates.filter(subject) or subject

    def _note_stored(self, record: Record) -> None:
        if is_marker(record):
            key = kept_key(record)
            if key and self._bare_keys.get(key) is False:
                self._bare_keys[key] = True
                self.present += 1
            return
        self.move_heads(record.subject, record.sequence)
        filter = self._filter(record.subject)
        history = self._histories.get(filter)
        if history and history.stored < history.length:
            self.relinker.note_stored(filter, record)
            history.stored += 1
            history.digest = _chain(history.digest, record)
            self.present += 1
        elif self._clash is None:
            # If the file reused this event's id, a saga would take the new event for a repeat.
            self._clash = self._soundness.find_clash(record)

    def _report(self, fault: Fault) -> None:
        if not self._as_is:
            raise self._archive.fault(fault.place, f"{fault.cause} (--as-is imports it anyway)")
        tell(f"warning: {self._archive.fault(*fault)}")

    def _judge(self) -> None:
        if fault := self._soundness.first_fault():
            self._report(fault)
        for first in self._soundness.other_layouts:
            tell(
                f"warning: the events under {first}.> fit only a layout that is not the default; "
                "give --layout to have them checked by it"
            )

    def _check_commit(self, stream: Stream, commit: FileCommit) -> None:
        """Raise if the stream could not store the commit. `line` follows the message in hand."""
        line = commit.lines[0]
        try:
            for record, line in zip(commit.records, commit.lines, strict=True):  # noqa: B007
                if len(commit.records) > 1 or not kept_key(record):
                    stream.check_subject(record.subject)
            messages = messages_of(stream, commit)
            if len(messages) > MAX_MESSAGES:
                raise InvalidInput(f"the commit has over {MAX_MESSAGES:,} messages and markers")
            chunk = Chunk(self._archive.max_message)
            for message, line in zip(reversed(messages), reversed(commit.lines), strict=False):  # noqa: B007
                chunk.check_room_for_guard(message)
        except (InvalidInput, Unsupported) as error:
            raise self._archive.fault(line, error) from None


def messages_of(stream: Stream, commit: FileCommit) -> list[Outgoing]:
    """The messages to send in order to store `commit`."""
    if key := kept_key(commit.records[0]):
        return [bare_key_marker(stream, key, commit.records[0])]
    return restamp(stream, commit.records)


def _chain(digest: int, record: Record) -> int:
    """The digest of a history, after one more event."""
    version = find_header(record, _VERSION)
    return hash((digest, event_id(record), version, record.subject, record.data))
