"""`natsoc check`."""

from collections import Counter
from collections.abc import Iterator
from typing import Annotated

import typer

from natsoc._cli.aggregates import Aggregates, Layouts
from natsoc._cli.audit import Audit
from natsoc._cli.connection import ServerOptions, StreamName, describe, reader_of
from natsoc._cli.scan import scan
from natsoc._cli.signals import interruptible
from natsoc._cli.terminal import plural, say
from natsoc._errors import HistoryLost
from natsoc._log import fitness
from natsoc._log.fitness import Finding
from natsoc._log.read.commits import check_end
from natsoc._log.session import Session
from natsoc._wire.api import Json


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
    async with options.open() as api:
        info = await describe(api, stream)
        session, config = reader_of(api, info), info["config"]
        # An old server lacks the settings that the other findings would ask for.
        old = list(fitness.check_release(config))
        findings = old or [*_check_stream(session, info), *await _check_end(session)]
        _show(findings)
        fatal = Counter(finding.fatal for finding in findings)
        if deep and old:
            say("The messages were not read, since that is not safe on this release.")
        elif deep:
            with interruptible():
                fatal += await _check_messages(session, aggregates, bool(config.get("mirror")))
    errors, warnings = fatal[True], fatal[False]
    counts = f"{plural(errors, 'error')}, {plural(warnings, 'warning')}"
    say(f"Stream {stream} is {'not fit' if errors else 'fit'} to be an event store: {counts}.")
    return 1 if errors or (strict and warnings) else 0


def _check_stream(session: Session, info: Json) -> Iterator[Finding]:
    config, state, name = info["config"], info["state"], session.stream.name
    read_only = bool(config.get("mirror") or config.get("sealed"))
    yield from fitness.check_settings(config, (), read_only)
    if read_only:
        kind = "a mirror" if config.get("mirror") else "sealed"
        cure = "open it with Log(..., read_only=True)"
        yield Finding(False, f"stream {name} is {kind}, so it takes no writes", cure)
    elif not session.stream.has_markers:
        markers = fitness.marker_filter(name)
        subjects = ",".join([*config.get("subjects", ()), markers])
        yield Finding(
            False,
            f"stream {name} lacks the subject {markers}, so a transaction can have neither a key "
            "nor more guards than messages",
            f"add it with: nats stream edit {name} --subjects '{subjects}'",
        )
    if (gone := state["last_seq"] - state["messages"]) > 0:
        yield Finding(
            False,
            f"stream {name} lacks {gone:,} of its {plural(state['last_seq'], 'sequence')}, so a "
            "new projection stops with HistoryLost",
            "restore them, or give projections allow_gaps=True",
        )


async def _check_end(session: Session) -> list[Finding]:
    try:
        await check_end(session.reader, session.deadline())
    except HistoryLost as error:
        problem, _, cure = str(error).rpartition("; ")
        return [Finding(True, problem, cure)]
    return []


async def _check_messages(session: Session, aggregates: Aggregates, mirror: bool) -> Counter[bool]:
    for action in ("Checking", "Checking by layout"):
        audit = Audit(aggregates, mirror)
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
