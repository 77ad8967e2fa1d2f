"""What running projections tell other processes over plain NATS, where any message may be lost.

The subjects begin with `_natsoc-live.<stream>.`. A worker answers requests for its status and its
checkpoint, and takes an operator's orders. It also announces news, so that waiters and standbys
need not wait for their next poll.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Literal, Protocol, Self

from pydantic import BaseModel, ValidationError

from natsoc._format.checkpoints import Place, StoredCheckpoint, Stuck, describe_error
from natsoc._format.tokens import Position
from natsoc._log.session import Session
from natsoc._projections.health import Health
from natsoc._projections.orders import Order, OrderKind, OrderReply, Orders
from natsoc._projections.state import ProjectionState
from natsoc._tasks import clean_up


class Report(BaseModel):
    """A projection's status, as a worker sends it or as its checkpoint shows it."""

    name: str
    worker: str | None
    state: str
    position: Position | None
    error: str | None
    stuck: Stuck | None
    parked: int
    warning: str | None
    is_durable: bool = True
    stores: tuple[str, ...] = ()
    """The names of the stores that it reads. Empty if they are not known."""
    filters: tuple[str, ...] = ()
    reached: int | None = None
    """The sequence up to which it has handled or parked the events of all those stores."""
    first_parked: tuple[int, ...] = ()
    """The sequence of each aggregate's first parked event."""
    first_head: int = 0

    @classmethod
    def of_checkpoint(cls, name: str, stored: StoredCheckpoint | None) -> Self:
        """The report of a projection that nobody runs. A worker adds its own fields to this."""
        if stored is None:
            return cls(
                name=name,
                worker=None,
                state="stopped",
                position=None,
                error=None,
                stuck=None,
                parked=0,
                warning=None,
            )
        return cls(
            name=name,
            worker=None,
            state="lost" if stored.is_lost else "stopped",
            position=Position.parse(stored.position),
            error=stored.error or None,
            stuck=stored.stuck if stored.state == "failing" else None,
            parked=stored.parked_count,
            warning=_describe_backlog(name, stored),
            stores=stored.stores,
            filters=stored.filters,
            reached=min([stored.sequence, *(place.sequence for place in _catching_up(stored))]),
            first_parked=tuple(each.sequences[0] for each in stored.parked),
            first_head=stored.first_head,
        )


def _catching_up(stored: StoredCheckpoint) -> list[Place]:
    return [place for place in stored.behind if place.store in stored.stores]


def _describe_backlog(name: str, stored: StoredCheckpoint) -> str | None:
    """A warning of unfinished work that the checkpoint's position does not show, if any."""
    behind = [place.store for place in _catching_up(stored)]
    stores = [*stored.late_stores, *behind]
    if stores:
        return f"projection {name} has not handled the earlier events of {' and '.join(stores)}"
    if stored.stale_from is not None:
        return f"the code of {name} has changed, and it has yet to refresh some aggregates"
    return None


class Worker(Protocol):
    """What a run tells others, and does for them."""

    health: Health
    orders: Orders

    @property
    def owner(self) -> str: ...

    def drop(self, sequence: int) -> bool: ...

    def look_at_checkpoint(self) -> None: ...

    def note_standby(self) -> None: ...


def _subject(session: Session, suffix: str) -> str | None:
    """`None` if the stream would store a message on that subject."""
    subject = f"_natsoc-live.{session.stream.name}.{suffix}"
    return None if session.stream.captures(subject) else subject


def announce(state: ProjectionState, news: Literal["moved", "free", "standby"]) -> None:
    """Tell others that the checkpoint has moved, the lease is free, or this process stands by."""
    if subject := _subject(state.session, f"{news}.{state.name}"):
        state.session.connection.notify(subject, b"")


async def listen(state: ProjectionState, on_move: Callable[[], None]) -> None:
    """Call `on_move` at each announced move of the checkpoint, while the log is connected."""
    if subject := _subject(state.session, f"moved.{state.name}"):
        await state.session.connection.subscribe(subject, lambda *_: on_move())


