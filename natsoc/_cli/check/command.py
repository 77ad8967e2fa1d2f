"""`natsoc check`."""

from collections import Counter
from typing import Annotated

import typer

from natsoc._cli.check.buckets import check_buckets
from natsoc._cli.check.monitoring import Monitors, check_syncing
from natsoc._cli.check.trial import Trial
from natsoc._cli.shared.aggregates import Aggregates, Layouts
from natsoc._cli.shared.application import StoreCode, find_code
from natsoc._cli.shared.audit import gap_findings, missing_findings, run_audit, show_findings
from natsoc._cli.shared.connection import ServerOptions
from natsoc._cli.shared.options import StreamName
from natsoc._cli.shared.signals import interruptible
from natsoc._cli.shared.terminal import plural, say
from natsoc._errors import InvalidInput
from natsoc._format.buckets import check_bucket_name
from natsoc._log.jetstream import Finding
from natsoc._log.read.commits import describe_tear
from natsoc._log.session import Session

Targets = Annotated[
    list[str] | None,
    typer.Option(
        "--with",
        metavar="MODULE:NAME",
        help="With --deep: decode all history with this EventStore, or decode and fold it with "
        "this Repository. Repeat it for several.",
    ),
]


async def check(
    options: ServerOptions,
    stream: StreamName,
    deep: Annotated[
        bool, typer.Option("--deep", help="Also read everything: versions, commits and guards.")
    ] = False,
    layout: Layouts = None,
    targets: Targets = None,
    bucket: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Also check a bucket with its own name. Repeatable."),
    ] = None,
    monitors: Monitors = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too.")] = False,
) -> int:
    """Say whether a stream, its buckets and its server are fit to be an event store."""
    if (layout or targets) and not deep:
        raise typer.BadParameter(f"{'--layout' if layout else '--with'} needs --deep")
    for name in bucket or ():
        check_bucket_name(name)
    aggregates = Aggregates(layout, stream)
    stores = find_code(targets or (), stream)
    async with options.open_stream(stream, any_release=True) as session:
        for store in stores:
            _check_subjects(session, store)
            await store.codec.tenancy.check(session, session.deadline())
            aggregates.prefer(store.codec.layout)
        findings = session.stream.release_findings()
        is_old_release = bool(findings)
        # An old server lacks the settings that the other findings would ask for.
        if not is_old_release:
            findings = list(session.stream.health_findings())
            if not deep:
                findings += await _count_missing(session)
            findings += await _check_end(session)
            findings += await check_buckets(session, bucket or (), stores)
            findings += await check_syncing(
                session.stream, monitors or (), session.connection.timeout
            )
        show_findings(findings)
        fatal = Counter(finding.fatal for finding in findings)
        if deep and is_old_release:
            say("The messages were not read, since that is not safe on this release.")
        elif deep:
            with interruptible():
                fatal += await _check_messages(session, aggregates, stores)
    errors = fatal[True]
    warnings = fatal[False]
    counts = f"{plural(errors, 'error')}, {plural(warnings, 'warning')}"
    purpose = "to be an event store for this code" if stores else "to be an event store"
    say(f"Stream {stream} is {'not fit' if errors else 'fit'} {purpose}: {counts}.")
    return 1 if errors or (strict and warnings) else 0


def _check_subjects(session: Session, store: StoreCode) -> None:
    """Refuse a store whose subjects the stream lacks. It would pass, with nothing checked."""
    try:
        session.stream.check_guard_filter(store.codec.layout.every)
    except InvalidInput as error:
        raise InvalidInput(f"store {store.codec.store}: {error}") from None


async def _check_end(session: Session) -> list[Finding]:
    torn = await session.find_torn_end()
    return [describe_tear(session.stream.name, torn)] if torn else []


async def _count_missing(session: Session) -> list[Finding]:
    """Work out from the stream's counts how many messages are gone and not recorded.

    A purge that is under way has recorded more than it has deleted, and so can hide some.
    """
    stream = session.stream
    if stream.last_sequence == stream.messages:
        return []
    gaps = session.gaps(stream.last_sequence)
    await gaps.read()
    missing = stream.last_sequence - stream.messages - gaps.passed.count
    return missing_findings(stream.name, missing, stream.last_sequence)


async def _check_messages(
    session: Session, aggregates: Aggregates, stores: list[StoreCode]
) -> Counter[bool]:
    """Do the work of `--deep`, and show it. Returns how many findings are fatal, and not fatal."""
    trials = [Trial(store) for store in stores]
    audit, walked = await run_audit(session, aggregates, trials)
    others = gap_findings(session, walked)
    others += [finding for trial in trials for finding in trial.findings()]
    show_findings(audit.findings + others)
    say(f"Read {plural(audit.messages, 'message')} of {plural(len(audit.versions), 'aggregate')}.")
    for trial in trials:
        for line in trial.summary():
            say(line)
    return audit.fatal + Counter(finding.fatal for finding in others)
