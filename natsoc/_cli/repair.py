"""`natsoc repair`. It records before it deletes, so it is safe to kill, and to repeat."""

from collections.abc import Iterable
from dataclasses import dataclass
from heapq import merge
from pathlib import Path
from typing import Annotated

import typer

from natsoc._cli.shared.aggregates import Aggregates, Layouts
from natsoc._cli.shared.audit import gap_findings, run_audit, show_findings
from natsoc._cli.shared.connection import ServerOptions
from natsoc._cli.shared.deleting import Deletion, check_can_record, denied
from natsoc._cli.shared.keeping import check_path, kept_in
from natsoc._cli.shared.options import DryRun, JsonOption, StreamName, Yes
from natsoc._cli.shared.signals import interruptible
from natsoc._cli.shared.terminal import confirm, plural, print_json, say
from natsoc._errors import REPAIR_EVENT, HistoryLost, Unavailable
from natsoc._format.commits import is_marker
from natsoc._format.gaps import ANY_STORE, NO_STORE, Ranges
from natsoc._format.record import Record
from natsoc._log.jetstream import Finding
from natsoc._log.session import Session


async def repair(
    options: ServerOptions,
    stream: StreamName,
    to: Annotated[
        str | None, typer.Option(metavar="FILE", help="Keep the torn commits in this export file.")
    ] = None,
    layout: Layouts = None,
    yes: Yes = False,
    dry_run: DryRun = False,
    json: JsonOption = False,
) -> None:
    """Delete torn commits, and record every gap as accepted. Stop all writers first."""
    if json and not (yes or dry_run):
        raise typer.BadParameter("--json needs --yes or --dry-run")
    path = check_path(to)
    aggregates = Aggregates(layout, stream)
    async with options.open_stream(stream, may_write=True) as session:
        with interruptible():
            damage = await _examine(session, aggregates)
            if not json:
                show_findings(damage.findings)
            if damage.exists:
                await _check_can_repair(session, damage)
    if damage.exists and not dry_run:
        if not yes:
            confirm(
                f"This will {damage.describe('delete', 'record')}. Repair it?", "nothing changed"
            )
        async with options.open_stream(stream, may_write=True) as session:
            with interruptible():
                await _repair(session, damage, path)
    _report(stream, damage, dry_run, json)


@dataclass(slots=True)
class _Damage:
    """What a pass over the stream has found."""

    findings: list[Finding]
    head: tuple[int, Record | None]
    """The stream's head before the pass. The repair is refused if it has moved."""
    torn: list[list[Record]]
    left_over: list[Record]
    """The messages of torn commits that an earlier repair has recorded, and not yet deleted."""
    missing: Ranges
    after_tear: Record | None
    """The first event that follows a torn commit in one of its aggregates."""

    @property
    def exists(self) -> bool:
        return bool(self.torn or self.left_over or self.missing)

    @property
    def to_delete(self) -> list[Record]:
        return list(merge(self.left_over, *self.torn, key=lambda record: record.sequence))

    @property
    def to_record(self) -> dict[str, Ranges]:
        torn = _ranges_of(record for commit in self.torn for record in commit)
        return {NO_STORE: torn, ANY_STORE: self.missing}

    def describe(self, delete: str, record: str) -> str:
        """Say what the repair does. The arguments are the two verbs, in the right tense."""
        messages = plural(len(self.to_delete), "message")
        missing = plural(self.missing.count, "missing message")
        return f"{delete} {messages} of torn commits, and {record} {missing} as gone for good"


async def _examine(session: Session, aggregates: Aggregates) -> _Damage:
    head = await session.head(">", session.deadline())
    audit, walked = await run_audit(session, aggregates)
    findings = audit.findings + gap_findings(session, walked)
    return _Damage(
        findings, head, audit.torn, walked.torn_left_over, walked.missing, audit.after_tear
    )


async def _check_can_repair(session: Session, damage: _Damage) -> Deletion:
    """Raise if the repair is impossible or unsafe. Returns the deletion that carries it out."""
    stream = session.stream
    era = session.era
    check_can_record(stream)
    if stream.denies_delete and damage.to_delete:
        raise denied(stream, "deny_delete")
    if later := damage.after_tear:
        raise HistoryLost(
            f"the event at sequence {later.sequence} on {later.subject} follows a torn commit of "
            f"its aggregate, and may rest on that, so nothing was changed; {REPAIR_EVENT}"
        )
    if await session.head(">", session.deadline()) != damage.head:
        raise Unavailable(
            f"stream {stream.name} has been written to meanwhile, so nothing was changed; stop all "
            "its writers first"
        )
    deletion = Deletion(session, era, damage.head[0], damage.to_record)
    await deletion.check_room()
    return deletion


async def _repair(session: Session, damage: _Damage, path: Path | None) -> None:
    # The checks are made again, since the stream can have changed while the user was asked.
    deletion = await _check_can_repair(session, damage)
    with kept_in(path, session.stream, dry_run=False) as keep:
        keep([record for record in damage.to_delete if not is_marker(record)])
    try:
        await deletion.record()
        await deletion.delete(_ranges_of(damage.to_delete))
    except BaseException as error:
        error.add_note("run the repair again to finish it")
        raise


def _ranges_of(records: Iterable[Record]) -> Ranges:
    ranges = Ranges()
    for record in records:
        ranges.add(record.sequence, record.sequence)
    return ranges


def _report(stream: str, damage: _Damage, dry_run: bool, json: bool) -> None:
    if json:
        findings = [
            {"level": "error" if each.fatal else "warning", "problem": each.problem}
            for each in damage.findings
        ]
        deleted = [record.sequence for record in damage.to_delete]
        fields = {"deleted": deleted, "missing": damage.missing.count, "findings": findings}
        print_json({"stream": stream, "dry_run": dry_run, **fields})
    elif not damage.exists:
        say(f"Stream {stream} has no torn commit, and no gap that is not recorded.")
    elif dry_run:
        say(f"Would {damage.describe('delete', 'record')}.")
    else:
        say(f"{damage.describe('Deleted', 'recorded')}.")
