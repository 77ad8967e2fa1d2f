"""A log while it is connected: what the calls of every layer read and write through."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

from anyio.lowlevel import checkpoint_if_cancelled

from natsoc import _telemetry
from natsoc._errors import Conflict, OutcomeUnknown
from natsoc._format.commits import commit_end
from natsoc._format.keys import Key
from natsoc._format.record import Outgoing, Record
from natsoc._format.tokens import Position
from natsoc._log.guard import Guard
from natsoc._log.read.commits import check_whole
from natsoc._log.read.reader import Reader
from natsoc._log.stream import Stream
from natsoc._log.write.batcher import Batcher
from natsoc._log.write.commit import Commit, build, key_guard
from natsoc._log.write.lookup import Receipt, recall
from natsoc._log.write.settle import Settlement
from natsoc._time import Deadline
from natsoc._wire.api import Api
from natsoc._wire.bucket import Bucket, escape
from natsoc._wire.reads import Reads

_watcher: ContextVar[dict[str, Position] | None] = ContextVar("natsoc writes", default=None)


@contextmanager
def watch_writes() -> Iterator[dict[str, Position]]:
    """The greatest position, by stream, written in this context or in any copy of it."""
    written: dict[str, Position] = {}
    token = _watcher.set(written)
    try:
        yield written
    finally:
        _watcher.reset(token)


class Session:
    def __init__(self, api: Api, stream: Stream, reached: int) -> None:
        self.api = api
        self.connection = api.connection
        self.stream = stream
        self.reader = Reader(
            Reads(api, stream.name, partial(Record, stream.origin)), stream, reached
        )
        self.telemetry = _telemetry.for_stream(stream.name)
        self._batcher = Batcher(api.connection, stream.name)
        self._buckets: dict[str, Bucket] = {}

    def deadline(self) -> Deadline:
        return Deadline(self.connection.timeout)

    def position(self, sequence: int) -> Position:
        return Position(self.stream.origin, sequence)

    def bucket(self, purpose: str, name: str | None) -> Bucket:
        """A key-value bucket beside the stream, created at its first write."""
        name = name or f"natsoc-{purpose}-{escape(self.stream.name).replace('=', '_')}"
        if name not in self._buckets:
            self._buckets[name] = Bucket(self.api, name, self.stream.replicas)
        return self._buckets[name]

    @property
    def max_message(self) -> int:
        return min(self.connection.client.max_payload, self.stream.max_message)

    async def write(
        self,
        entries: Sequence[Outgoing],
        guards: Sequence[Guard],
        key: Key | None,
        scope: str,
        deadline: Deadline,
        *,
        recognise: bool = True,
    ) -> tuple[Commit, Receipt]:
        """Turn `recognise` off if, after a `Conflict`, the caller looks for the key itself."""
        stream, telemetry = self.stream, self.telemetry
        with telemetry.span("commit", count=len(entries)):
            context = telemetry.context()
            commit = build(stream, entries, guards, key, scope, self.max_message, context)
            if key and not stream.duplicate_window and not commit.is_covered:
                raise stream.no_duplicate_window("an unguarded write")
            return commit, await self.send(commit, deadline, recognise=recognise)

    async def send(
        self, commit: Commit, deadline: Deadline, *, recognise: bool = True, share: bool = True
    ) -> Receipt:
        """The one write path."""
        self.stream.check_writable()
        await checkpoint_if_cancelled()
        settlement = Settlement(commit, deadline, self.reader, recognise)
        try:
            receipt = await settlement.run(self._batcher, self.telemetry, share)
        except (Conflict, OutcomeUnknown) as error:
            self.telemetry.count("conflicts" if isinstance(error, Conflict) else "unknown_outcomes")
            raise
        self.note_write(receipt.sequence)
        return receipt

    def note_write(self, sequence: int) -> None:
        """Record a position that was written, or found as a duplicate."""
        self.reader.note_write(sequence)
        written, name = _watcher.get(), self.stream.name
        if written is not None and (name not in written or written[name].sequence < sequence):
            written[name] = self.position(sequence)

    async def recall(self, key: Key, scope: str, subject: str | None, deadline: Deadline) -> int:
        """Where the commit under `key` ends, by its marker or the duplicate window; else 0.

        The window is asked through `subject`, or else through the markers' subject.
        """
        stream, sequence = self.stream, 0
        if guard := key_guard(stream, key, scope):
            _, marker = await self.reader.newest(guard.filter, deadline)
            if marker:
                await check_whole(self.reader, marker, deadline)
                sequence = commit_end(marker)
        elif (subject or stream.has_markers) and not stream.read_only:
            subject = subject or stream.marker("guard")
            sequence = await recall(self.reader, key.id, subject, b"", deadline)
        if sequence:
            self.note_write(sequence)
        return sequence
