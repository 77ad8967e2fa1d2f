"""What running projections tell other processes over plain NATS. Any of it may be lost."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Self

from pydantic import BaseModel, ValidationError

from natsoc._format.checkpoints import StoredCheckpoint, Stuck, describe_error
from natsoc._format.tokens import Position
from natsoc._log.session import Session
from natsoc._projections.late_stores import describe_late
from natsoc._projections.state import ProjectionState
from natsoc._tasks import clean_up


class Report(BaseModel):
    name: str
    worker: str | None
    state: str
    position: Position | None
    error: str | None
    stuck: Stuck | None
    parked: int
    warning: str | None

    @classmethod
    def of_checkpoint(cls, name: str, stored: StoredCheckpoint | None) -> Self:
        """For a projection that nobody runs."""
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
            state="lost" if stored.state in ("lost", "replaced") else "stopped",
            position=Position.parse(stored.position),
            error=stored.error or None,
            stuck=stored.stuck if stored.state == "failing" else None,
            parked=stored.parked_count,
            warning=describe_late(name, stored.late_stores) if stored.late_stores else None,
        )


def _subject(session: Session, suffix: str) -> str | None:
    subject = f"_natsoc-live.{session.stream.name}.{suffix}"
    return None if session.stream.captures(subject) else subject


def announce(state: ProjectionState) -> None:
    if subject := _subject(state.session, f"moved.{state.name}"):
        state.session.notify(subject, b"")


async def listen(state: ProjectionState, on_move: Callable[[], None]) -> None:
    """For as long as the log is connected."""
    if subject := _subject(state.session, f"moved.{state.name}"):
        await state.session.subscribe(subject, lambda *_: on_move())


async def answer_requests(
    state: ProjectionState, worker: str, drop: Callable[[int], bool]
) -> Callable[[], Awaitable[None]]:
    """Until the result is called."""
    session = state.session

    def status(_: bytes) -> bytes:
        run, report = state.run, Report.of_checkpoint(state.name, state.checkpoint)
        error = None if run.failure is None else describe_error(run.failure)
        own = {"worker": worker, "state": run.state, "error": error, "stuck": error and run.stuck}
        return report.model_copy(update=own).model_dump_json().encode()

    def parked(_: bytes) -> bytes:
        return state.checkpoint.to_bytes() if state.run.working and state.checkpoint else b""

    def skip(token: bytes) -> bytes:
        try:
            sequence = session.stream.check_position(Position.parse(token.decode()))
        except ValueError:
            return b""
        return b"accepted" if drop(sequence) else b""

    stops: list[Callable[[], Awaitable[None]]] = []

    async def stop() -> None:
        for each in stops:
            await each()

    try:
        answers = {"status": status, f"parked.{state.name}": parked, f"skip.{state.name}": skip}
        for suffix, answer in answers.items():
            if subject := _subject(session, suffix):
                stops.append(await session.subscribe(subject, _replying(session, answer)))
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
        if is_safe and (text := answer(data)):
            session.notify(address, text)

    return receive


async def survey(session: Session, seconds: float) -> list[Report]:
    """The reports of all the projections on this stream that answer within `seconds`."""
    subject, reports = _subject(session, "status"), []
    for data in await session.ask_everyone(subject, seconds) if subject else ():
        with suppress(ValidationError):
            reports.append(Report.model_validate_json(data))
    return reports


async def ask_for_checkpoint(
    session: Session, name: str, seconds: float
) -> StoredCheckpoint | None:
    """From the worker that holds the lease, if it answers."""
    subject = _subject(session, f"parked.{name}")
    data = subject and await session.ask_anyone(subject, b"", seconds)
    return StoredCheckpoint.from_bytes(name, data, 0) if data else None


async def ask_to_skip(session: Session, name: str, sequence: int, seconds: float) -> bool:
    """Whether the worker has taken the request. Only the checkpoint shows that it is done."""
    subject, token = _subject(session, f"skip.{name}"), str(session.position(sequence))
    return bool(subject and await session.ask_anyone(subject, token.encode(), seconds))
