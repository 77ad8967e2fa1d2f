"""`natsoc export`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TextIO

import typer

from natsoc._cli.shared.aggregates import Aggregates
from natsoc._cli.shared.connection import ServerOptions
from natsoc._cli.shared.export_file.writing import ExportWriter, whole_file
from natsoc._cli.shared.options import StreamName
from natsoc._cli.shared.scan import Condition, walk
from natsoc._cli.shared.signals import interruptible
from natsoc._cli.shared.tenants import Tenant, TenantLayouts, TenantsEvents, choose_tenant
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
    tenant_events = choose_tenant(tenant, layout, stream)
    path = Path(file)
    is_file = file != "-" and (path.is_file() or not path.exists())
    async with options.open_stream(stream) as session:
        with (
            interruptible(),
            whole_file(path, force) if is_file else _device(file) as output,
            open_soundness(Aggregates(layout, stream)) as soundness,
        ):
            writer = ExportWriter(output, session.stream)
            rehearsal = Rehearsal(session.stream.own_subjects, soundness)
            exporter = _Exporter(writer, rehearsal, tenant_events, session.stream.has_sources)
            await walk(session, "Exporting", exporter.add)
            writer.finish()
            warnings = list(rehearsal.warnings())
    if tenant_events:
        tenant_events.report()
    for warning in warnings:
        tell(f"warning: {warning}")
    if is_file:
        say(f"Exported {plural(writer.count, 'message')} from {stream} to {file}.")


@dataclass(slots=True)
class _Exporter:
    """Decides what of each commit goes into the file."""

    writer: ExportWriter
    rehearsal: Rehearsal
    tenant_events: TenantsEvents | None
    has_sources: bool

    def add(self, commit: list[Record], condition: Condition) -> None:
        events = [record for record in commit if not is_marker(record)]
        if self.tenant_events:
            if not events and any(map(kept_key, commit)):
                self.tenant_events.keys_left_out += 1
            events = list(filter(self.tenant_events.has, events))
            if not events:
                return
        # An import would turn an unfinished commit into a whole one, so it is left out. But a
        # stream that sources another may rightly hold only some messages of a commit.
        if condition is Condition.UNFINISHED and not self.has_sources:
            if events:
                first = events[0].sequence
                tell(f"warning: the unfinished commit at sequence {first} is left out")
        elif events:
            if condition is Condition.WHOLE:
                events = as_whole_commit(events)
            self.writer.add(events)
            self.rehearsal.add(events)
        elif condition is not Condition.TORN:
            # No event is left to carry the commit's key, so the key's marker is exported.
            self.writer.add(filter(kept_key, commit))


@contextmanager
def _device(file: str) -> Iterator[TextIO]:
    """Open what is not a plain file, such as a pipe, and so cannot be put in place at the end."""
    if file == "-":
        yield sys.stdout
    else:
        with open(file, "w", encoding="ascii", newline="\n") as output:
            yield output
