"""Commands on several aggregates, stored together or not at all."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from inspect import isawaitable
from typing import Any, Generic
from uuid import UUID

from natsoc._checks import check_count
from natsoc._domain.aggregate import Aggregate
from natsoc._domain.attempt import Attempt, Decide, T, check_command
from natsoc._domain.command import Command
from natsoc._domain.context import event_headers
from natsoc._domain.event import E
from natsoc._domain.expect import Expect
from natsoc._domain.history.events import read_whole_commit
from natsoc._domain.history.isolation import S
from natsoc._domain.repository import Executed, Loaded, Repository
from natsoc._domain.submit import Moved
from natsoc._domain.turns import Caller
from natsoc._errors import InvalidInput
from natsoc._format.events import encode_metadata
from natsoc._format.ids import Id, id_text
from natsoc._format.keys import STREAM_SCOPE, Key, make_key
from natsoc._format.tokens import Position
from natsoc._log.log import Log


class Committed(Generic[T]):
    """What `atomically` did. `position` is `None` if there was nothing to store."""

    __slots__ = ("_value", "duplicate", "position")

    def __init__(self, _value: tuple[T] | None, position: Position | None, /) -> None:
        self._value = _value
        self.position = position
        self.duplicate = _value is None

    @property
    def value(self) -> T:
        """What `work` returned."""
        if self._value is None:
            raise InvalidInput(
                "this call was a duplicate, and the first call's value was not stored; check "
                ".duplicate, and load what you need"
            )
        return self._value[0]

    def __repr__(self) -> str:
        value = "duplicate" if self.duplicate else repr(self.value)
        return f"<Committed {value} {self.position!r}>"


class UnitOfWork:
    """What the `work` of `atomically` loads and changes aggregates through."""

    def __init__(self, _log: Log, _attempt: Attempt, _metadata: Mapping[str, Any], /) -> None:
        self._log = _log
        self._attempt = _attempt
        self._metadata = _metadata
        self._repositories: dict[str, Repository[Any, Any]] = {}

    async def load(self, repository: Repository[S, E], id: Id) -> Loaded[S]:
        """The state with this unit's own events. The unit commits only if no other changes it.

        Its `position` is that of the last stored event, since the unit's own have none yet.
        """
        aggregate = await self._load(repository, id)
        tip, state = aggregate.stored.tip, aggregate.state.lend()
        position = self._attempt.session.position(tip.sequence) if tip.sequence else None
        return Loaded(
            state=state, version=aggregate.version + len(aggregate.drafts), position=position
        )

    async def execute(
        self,
        repository: Repository[S, E],
        id: Id,
        decide: Decide[S, E],
        *,
        expect: int | Expect | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Executed[S, E]:
        """Add the events of `decide(state)` to the unit. Until it commits they have no position.

        `metadata` is laid over that of `atomically`.
        """
        check_command(decide, expect)
        encode_metadata(metadata)
        headers = event_headers({**self._metadata, **(metadata or {})} or None)
        aggregate = await self._load(repository, id, expect)
        events, state = await self._attempt.run_decide(aggregate, decide, expect, headers)
        version = aggregate.version + len(aggregate.drafts)
        return Executed(state=state, events=events, version=version, position=None, duplicate=False)

    async def _load(self, repository: Repository[S, E], id: Id, expect: object = None) -> Aggregate:
        self._attempt.check_open()
        if not isinstance(repository, Repository) or repository.store.log is not self._log:
            raise InvalidInput(
                "a unit takes only repositories that are on the Log given to atomically"
            )
        filter = repository.store.filter(id := id_text(id))
        if self._repositories.setdefault(filter, repository) is not repository:
            raise InvalidInput(f"a unit reaches {filter} through one repository only")
        loaded = self._attempt.aggregates.get(filter)
        return loaded or await self._attempt.load(repository._states, id, filter, expect)


@dataclass(slots=True)
class _Atomically(Command[Committed[T]]):
    log: Log
    work: Callable[[UnitOfWork], Awaitable[T]]
    metadata: Mapping[str, Any]
    always_finds_key: bool
    """If not, the search for the key is spared when `work` loads nothing and raises nothing."""
    _value: T = field(init=False)
    _is_idle: bool = False
    _key_end: int = 0
    last_answer_stands = False  # It may rest on states that never held at one moment.

    async def prepare(self) -> None:
        attempt, unit = self.attempt, UnitOfWork(self.log, self.attempt, self.metadata)
        self._is_idle = False
        try:
            if not isawaitable(running := self.work(unit)):
                raise InvalidInput("work must be an async function of the unit")
            self._value = await attempt.with_clock_stopped(running)
            self._is_idle = not attempt.aggregates
        finally:
            attempt.may_be_stale = attempt.closed = True

    def result(self, end: int) -> Committed[T]:
        return Committed((self._value,), self.attempt.session.position(end) if end else None)

    async def check(self) -> None:
        """A repeat may load other aggregates than the first call, so the stream is asked too."""
        if self._is_idle and not self.always_finds_key:
            return
        attempt, moved = self.attempt, None
        try:
            await Command.check(self)
        except Moved as error:
            moved = error
        if attempt.key and (moved or not attempt.key_found_in):
            self._key_end = await attempt.session.find_key(attempt.key, None, attempt.deadline)
        if moved and not self._key_end:
            raise moved

    async def find_duplicate(self) -> int:
        session, aggregate = self.attempt.session, self.attempt.key_found_in
        if self._key_end or not aggregate or not (first := aggregate.first_write):
            return self._key_end
        last_event = first._replace(length=1)  # which is enough to show a tear
        await read_whole_commit(session, aggregate.filter, last_event, self.attempt.deadline)
        return first.end

    async def duplicate(self, end: int) -> Committed[T]:
        return Committed(None, self.attempt.session.position(end))


async def atomically(
    log: Log,
    work: Callable[[UnitOfWork], Awaitable[T]],
    *,
    key: str | UUID | None = None,
    fingerprint: str | bytes | None = None,
    metadata: Mapping[str, Any] | None = None,
    attempts: int = 10,
) -> Committed[T]:
    """Run `work(unit)` and store all its events in one commit; after a conflict, run it again.

    Every aggregate that it loaded is guarded, also one that it only read. A `key` is kept for good.
    """
    if not isinstance(log, Log) or not callable(work):
        raise InvalidInput("atomically takes a Log and an async function: atomically(log, work)")
    session, parsed = log._connected(), make_key(key, STREAM_SCOPE, fingerprint)
    check_count("attempts", attempts, least=1)
    encode_metadata(metadata)
    if parsed and parsed.permanent:  # A stream without markers is refused before `work` runs.
        await session.checked(lambda stream: stream.marker("key"), session.deadline())
    return await _run(log, work, parsed, metadata or {}, attempts, always_finds_key=True)


async def run_once(
    log: Log, work: Callable[[UnitOfWork], Awaitable[object]], key: Key
) -> Position | None:
    """`atomically` for a saga, most of whose events ask for no command."""
    return (await _run(log, work, key, {}, attempts=10, always_finds_key=False)).position


async def _run(
    log: Log,
    work: Callable[[UnitOfWork], Awaitable[T]],
    key: Key | None,
    metadata: Mapping[str, Any],
    attempts: int,
    always_finds_key: bool,
) -> Committed[T]:
    session = log._connected()
    attempt = Attempt(session, key, session.deadline(), Caller())
    command = _Atomically(
        attempt, STREAM_SCOPE, attempts, None, "", log, work, metadata, always_finds_key
    )
    with session.telemetry.span("atomically"):
        return await command.run()
