"""The log's public face."""

import warnings
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from datetime import datetime
from typing import Any, Self
from uuid import UUID
from weakref import WeakKeyDictionary

from pydantic_core import from_json, to_json

from natsoc._checks import check_count, check_seconds
from natsoc._errors import Conflict, InvalidInput, Unavailable
from natsoc._format.headers import check_header
from natsoc._format.keys import STREAM_SCOPE, make_key
from natsoc._format.record import Record
from natsoc._format.subjects import check_filter, check_name, overlap
from natsoc._format.tokens import Origin, Position
from natsoc._log.guard import Guard
from natsoc._log.jetstream import Needs, connect
from natsoc._log.read.feed import Feed
from natsoc._log.read.replay import Replay
from natsoc._log.session import Session
from natsoc._log.transaction import Transaction
from natsoc._log.transfer.ingest import Ingest, Source
from natsoc._log.write.commit import check_message
from natsoc._reruns import check_write
from natsoc._wire.dial import Target

_logs: "WeakKeyDictionary[Log, Origin]" = WeakKeyDictionary()


class Log:
    """One JetStream stream, used as a source of truth. Making a `Log` does no I/O; `connect` does.

    If `subjects` is given and the stream is missing, `connect` creates it. It gets `replicas`
    copies: by default three on a cluster, and one elsewhere. `config` has its other settings, by
    the server's field names and with times in nanoseconds. `domain` is the JetStream domain of a
    stream behind a leaf node. A `read_only` log creates and writes nothing, and can read a mirror.

    `timeout` is how many seconds one call may wait, retries included. It starts anew for each page
    of a replay and each batch of an ingest.
    """

    def __init__(
        self,
        stream: str,
        *,
        subjects: Sequence[str] | None = None,
        replicas: int | None = None,
        config: Mapping[str, Any] | None = None,
        domain: str | None = None,
        read_only: bool = False,
        timeout: float = 5.0,
    ) -> None:
        self._stream = check_name("stream", stream)
        subjects = [] if subjects is None else _check_subjects(subjects)
        self._replicas = None if replicas is None else check_count("replicas", replicas, least=1)
        self._needs = Needs(subjects, read_only, _check_config(config))
        self._domain = None if domain is None else check_name("domain", domain)
        self._timeout = check_seconds("timeout", timeout)
        self._session: Session | None = None
        self._entered = False
        self._stores: dict[str, str] = {}
        _logs[self] = Origin.of(self._stream, None)

    @property
    def stream(self) -> str:
        """The stream's name."""
        return self._stream

    def __repr__(self) -> str:
        return f"<Log {self._stream}>"

    @asynccontextmanager
    async def connect(self, nc: Target, **options: Any) -> AsyncIterator[Self]:
        """Check or create the stream, and keep the log usable until the block ends.

        `nc` is one of two things. A connected nats-py client is borrowed, and never closed. A URL
        opens a connection of the log's own, with `options` passed to `nats.connect`. Give several
        URLs as a list, or joined by commas.

        It raises `Unsupported` if the server or the stream is unfit for the log. Errors from the
        block come out unwrapped, so it works in a lifespan or an async fixture. A log can be
        connected again after its block has ended.
        """
        if self._entered:
            raise InvalidInput(f"log {self._stream} is already connected; share that connection")
        self._entered = True
        try:
            async with connect(nc, self._domain, self._timeout, options) as jetstream:
                session, risks = await jetstream.open(self._stream, self._needs, self._replicas)
                for risk in risks:
                    warnings.warn(str(risk), stacklevel=3)
                self._session = session
                yield self
        finally:
            self._session = None
            self._entered = False

    async def publish(
        self,
        subject: str,
        data: bytes,
        *,
        expect: Guard | None,
        headers: Mapping[str, str] | None = None,
        key: str | UUID | None = None,
        fingerprint: str | bytes | None = None,
    ) -> Position:
        """Store one message if the guard `expect` holds, and return its position.

        It raises `Conflict` if the guard has failed. Write `expect=None` for no guard. A repeat of
        `key` on this subject stores nothing, and returns the first call's position; or it raises
        `KeyReused`, if its `fingerprint` differs from the first call's.
        """
        session = self._connected()
        check_write("publish", session, key)
        deadline = session.deadline()
        if not session.is_ready():
            await session.ready(deadline)
        message = check_message(session.stream, subject, data, headers)
        subject = message[0]
        if isinstance(expect, Guard):
            session.stream.check_guard_filter(expect.filter)
        elif expect is not None:
            raise InvalidInput(f"expect takes a Guard, or None for no guard, not {expect!r:.60}")
        guards = {expect.filter: expect.sequence} if expect else {}
        parsed = make_key(key, subject, fingerprint)
        if parsed and not parsed.generated and session.stream.has_markers:
            parsed = parsed._replace(permanent=True)
        commit = await session.write([message], guards, parsed, subject, deadline)
        return session.position(commit.end)

    def transaction(
        self, *, key: str | UUID | None = None, fingerprint: str | bytes | None = None
    ) -> Transaction:
        """Collect guards and messages in an `async with` block, and store all or none as it ends.

        A repeat of `key` on this stream stores nothing, and raises `KeyReused` if its `fingerprint`
        differs from the first call's.
        """
        return Transaction(self._connected(), make_key(key, STREAM_SCOPE, fingerprint))

    async def guard(self, filter: str, *, where: Mapping[str, str] | None = None) -> Guard:
        """Read the guard that holds for `filter` now.

        With `where`, it raises `Conflict` unless the newest match has those headers.
        """
        session = self._connected()
        filter = check_filter(filter)
        deadline = session.deadline()
        await session.check_filter(filter, deadline)
        if not isinstance(where, Mapping | None):
            raise InvalidInput(f"where must be a mapping of headers, not {type(where).__name__}")
        for name, value in (where or {}).items():
            check_header(name, value)
        sequence, record = await session.admitted_head(filter, deadline)
        if where:
            _check_headers(filter, record, where)
        return Guard(filter, sequence)

    async def head(self) -> Position:
        """The position of the stream's newest message; its sequence is 0 if there has been none."""
        session = self._connected()
        sequence, _ = await session.admitted_head(">", session.deadline())
        return session.position(sequence)

    def replay(
        self,
        filter: str | None = None,
        *,
        after: Position | int | None = None,
        since: datetime | None = None,
        until: Position | int | datetime | None = None,
        limit: int | None = None,
        at_least: Position | None = None,
    ) -> Replay:
        """Read the messages that match `filter`, in order, up to the newest when reading begins.

        It starts after the position or sequence `after`, or at the time `since`. It ends with
        `until`, or after `limit` records. With `at_least`, it first waits for the stream to reach
        that position.
        """
        return self._connected().replay(filter, after, since, until, limit, at_least)

    def follow(self, filter: str | None = None, *, after: Position | int | None = None) -> Feed:
        """Read every match of `filter` once and in order: history, then new ones, without end."""
        return self._connected().follow(filter, after)

    async def ingest(
        self, messages: Source, *, progress: Callable[[int], object] | None = None
    ) -> Position | None:
        """Store any number of messages, or records of another log, strictly in order.

        Returns the last one's position, or `None` if there was none. It is unguarded and not
        atomic: after an error, `error.stored` says how many messages are known to be stored.
        `progress` is called with that number as it grows.

        An exception from `messages` comes out as it is, with the count in a note. A copied commit
        is never split across batches. If only a part of one is given, that part becomes a whole
        commit.
        """
        session = self._connected()
        check_write("ingest", session, None)
        return await Ingest(session, progress).run(messages)

    def _claim(self, store: str, filter: str) -> None:
        """Refuse overlapping stores, since each would guard the same subjects by another filter."""
        for other, theirs in self._stores.items():
            if other == store or overlap(filter, theirs):
                raise InvalidInput(
                    f"store {store} ({filter}) overlaps store {other} ({theirs}) on log "
                    f"{self._stream}; share one EventStore, or give each its own name and subjects"
                )
        self._stores[store] = filter

    def _connected(self) -> Session:
        if self._session is None:
            raise Unavailable(
                f"log {self._stream} is not connected; use it inside `async with log.connect(...)`"
            )
        return self._session


