"""`natsoc export`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, TextIO

import typer

from natsoc._cli.shared.aggregates import Aggregates
from natsoc._cli.shared.connection import ServerOptions
from natsoc._cli.shared.export_file.writing import ExportWriter, whole_file
from natsoc._cli.shared.options import StreamName
from natsoc._cli.shared.scan import Condition, walk
from natsoc._cli.shared.signals import interruptible
from natsoc._cli.shared.tenants import Tenant, TenantLayouts, choose_tenant
from natsoc._cli.shared.terminal import plural, say, tell
from natsoc._cli.transfer.rehearsal import Rehearsal
from natsoc._cli.transfer.soundness import open_soundness
from natsoc._format.commits import as_whole_commit, is_marker
from natsoc._format.keys import kept_key
from natsoc._format.record import Record


async def export(
    options: ServerOptions,
    stream: StreamName,
    file: Annotated[str, typer.Argument(metavar="FILE", help="A path, or - for standard output.")],
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
    tenant: Tenant = None,
    layout: TenantLayouts = None,
) -> None:
    """Write a stream's messages to a JSON Lines file."""
    own = choose_tenant(tenant, layout, stream)
    path = Path(file)
    is_file = file != "-" and (path.is_file() or not path.exists())
    async with options.reading(stream) as session:
        with (
            interruptible(),
            whole_file(path, force) if is_file else _device(file) as output,
            open_soundness(Aggregates(layout, stream)) as soundness,
        ):
            writer = ExportWriter(output, session.stream)
            rehearsal = Rehearsal(session.stream.own_subjects, soundness)

            def take(commit: list[Record], condition: Condition) -> None:
                events = [record for record in commit if not is_marker(record)]
                if own:
                    own.keys_left_out += not events and any(map(kept_key, commit))
                    events = list(filter(own.has, events))
                    if not events:
                        return
                # An import would make a whole commit of one whose end the stream never had. But a
                # stream that sources another may hold any selection of its messages.
                if condition is Condition.UNFINISHED and not session.stream.has_sources:
                    if events:
                        first = events[0].sequence
                        tell(f"warning: the unfinished commit at sequence {first} is left out")
                elif events:
                    events = as_whole_commit(events) if condition is Condition.WHOLE else events
                    writer.add(events)
                    rehearsal.add(events)
                elif condition is not Condition.TORN:  # No event is left to carry its key.
                    writer.add(filter(kept_key, commit))

            await walk(session, "Exporting", take)
            writer.finish()
            warnings = list(rehearsal.warnings())
    if own:
        own.report()
    for warning in warnings:
        tell(f"warning: {warning}")
    if is_file:
        say(f"Exported {plural(writer.count, 'message')} from {stream} to {file}.")


@contextmanager
def _device(file: str) -> Iterator[TextIO]:
    if file == "-":
        yield sys.stdout
    else:
        with open(file, "w", encoding="ascii", newline="\n") as output:
            yield output
