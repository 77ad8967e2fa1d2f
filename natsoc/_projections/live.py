"""What running projections tell other processes over plain NATS. Any of it may be lost."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

from pydantic import BaseModel, ValidationError

from natsoc._format.buckets import describe_error
from natsoc._format.tokens import Position
from natsoc._log.session import Session
from natsoc._projections.state import ProjectionState


class Report(BaseModel):
    name: str
    worker: str
    state: str
    position: Position | None
    error: str | None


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


async def answer_surveys(
    state: ProjectionState, worker: str
) -> Callable[[], Awaitable[None]] | None:
    """Until the result is called."""

    def answer(_subject: bytes, reply: bytes, _data: bytes, _block: bytes | None) -> None:
        address, session = reply.decode(errors="replace"), state.session
        # Whoever asks chooses the address, and must not make this process write to the stream.
        if 0 < len(reply) < 500 and address[0] != "$" and not session.stream.captures(address):
            position = Position.parse(state.checkpoint.position) if state.checkpoint else None
            error = None if state.run.failure is None else describe_error(state.run.failure)
            report = Report(
                name=state.name,
                worker=worker,
                state=state.run.state,
                position=position,
                error=error,
            )
            session.notify(address, report.model_dump_json().encode())

    subject = _subject(state.session, "status")
    return await state.session.subscribe(subject, answer) if subject else None


async def survey(session: Session, seconds: float) -> list[Report]:
    """The reports of all the projections on this stream that answer within `seconds`."""
    subject, reports = _subject(session, "status"), []
    for data in await session.ask_everyone(subject, seconds) if subject else ():
        with suppress(ValidationError):
            reports.append(Report.model_validate_json(data))
    return reports