def is_of_a_log(position: Position) -> bool:
    """Whether this process has a `Log` of the position's stream, and so may have given it out."""
    return any(origin.same_name(position) for origin in _logs.copy().values())


def _check_subjects(subjects: object) -> list[str]:
    if isinstance(subjects, str) or not isinstance(subjects, Iterable):
        raise InvalidInput(f"subjects is a list; write subjects=[{subjects!r:.60}]")
    return [check_filter(subject) for subject in subjects]


def _check_config(config: Mapping[str, Any] | None) -> dict[str, Any]:
    try:
        copy: dict[str, Any] = from_json(to_json(dict(config or {})))
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"config must be a JSON mapping of stream settings: {error}") from None
    for name, value in copy.items():
        if name.startswith(("max_", "num_", "duplicate_")) and type(value) is not int:
            raise InvalidInput(f"config {name} must be a whole number (times are in nanoseconds)")
    if not isinstance(copy.get("metadata", {}), dict):
        raise InvalidInput("config metadata must be a mapping of text to text")
    if "subjects" in copy:
        _check_subjects(copy["subjects"])
    return copy


def _check_headers(filter: str, record: Record | None, where: Mapping[str, str]) -> None:
    stored = record.stored_headers if record else {}
    for name, value in where.items():
        if stored.get(name) != value:
            found = (
                f"its newest message has {stored.get(name)!r}" if record else "it has no message"
            )
            raise Conflict(
                f"{filter} was expected at {name} {value!r}, but {found}; read and decide again",
                filter=filter,
                expected=None,
                actual=record.sequence if record else 0,
            )
