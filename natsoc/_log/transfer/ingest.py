"""Bulk loading in strict order.

Each chunk is an atomic batch that is settled before the next is sent, so no retry can overtake
another. The next chunk fills meanwhile, and a slow source is stored as it comes.
"""

import asyncio
from collections.abc import AsyncIterable, Callable, Iterable
from inspect import iscoroutinefunction

import anyio

from natsoc._errors import InvalidInput, NatsocError, OutcomeUnknown
from natsoc._format.commits import COMMIT, lone_stamps
from natsoc._format.record import Message, Outgoing, Record
from natsoc._format.subjects import MARKERS
from natsoc._format.tokens import Position
from natsoc._log.read.commits import Grouper
from natsoc._log.session import Session
from natsoc._log.transfer.chunk import Chunk, restamp
from natsoc._log.write.commit import check_message
from natsoc._tasks import wake

Source = Iterable[Message | Record] | AsyncIterable[Message | Record]


class Ingest:
    def __init__(self, session: Session, progress: Callable[[int], object] | None) -> None:
        if progress is not None and (not callable(progress) or iscoroutinefunction(progress)):
            raise InvalidInput("progress must be a plain function that takes a count")
        self._session = session
        self._progress = progress
        self._stamps = lone_stamps()
        self._grouper = Grouper()
        self._chunk = Chunk(session.max_message)
        self._in_flight = 0  # These two count the source's messages, and no markers.
        self._stored = 0
        self._end = 0
        self._source_ended = False
        self._added: asyncio.Future[None] | None = None
        self._taken: asyncio.Future[None] | None = None

    async def run(self, source: Source) -> Position | None:
        if self._session.stream.read_only:
            raise self._session.stream.read_only_error()
        try:
            await self._session.ready(self._session.deadline())
        except NatsocError as error:
            raise self._annotate(error) from None
        self._chunk = Chunk(self._session.max_message)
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
                # The chunk in flight is allowed to finish, so that the count is exact.
                failures.append(error)
                self._chunk.messages.clear()
            self._source_ended = True
            wake(self._added)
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
        await self._add_copies(self._grouper.flush())

    def _take_at_once(self, message: object) -> bool:
        """Add a plain message if there is room. This is the usual case, and needs no coroutine."""
        if type(message) is not Message or self._grouper.unfinished:
            return False
        return self._try_add(self._stamp(message))

    def _stamp(self, message: Message) -> list[Outgoing]:
        stream = self._session.stream
        subject, data, own = check_message(stream, message.subject, message.data, message.headers)
        return [(subject, data, {COMMIT: next(self._stamps), **own})]

    async def _take(self, message: object) -> None:
        if isinstance(message, Record):
            return await self._add_copies(self._grouper.add(message))
        await self._add_copies(self._grouper.flush())
        if not isinstance(message, Message):
            raise InvalidInput(f"ingest takes Message and Record, not {type(message).__name__}")
        await self._add(self._stamp(message))

    async def _add_copies(self, commits: list[list[Record]]) -> None:
        for records in commits:
            await self._add(restamp(self._session.stream, records))

    async def _add(self, commit: list[Outgoing]) -> None:
        """Add one whole commit, once there is room for it."""
        while not self._try_add(commit):
            self._taken = asyncio.get_running_loop().create_future()
            await self._taken
            # Filling the next chunk takes the CPU, so it waits until the server has work to do.
            await self._session.connection.drained()

    def _try_add(self, commit: list[Outgoing]) -> bool:
        if not self._chunk.messages:
            wake(self._added)
        return self._chunk.try_add(commit)

    async def _store_chunks(self) -> None:
        while self._chunk.messages or not self._source_ended:
            if not self._chunk.messages:
                self._added = asyncio.get_running_loop().create_future()
                await self._added
                continue
            chunk = self._chunk
            self._chunk = Chunk(self._session.max_message)
            wake(self._taken)
            await chunk.store(self._session, self._store)

    async def _store(self, chunk: Chunk) -> None:
        self._in_flight = sum(not subject.startswith(MARKERS) for subject, _, _ in chunk.messages)
        self._end = await self._session.write_built(chunk.to_commit(), self._session.deadline())
        self._stored += self._in_flight
        if self._progress:
            self._progress(self._stored)

    def _annotate(self, error: Exception) -> Exception:
        note = f"ingest is known to have stored its first {self._stored} messages"
        if isinstance(error, OutcomeUnknown):
            note += f", and all or none of the next {self._in_flight}; read the log before going on"
        if isinstance(error, NatsocError):
            error.args = (f"{error}; {note}",)
            error.stored = self._stored
        else:
            error.add_note(note)
        return error
