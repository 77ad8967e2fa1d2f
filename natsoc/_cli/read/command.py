"""`natsoc read`."""

import asyncio
import logging
import select
import shlex
import sys
from collections.abc import AsyncIterable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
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
from natsoc._log.session import Feed, Session, Stream
from natsoc._telemetry import logger

_BATCH_BYTES = 2**16
"""About this much output is written at once."""
_LINE_BYTES = 200
"""An estimate of what a line holds beside the payload."""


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
    tenant_events = choose_tenant(tenant, layout, stream)
    picker = _Picker(tenant_events, correlation, limit)
    table = None if json else Table(metadata)
    try:
        async with options.open_stream(stream) as session:
            if follow:
                _check_can_follow(session.stream)
            # The replay can apply the limit only if every message that it gives is shown.
            replay_limit = limit if tenant is None and correlation is None else None
            replay = session.replay(filter, start, earliest, stop, replay_limit, None)
            if correlation is not None:
                await _show_tree(replay, picker, table)
            else:
                await _show_in_order(replay, picker, table)
            if limit != 0:
                picker.report()
            if filter and correlation is None and not picker.count:
                await _suggest_wildcard(session, filter)
            if follow and not picker.is_full:
                reached = max(replay.guard.sequence, session.stream.check_place("after", start))
                await _follow(session.follow(filter, reached), earliest, picker, table)
    except BrokenPipeError:  # The pipe's reader has all that it wants, as with `| head`.
        pass


class _Picker:
    """The one place that applies `--tenant`, `--correlation` and `--limit`."""

    def __init__(
        self, tenant_events: TenantsEvents | None, correlation: str | None, limit: int | None
    ) -> None:
        self.count = 0
        self._tenant_events = tenant_events
        self._correlation = correlation
        self._limit = limit

    @property
    def is_full(self) -> bool:
        return self.count == self._limit

    def takes(self, record: Record) -> bool:
        """Whether `record` is to be shown. If so, it is counted."""
        if self._tenant_events and not self._tenant_events.has(record):
            return False
        if self._correlation is not None:
            # An event that was written with no correlation id is found by its own id.
            correlation = stored_correlation(record) or event_id(record)
            if correlation != self._correlation:
                return False
        self.count += 1
        return True

    def report(self) -> None:
        """Tell the user what was left out, and what was not found."""
        if self._tenant_events:
            self._tenant_events.report()
        if self._correlation is not None and not self.count:
            tell(f"no event has the correlation id {self._correlation!r}")


def _check_can_follow(stream: Stream) -> None:
    if stream.retention != "limits":
        raise Unsupported(
            f"stream {stream.name} has retention {stream.retention}, so following it would delete "
            "messages; read it without --follow"
        )


async def _show_in_order(
    replay: AsyncIterable[Record], picker: _Picker, table: Table | None
) -> None:
    """Print the messages in batches. If the replay fails, what was read is still printed."""
    held: list[Record] = []
    size = 0
    try:
        async for record in replay:
            if picker.is_full:
                break
            if not picker.takes(record):
                continue
            held.append(record)
            size += len(record.data) + _LINE_BYTES
            if size > _BATCH_BYTES:
                batch, held = held, []
                size = 0
                _print(batch, table)
    finally:
        _print(held, table)


async def _show_tree(replay: AsyncIterable[Record], picker: _Picker, table: Table | None) -> None:
    """Print each event under its cause. JSON lines stay in stream order."""
    records = []
    async for record in replay:
        if picker.is_full:
            break
        if picker.takes(record):
            records.append(record)
    if table is None:
        _print(records, None)
    else:
        tree = list(as_tree(records))
        _print([record for _, record in tree], table, [branch for branch, _ in tree])


def _print(records: Sequence[Record], table: Table | None, branches: Iterable[str] = ()) -> None:
    """Print rows of the table, or JSON lines if there is no table."""
    lines = table.lines(records, branches) if table else map(format_line, records)
    sys.stdout.write("".join(f"{line}\n" for line in lines))
    sys.stdout.flush()


async def _suggest_wildcard(session: Session, filter: str) -> None:
    """A filter like `order.42` matches no event, since it is only the start of their subjects."""
    if filter.endswith(">"):
        return
    wider = f"{filter}.>"
    with suppress(NatsocError):
        (_, exact), (_, below) = await session.reader.heads([filter, wider], session.deadline())
        if below and not exact:
            tell(f"nothing matches {filter}; try {shlex.quote(wider)}")


async def _follow(feed: Feed, since: datetime | None, picker: _Picker, table: Table | None) -> None:
    """Print each new message at once, until the limit is reached or the pipe is closed."""

    async def show() -> None:
        async for record in feed:
            is_late_enough = since is None or record.time >= since
            if is_late_enough and picker.takes(record):
                _print([record], table)
                if picker.is_full:
                    return

    with _showing_warnings():
        async with feed:
            showing = asyncio.create_task(show())
            while not showing.done() and not _pipe_is_closed():
                await asyncio.wait([showing], timeout=0.2)
            showing.cancel()
            await asyncio.wait([showing])
    if not showing.cancelled():
        showing.result()


def _pipe_is_closed() -> bool:
    """Ask the system, since on a quiet stream there is no write that would fail."""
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
    """Print the library's warnings. A feed waits out an outage, which would look like quiet."""
    handler = _WarningPrinter(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