async def answer_requests(state: ProjectionState, worker: Worker) -> Callable[[], Awaitable[None]]:
    """Answer other processes on behalf of `worker`. Returns the function that ends this."""
    session = state.session

    def status(_: bytes) -> bytes:
        report = Report.of_checkpoint(state.name, state.checkpoint)
        failing = worker.health.failure
        error = failing.error if failing else state.fatal
        own = {
            "worker": worker.owner,
            "state": worker.health.state,
            "error": None if error is None else describe_error(error),
            "stuck": failing.stuck if failing else None,
            "is_durable": state.store.durable,
        }
        return report.model_copy(update=own).model_dump_json().encode()

    def parked(_: bytes) -> bytes:
        stored = state.checkpoint
        return stored.to_bytes() if stored and worker.health.is_working else b""

    def skip(token: bytes) -> bytes:
        try:
            sequence = session.stream.check_position(Position.parse(token.decode()))
        except ValueError:
            return b""
        return b"accepted" if worker.drop(sequence) else b""

    stops: list[Callable[[], Awaitable[None]]] = []

    async def stop() -> None:
        for each in stops:
            await each()

    try:
        sinks = {
            "status": _replying(session, status),
            f"parked.{state.name}": _replying(session, parked),
            f"skip.{state.name}": _replying(session, skip),
        }
        for action in worker.orders.actions:
            answer = partial(worker.orders.answer, action)
            sinks[f"{action}.{state.name}"] = _replying(session, answer)
        if state.store.durable:
            sinks[f"standby.{state.name}"] = lambda *_: worker.note_standby()
            sinks[f"free.{state.name}"] = lambda *_: worker.look_at_checkpoint()
        for suffix, sink in sinks.items():
            if subject := _subject(session, suffix):
                stops.append(await session.connection.subscribe(subject, sink))
    except BaseException:
        await clean_up(stop())
        raise
    return stop


def _replying(session: Session, answer: Callable[[bytes], bytes]) -> Callable[..., None]:
    def receive(_subject: bytes, reply: bytes, data: bytes, _block: bytes | None) -> None:
        address = reply.decode(errors="replace")
        # Whoever asks chooses the address, and must not make this process write to the stream.
        is_safe = (
            0 < len(reply) < 500 and address[0] != "$" and not session.stream.captures(address)
        )
        if not is_safe:
            return
        if text := answer(data):
            session.connection.notify(address, text)

    return receive


async def survey(session: Session, seconds: float) -> list[Report]:
    """The reports of all the projections on this stream that answer within `seconds`."""
    subject = _subject(session, "status")
    if subject is None:
        return []
    reports = []
    for data in await session.connection.ask_everyone(subject, seconds):
        with suppress(ValidationError):
            reports.append(Report.model_validate_json(data))
    return reports


async def ask_for_checkpoint(
    session: Session, name: str, seconds: float
) -> StoredCheckpoint | None:
    """The checkpoint as the worker that holds the lease has it; `None` if none answers."""
    data = await _ask(session, f"parked.{name}", b"", seconds)
    return StoredCheckpoint.from_bytes(name, data, 0) if data else None


async def ask_to_skip(session: Session, name: str, sequence: int, seconds: float) -> bool:
    """Whether the worker has taken the request. Only the checkpoint shows that it is done."""
    token = str(session.position(sequence))
    return bool(await _ask(session, f"skip.{name}", token.encode(), seconds))


async def give_order(
    session: Session, name: str, action: OrderKind, order: Order
) -> OrderReply | None:
    """Send an order once, and return the worker's reply; `None` if it does not answer."""
    body = order.model_dump_json().encode()
    data = await _ask(session, f"{action}.{name}", body, session.connection.max_silence)
    return OrderReply.model_validate_json(data) if data else None


async def _ask(session: Session, suffix: str, body: bytes, seconds: float) -> bytes | None:
    subject = _subject(session, suffix)
    if subject is None:
        return None
    return await session.connection.ask_anyone(subject, body, seconds)
