"""Bulk loading in strict order.

Each chunk is an atomic batch that is settled before the next is sent, so no retry can overtake
another. The next chunk fills meanwhile, and a slow source is stored as it comes.
"""

import asyncio
from collections.abc import AsyncIterable, Callable, Iterable
from inspect import iscoroutinefunction

import anyio

from natsoc._errors import InvalidInput, NatsocError, OutcomeUnknown
from natsoc._format.commits import COMMIT, MAX_MESSAGES, new_commit_id, read_stamp, same_commit
from natsoc._format.keys import STREAM_SCOPE
from natsoc._format.record import Message, Outgoing, Record
from natsoc._format.tokens import Position
from natsoc._log.session import Session
from natsoc._log.transfer.restamp import restamp
from natsoc._log.write.commit import Commit, entry, measure
from natsoc._tasks import wake
from natsoc._wire import acks

Source = Iterable[Message | Record] | AsyncIterable[Message | Record]

_CHUNK_BYTES = 2**20
_ID_BYTES = len(f"{acks.MESSAGE_ID}: {new_commit_id()}\r\n")


class Ingest:
    def __init__(self, session: Session, progress: Callable[[int], object] | None) -> None:
        if progress is not None and (not callable(progress) or iscoroutinefunction(progress)):
            raise InvalidInput("progress must be a plain function that takes a count")
        self._session = session
        self._progress = progress
        self._limit = session.max_message - _ID_BYTES
        self._chunk, self._count = _new_chunk(), 0
        self._held: list[Record] = []
        """The records so far of a commit whose end has not come."""
        self._stored = self._doubtful = self._end = 0
        self._ended = False
        self._changed: asyncio.Future[None] | None = None
        self._taken: asyncio.Future[None] | None = None

    async def run(self, source: Source) -> Position | None:
        self._session.stream.check_writable()
        failures: list[Exception] = []

        async def store() -> None:
            try:
                await self._store_chunks()
            except Exception as error:
                failures.insert(0, error)
                tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(store)
            try:
                await self._read(source)
            except Exception as error:
                # The chunk in flight is seen through, so that the count is exact.
                failures.append(error)
                self._chunk = _new_chunk()
            self._ended = True
            wake(self._changed)
        if failures:
            raise self._annotate(failures[0])
        return self._session.position(self._end) if self._end else None

    async def _read(self, source: Source) -> None:
        if isinstance(source, AsyncIterable):
            async for message in source:
                if not self._take_at_once(message):
                    await self._take(message)
        elif isinstance(source, Iterable):
            for message in source:
                if not self._take_at_once(message):
                    await self._take(message)
        else:
            raise InvalidInput(f"ingest takes an iterable of messages, not {type(source).__name__}")
        await self._release()

    def _take_at_once(self, message: object) -> bool:
        """The usual case, without the cost of a coroutine."""
        if type(message) is not Message or self._held:
            return False
        return self._try_to_add([self._stamp(message)], 1)

    def _stamp(self, message: Message) -> Outgoing:
        subject, data, given = entry(
            self._session.stream, message.subject, message.data, message.headers
        )
        return subject, data, {COMMIT: f"{new_commit_id()} 1 1", **given}

    async def _take(self, message: object) -> None:
        if self._held and not (
            isinstance(message, Record) and same_commit(self._held[-1], message)
        ):
            await self._release()
        if isinstance(message, Message):
            await self._add([self._stamp(message)], 1)
        elif isinstance(message, Record):
            self._held.append(message)
            if (stamp := read_stamp(message)) is None or stamp.place == stamp.size:
                await self._release()
        else:
            raise InvalidInput(f"ingest takes Message and Record, not {type(message).__name__}")

    async def _release(self) -> None:
        if self._held:
            records, self._held = self._held, []
            await self._add(restamp(self._session.stream, records), len(records))

    async def _add(self, entries: list[Outgoing], count: int) -> None:
        """Add one whole commit, once there is room for it."""
        while not self._try_to_add(entries, count):
            self._taken = asyncio.get_running_loop().create_future()
            await self._taken
            # Filling the next chunk takes the CPU, so it waits until the server has work to do.
            await self._session.connection.drained()

    def _try_to_add(self, entries: list[Outgoing], count: int) -> bool:
        size = 0
        for subject, data, fields in entries:
            size += measure(subject, data, fields, self._limit)
        chunk = self._chunk
        if not chunk.frames:
            wake(self._changed)
        elif len(chunk.frames) + len(entries) > MAX_MESSAGES or chunk.size + size > _CHUNK_BYTES:
            return False
        chunk.frames += entries
        chunk.size += size
        self._count += count
        return True

    async def _store_chunks(self) -> None:
        while self._chunk.frames or not self._ended:
            if not self._chunk.frames:
                self._changed = asyncio.get_running_loop().create_future()
                await self._changed
                continue
            chunk, self._doubtful = self._chunk, self._count
            self._chunk, self._count = _new_chunk(), 0
            wake(self._taken)
            subject, data, fields = chunk.frames[-1]
            chunk.frames[-1] = (subject, data, {acks.MESSAGE_ID: chunk.id, **fields})
            receipt = await self._session.send(chunk, self._session.deadline(), share=False)
            self._end, self._stored = receipt.sequence, self._stored + self._doubtful
            if self._progress:
                self._progress(self._stored)

    def _annotate(self, error: Exception) -> Exception:
        note = f"ingest is known to have stored its first {self._stored} messages"
        if not isinstance(error, NatsocError):
            error.add_note(note)
            return error
        text = str(error)
        if isinstance(error, OutcomeUnknown):
            text = text.rpartition(";")[0]
            note += f", and all or none of the next {self._doubtful}; read the log before going on"
        error.args, error.stored = (f"{text}; {note}",), self._stored
        return error


def _new_chunk() -> Commit:
    return Commit(new_commit_id(), None, STREAM_SCOPE, ())
