"""`natsoc read`."""

import asyncio
import logging
import select
import shlex
import sys
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import partial
from typing import Annotated

import typer

from natsoc._cli.read.table import Table
from natsoc._cli.read.tree import as_tree
from natsoc._cli.shared.connection import ServerOptions
from natsoc._cli.shared.export_file.lines import format_line
from natsoc._cli.shared.options import (
    A_PLACE,
    A_TIME,
    JsonOption,
    StreamName,
    parse_place,
    parse_time,
    parse_until,
)
from natsoc._cli.shared.tenants import Tenant, TenantLayouts, TenantsEvents, choose_tenant
from natsoc._cli.shared.terminal import tell
from natsoc._errors import NatsocError, Unsupported
from natsoc._format.commits import event_id
from natsoc._format.correlation import stored_correlation
from natsoc._format.record import Record
from natsoc._log.session import Feed, Session
from natsoc._telemetry import logger

Render = Callable[[Sequence[Record]], Iterable[str]]


async def read(
    options: ServerOptions,
    stream: StreamName,
    filter: Annotated[
        str | None, typer.Argument(metavar="[FILTER]", help="A subject, with any wildcards.")
    ] = None,
    after: Annotated[str | None, typer.Option(help=f"Start after {A_PLACE}.")] = None,
    since: Annotated[str | None, typer.Option(help=f"Start at {A_TIME}.")] = None,
    until: Annotated[
        str | None, typer.Option(help="Stop at, and include, what --after or --since takes.")
    ] = None,
    limit: Annotated[int | None, typer.Option(min=0, help="Stop after so many messages.")] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on to show new messages.")
    ] = False,
    metadata: Annotated[
        bool, typer.Option("--metadata", help="Add a column with each event's metadata.")
    ] = False,
    correlation: Annotated[
        str | None,
        typer.Option(metavar="ID", help="Show what one request caused, as a tree by causation."),
    ] = None,
    tenant: Tenant = None,
    layout: TenantLayouts = None,
    json: JsonOption = False,
) -> None:
    """Show a stream's messages, grouped by commit."""
    if follow and until is not None:
        raise typer.BadParameter("--follow and --until cannot go together")
    if follow and correlation is not None:
        raise typer.BadParameter("--follow and --correlation cannot go together")
    start = None if after is None else parse_place("--after", after)
    earliest = None if since is None else parse_time("--since", since)
    stop = None if until is None else parse_until(until, f"{A_PLACE}, or {A_TIME}")
    own = choose_tenant(tenant, layout, stream)
    output = _Output(partial(map, format_line) if json else Table(metadata).lines, limit, own)
    try:
        async with options.reading(stream) as session:
            if follow and (retention := session.stream.retention) != "limits":
                raise Unsupported(
                    f"stream {stream} has retention {retention}, so following it would delete "
                    "messages; read it without --follow"
                )
            if correlation is not None:
                everything = session.replay(filter, start, earliest, stop, None, None)
                records = await _correlated(everything, correlation, limit, own)
                return _show_correlated(records, None if json else Table(metadata))
            replay = session.replay(filter, start, earliest, stop, None if own else limit, None)
            try:
                async for record in replay:
                    if output.wanted == 0:
                        break
                    output.add(record)
            finally:
                output.flush()
            if own and limit != 0:
                own.report()
            if filter and output.is_empty:
                await _suggest_wildcard(session, filter)
            if follow and output.wanted != 0:
                reached = max(replay.guard.sequence, session.stream.check_place("after", start))
                await _follow(session.follow(filter, reached), earliest, output)
    except BrokenPipeError:  # The reader has all that it wants, as with `| head`.
        pass


async def _correlated(
    records: AsyncIterable[Record], id: str, limit: int | None, own: TenantsEvents | None
) -> list[Record]:
    """An event that was written with no correlation id is found by its own id."""
    found: list[Record] = []
    async for record in records:
        if len(found) == limit:
            break
        is_wanted = own is None or own.has(record)
        if is_wanted and (stored_correlation(record) or event_id(record)) == id:
            found.append(record)
    if not found and limit != 0:
        tell(f"no event has the correlation id {id!r}")
    return found


def _show_correlated(records: list[Record], table: Table | None) -> None:
    """Without a table they are JSON lines, which stay in stream order."""
    lines: Iterable[str] = map(format_line, records)
    if table:
        tree = list(as_tree(records))
        lines = table.lines([record for _, record in tree], [branch for branch, _ in tree])
    sys.stdout.writelines(f"{line}\n" for line in lines)
    sys.stdout.flush()


async def _suggest_wildcard(session: Session, filter: str) -> None:
    """An aggregate's name is the start of its subjects, and so matches none of them."""
    if not filter.endswith(">"):
        with suppress(NatsocError):
            wider = f"{filter}.>"
            (_, own), (_, below) = await session.heads([filter, wider], session.deadline())
            if below and not own:
                tell(f"nothing matches {filter}; try {shlex.quote(wider)}")


class _Output:
    def __init__(self, render: Render, wanted: int | None, own: TenantsEvents | None) -> None:
        self.wanted = wanted
        self._own = own
        self.is_empty = True
        self._render = render
        self._held: list[Record] = []
        self._size = 0

    def add(self, record: Record) -> None:
        if self._own and not self._own.has(record):
            return
        self._held.append(record)
        self.is_empty = False
        self._size += len(record.data) + 200
        if self.wanted:
            self.wanted -= 1
        if self._size > 2**16:
            self.flush()

    def flush(self) -> None:
        records, self._held, self._size = self._held, [], 0
        sys.stdout.write("".join(f"{line}\n" for line in self._render(records)))
        sys.stdout.flush()


async def _follow(feed: Feed, since: datetime | None, output: _Output) -> None:
    async def show() -> None:
        async for record in feed:
            if since is None or record.time >= since:
                output.add(record)
                output.flush()
                if output.wanted == 0:
                    return

    with _showing_warnings():
        async with feed:
            showing = asyncio.create_task(show())
            while not showing.done() and not _reader_is_gone():
                await asyncio.wait([showing], timeout=0.2)
            showing.cancel()
            await asyncio.wait([showing])
    if not showing.cancelled():
        showing.result()


def _reader_is_gone() -> bool:
    """On a quiet stream no write would find that out."""
    try:
        poll = select.poll()
        poll.register(sys.stdout, 0)
    except (AttributeError, OSError, TypeError, ValueError):  # Windows, or no real file
        return False
    return any(events & (select.POLLERR | select.POLLHUP) for _, events in poll.poll(0))


class _WarningPrinter(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tell(f"warning: {record.getMessage()}")


@contextmanager
def _showing_warnings() -> Iterator[None]:
    """A feed outlasts an outage, and its silence should not pass for a quiet stream."""
    handler = _WarningPrinter(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
