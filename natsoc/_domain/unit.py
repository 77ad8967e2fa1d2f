"""Commands on several aggregates, stored together or not at all."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from inspect import isawaitable
from typing import Any, Generic
from uuid import UUID

from natsoc._domain.attempt import Attempt, Decide, T, check_attempts, check_command, check_expect
from natsoc._domain.command import Command
from natsoc._domain.context import current_tenant, event_headers
from natsoc._domain.event import E
from natsoc._domain.expect import Expect
from natsoc._domain.history.events import read_whole_commit
from natsoc._domain.history.isolation import S
from natsoc._domain.removal import in_handler
from natsoc._domain.repository import Repository
from natsoc._domain.results import Executed, Loaded, executed
from natsoc._domain.submit import Moved
from natsoc._errors import InvalidInput
from natsoc._format.events import encode_metadata
from natsoc._format.ids import Id
from natsoc._format.keys import STREAM_SCOPE, Key, make_key, unit_scope
from natsoc._format.tokens import Position
from natsoc._log.log import Log
from natsoc._log.session import Step
from natsoc._reruns import Rerunnable, check_write


class Committed(Generic[T]):
    """What `atomically` did.

    `position` is that of the commit, or `None` if there was nothing to store. `duplicate` says that
    an earlier call with the same key was stored, and this one was not.
    """

    __slots__ = ("_value", "duplicate", "position")

    def __init__(self, _value: tuple[T] | None, position: Position | None, /) -> None:
        self._value = _value
        self.position = position
        self.duplicate = _value is None

    @property
    def value(self) -> T:
        """What `work` returned. For a `duplicate` this raises `InvalidInput`."""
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
    """The argument of `work` in `atomically`, through which it loads and changes aggregates."""

    def __init__(
        self, _log: Log, _attempt: Attempt, _metadata: Mapping[str, Any], _has_shared_key: bool, /
    ) -> None:
        self._has_shared_key = _has_shared_key
        self._log = _log
        self._attempt = _attempt
        self._metadata = _metadata
        self._repositories: dict[str, Repository[Any, Any]] = {}

    async def load(self, repository: Repository[S, E], id: Id) -> Loaded[S]:
        """Return an aggregate's state, including the events that this unit has added to it.

        The unit commits only if no other writer changes the aggregate first. The result's
        `position` is that of the last event before the unit's own, or `None` if that event is not
        stored yet.
        """
        step = await self._load(repository, id)
        # While its removal is pending, a step still has the state from before that.
        if step.is_removed and (step.tip.is_removed or not in_handler.get()):
            return await repository._load_removed(step.view.id, step.tip.version)
        sequence = step.base_sequence
        position = self._attempt.session.position(sequence) if sequence else None
        return Loaded(state=step.state.lend(), version=step.version, position=position)

    async def execute(
        self,
        repository: Repository[S, E],
        id: Id,
        decide: Decide[S, E],
        *,
        expect: int | Expect | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Executed[S, E]:
        """Add the events of `decide(state)` to the unit. They are stored when the unit commits.

        The result therefore has no `position`. `metadata` is merged with that of `atomically`, and
        wins where both have a key.
        """
        check_command(decide, expect)
        headers = self._headers(metadata)
        step = await self._load(repository, id, expect)
        events = await self._attempt.run_decide(step, decide, expect, headers)
        return executed(step.state, events, step.version, position=None)

    async def remove(
        self,
        repository: Repository[S, E],
        id: Id,
        *,
        expect: int | Expect | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        """Remove an aggregate for good when the unit commits, as `EventStore.remove` does."""
        check_expect(expect)
        headers = self._headers(metadata)
        await self._attempt.remove(await self._load(repository, id), expect, headers)

    def _headers(self, metadata: Mapping[str, Any] | None) -> str:
        encode_metadata(metadata)  # This raises for bad metadata, before it is merged.
        merged = {**self._metadata, **(metadata or {})}
        return event_headers(merged or None)

    async def _load(self, repository: Repository[S, E], id: Id, expect: object = None) -> Step:
        self._attempt.check_open()
        if not isinstance(repository, Repository) or repository._store._log is not self._log:
            raise InvalidInput(
                "a unit takes only repositories that are on the Log given to atomically"
            )
        tenancy = repository._store._tenancy
        id = tenancy.identify(id)
        if self._has_shared_key and tenancy.per_tenant:
            raise InvalidInput(
                f"this unit uses the per_tenant store {repository.store.name}, but atomically was "
                "called with no tenant, so its key would be shared by all of them; call it inside "
                "`with natsoc.context(tenant=...)`"
            )
        filter = repository._states.codec.layout.filter(id)
        if self._repositories.setdefault(filter, repository) is not repository:
            raise InvalidInput(f"a unit reaches {filter} through one repository only")
        attempt = self._attempt
        step = attempt.steps.get(filter) or attempt.take(repository._states, id, filter)
        if step is None:
            step = await attempt.load(repository._states, id, filter, expect)
        return step


@dataclass(slots=True)
class _Atomically(Command[Committed[T]]):
    """The command behind `atomically`, and behind each step of a saga."""

    log: Log
    work: Callable[[UnitOfWork], Awaitable[T]]
    metadata: Mapping[str, Any]
    always_finds_key: bool
    """If false, the key is not searched for when `work` loads nothing and raises nothing.

    That suits a saga, whose steps are run again after an error, and report a no-op to nobody.
    """
    has_shared_key: bool = False
    """Whether the caller has given a key, outside any tenant."""
    _value: T = field(init=False)
    _is_idle: bool = False
    _key_end: int | None = None
    """Where the key's first commit ends, or 0. `None` until this attempt has asked."""

    async def prepare(self) -> None:
        attempt = self.attempt
        self._is_idle = False
        self._key_end = None
        try:
            with Rerunnable(attempt.session, unit=attempt):
                running = self.work(
                    UnitOfWork(self.log, attempt, self.metadata, self.has_shared_key)
                )
                if not isawaitable(running):
                    raise InvalidInput("work must be an async function of the unit")
                self._value = await attempt.with_clock_stopped(running)
            self._is_idle = not attempt.steps and not attempt.guards
        finally:
            attempt.close()

    def result(self, end: int) -> Committed[T]:
        return Committed((self._value,), self.attempt.session.position(end) if end else None)

    async def check(self) -> None:
        try:
            await Command.check(self)
        except Moved:
            # A repeat is a duplicate even if the states that it loaded have changed.
            if not await self._find_key():
                raise

    def denies_key(self, error: Exception | None) -> bool:
        return self.always_finds_key and Command.denies_key(self, error)

    async def find_duplicate(self) -> int:
        step = self.attempt.key_found_in
        first = self.attempt.first_write
        if self._key_end or not step or not first:
            return await self._find_key()
        # Reading the commit's last event is enough to show a tear.
        last_event = first._replace(length=1)
        session = self.attempt.session
        await read_whole_commit(session, step.lane.filter, last_event, self.attempt.deadline)
        return first.end

    async def _find_key(self) -> int:
        """A repeat may load other aggregates than the first call, so the stream is asked too."""
        attempt = self.attempt
        if attempt.key is None or (self._is_idle and not self.always_finds_key):
            return 0
        if self._key_end is None:
            self._key_end = await attempt.session.repeats.find(attempt.key, None, attempt.deadline)
        return self._key_end

    async def duplicate(self, end: int) -> Committed[T]:
        return Committed(None, self.attempt.session.position(end))


