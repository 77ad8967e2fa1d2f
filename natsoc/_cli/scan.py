"""Reading a whole stream behind a progress bar."""

from collections.abc import Awaitable, Callable

from natsoc._cli.terminal import progress
from natsoc._format.record import Record
from natsoc._log.session import Session


async def scan(
    session: Session,
    action: str,
    take: Callable[[Record], object],
    on_page: Callable[[list[Record]], Awaitable[None]] | None = None,
) -> None:
    """Give `take` every message up to the present head, markers included, after `on_page`."""
    head, newest = await session.head(">", session.deadline())
    pages, first = session.scan(">", 0, head, newest), 0
    with progress(action, 100) as reach:
        while records := await pages.page(session.deadline()):
            first = first or records[0].sequence
            if on_page:
                await on_page(records)
            for record in records:
                take(record)
            reach(100 * (pages.cursor - first + 1) // (head - first + 1))
