"""What running projections tell other processes over plain NATS. Any of it may be lost."""

from collections.abc import Awaitable, Callable

from pydantic import BaseModel, ValidationError

from natsoc._format.tokens import Position
from natsoc._log.session import Session

Unsubscribe = Callable[[], Awaitable[None]]


class Report(BaseModel):
    name: str
    worker: str
    state: str
    position: Position | None
    error: str | None


def _subject(session: Session, suffix: str) -> str | None:
    subject = f"_natsoc-live.{session.stream.name}.{suffix}"
    return None if session.stream.captures(subject) else subject


def announce(session: Session, name: str) -> None:
    if subject := _subject(session, f"moved.{name}"):
        session.notify(subject, b"")


async def listen(session: Session, name: str, on_move: Callable[[], None]) -> None:
    """For as long as the log is connected."""
    if subject := _subject(session, f"moved.{name}"):
        await session.subscribe(subject, lambda *_: on_move())


async def answer_surveys(session: Session, report: Callable[[], Report]) -> Unsubscribe | None:
    def answer(_subject: bytes, reply: bytes, _data: bytes, _block: bytes | None) -> None:
        address = reply.decode(errors="replace")
        # Whoever asks chooses the address, and must not make this process write to the stream.
        if (
            address
            and len(reply) < 500
            and address[0] != "$"
            and not session.stream.captures(address)
        ):
            session.notify(address, report().model_dump_json().encode())

    subject = _subject(session, "status")
    return await session.subscribe(subject, answer) if subject else None


async def survey(session: Session, seconds: float) -> list[Report]:
    """The reports of all the projections on this stream that answer within `seconds`."""
    subject = _subject(session, "status")
    if subject is None:
        return []
    reports = []
    for data in await session.ask_everyone(subject, seconds):
        try:
            reports.append(Report.model_validate_json(data))
        except ValidationError:
            continue
    return reports
