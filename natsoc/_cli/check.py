"""`natsoc check`."""

from collections import Counter
from typing import Annotated

import typer

from natsoc._cli.aggregates import Aggregates, Layouts
from natsoc._cli.audit import Audit
from natsoc._cli.connection import ServerOptions, StreamName
from natsoc._cli.scan import scan
from natsoc._cli.signals import interruptible
from natsoc._cli.terminal import plural, say
from natsoc._log.jetstream import Finding
from natsoc._log.read.commits import describe_tear
from natsoc._log.session import Session


async def check(
    options: ServerOptions,
    stream: StreamName,
    deep: Annotated[
        bool, typer.Option("--deep", help="Also read everything: versions, commits and guards.")
    ] = False,
    layout: Layouts = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too.")] = False,
) -> int:
    """Say whether a stream and its server are fit to be an event store."""
    if layout and not deep:
        raise typer.BadParameter("--layout needs --deep")
    aggregates = Aggregates(layout, stream)
    async with options.reading(stream, any_release=True) as session:
        # An old server lacks the settings that the other findings would ask for.
        old = session.stream.release_findings()
        findings = old or [*session.stream.health_findings(), *await _check_end(session)]
        _show(findings)
        fatal = Counter(finding.fatal for finding in findings)
        if deep and old:
            say("The messages were not read, since that is not safe on this release.")
        elif deep:
            with interruptible():
                fatal += await _check_messages(session, aggregates)
    errors, warnings = fatal[True], fatal[False]
    counts = f"{plural(errors, 'error')}, {plural(warnings, 'warning')}"
    say(f"Stream {stream} is {'not fit' if errors else 'fit'} to be an event store: {counts}.")
    return 1 if errors or (strict and warnings) else 0


async def _check_end(session: Session) -> list[Finding]:
    torn = await session.find_torn_end()
    return [describe_tear(session.stream.name, torn)] if torn else []


async def _check_messages(session: Session, aggregates: Aggregates) -> Counter[bool]:
    for action in ("Checking", "Checking by layout"):
        audit = Audit(aggregates, session.stream.is_mirror)
        await scan(session, action, audit.add)
        findings = list(audit.finish())
        if not audit.misjudged:
            break
    _show(findings)
    say(f"Read {plural(audit.messages, 'message')} of {plural(len(audit.versions), 'aggregate')}.")
    return audit.fatal


def _show(findings: list[Finding]) -> None:
    for finding in sorted(findings, key=lambda finding: not finding.fatal):
        label, style = ("error: ", "bold red") if finding.fatal else ("warning: ", "yellow")
        say(finding.problem, label, style)
        say(finding.cure, "  cure: ", "dim")