async def atomically(
    log: Log,
    work: Callable[[UnitOfWork], Awaitable[T]],
    *,
    key: str | UUID | None = None,
    fingerprint: str | bytes | None = None,
    metadata: Mapping[str, Any] | None = None,
    attempts: int | None = None,
) -> Committed[T]:
    """Run `work(unit)`, and store all the events that it adds to the unit in one commit.

    The commit is guarded by every aggregate that `work` loaded, even one that it only read. After a
    conflict `work` runs again, until the log's timeout or at most `attempts` times in all.

    A call that repeats a `key` stores nothing, and its result is a `duplicate`. It raises
    `KeyReused` if its `fingerprint` differs from the first call's. Keys are kept for good, and each
    tenant has its own.
    """
    if not isinstance(log, Log) or not callable(work):
        raise InvalidInput("atomically takes a Log and an async function: atomically(log, work)")
    session = log._connected()
    check_write("atomically", session, key)
    tenant = current_tenant()
    scope = unit_scope(tenant)
    parsed = make_key(key, scope, fingerprint)
    attempts = check_attempts(attempts)
    encode_metadata(metadata)
    attempt = Attempt(session, parsed, session.deadline(), is_unit=True)
    if parsed and parsed.permanent:  # A stream without markers is refused before `work` runs.
        await session.checked(lambda stream: stream.marker("key"), attempt.deadline)
    command = _Atomically(
        attempt, scope, attempts, None, log, work, metadata or {}, always_finds_key=True
    )
    command.has_shared_key = tenant is None and parsed is not None and not parsed.generated
    return await _run(command)


async def run_once(
    log: Log, work: Callable[[UnitOfWork], Awaitable[object]], key: Key
) -> Position | None:
    """`atomically` for a saga, most of whose events ask for no command."""
    session = log._connected()
    attempt = Attempt(session, key, session.deadline(), is_unit=True)
    command = _Atomically(attempt, STREAM_SCOPE, None, None, log, work, {}, always_finds_key=False)
    return (await _run(command)).position


async def _run(command: _Atomically[T]) -> Committed[T]:
    with command.attempt.session.telemetry.span("atomically"):
        return await command.run()
