"""`natsoc purge`. Its steps are in an order that makes it safe to kill, and to repeat:

1. Find the aggregates that were removed before the given time.
2. Write their events to the file, and sync that.
3. Record their sequences in the stream.
4. Delete them, and the snapshots that are of no more use.

Every check that can refuse the purge is made before the file gets its final name. Only the
projections are checked again after step 3, since one may have been reset meanwhile.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

import typer

from natsoc._checks import check_seconds
from natsoc._cli.purge.readers import Readers
from natsoc._cli.purge.removed import Aggregate, RemovedAggregates, Selection
from natsoc._cli.purge.stale_snapshots import find_stale
from natsoc._cli.shared.connection import ServerOptions
from natsoc._cli.shared.deleting import Deletion, check_can_record, denied
from natsoc._cli.shared.keeping import check_path, incomplete_file, kept_in, records_in
from natsoc._cli.shared.options import (
    A_TIME,
    DryRun,
    JsonOption,
    StreamName,
    WaitOption,
    parse_time,
)
from natsoc._cli.shared.scan import Walk, scan, walk
from natsoc._cli.shared.signals import interruptible
from natsoc._cli.shared.terminal import plural, print_json, progress, say, tell
from natsoc._errors import REPAIR_STREAM, HistoryLost, InvalidInput
from natsoc._format.buckets import check_bucket_name, default_bucket
from natsoc._format.commits import event_id
from natsoc._format.removals import is_removal
from natsoc._format.snapshots import keys_of
from natsoc._format.times import to_nanoseconds
from natsoc._log.session import Session


async def purge(
    options: ServerOptions,
    stream: StreamName,
    before: Annotated[str, typer.Option(help=f"Purge what was removed before {A_TIME}.")],
    to: Annotated[
        str | None, typer.Option(metavar="FILE", help="Keep the events in this export file.")
    ] = None,
    discard: Annotated[bool, typer.Option("--discard", help="Keep no copy of them.")] = False,
    checkpoints: Annotated[
        list[str] | None,
        typer.Option(metavar="BUCKET", help="Another bucket of checkpoints. Repeatable."),
    ] = None,
    snapshots: Annotated[
        list[str] | None,
        typer.Option(metavar="BUCKET", help="Another bucket of snapshots. Repeatable."),
    ] = None,
    wait: WaitOption = 1.0,
    dry_run: DryRun = False,
    json: JsonOption = False,
) -> None:
    """Free the space of removed aggregates. After any interruption, run it again."""
    if (to is not None) == discard:
        raise typer.BadParameter("give either --to FILE, or --discard")
    time = to_nanoseconds(parse_time("--before", before))
    path = check_path(to)
    check_seconds("--wait", wait)
    async with options.open_stream(stream, may_write=True) as session:
        with interruptible():
            readers = Readers(session, await _buckets(session, "checkpoints", checkpoints), wait)
            snapshot_buckets = await _buckets(session, "snapshots", snapshots)
            run = _Purge(session, path, readers, snapshot_buckets, dry_run)
            outcome = await run.purge(time)
    if json:
        print_json({"stream": stream, "dry_run": dry_run, **asdict(outcome)})
    else:
        _show(stream, outcome, dry_run)


async def _buckets(session: Session, purpose: str, named: list[str] | None) -> list[str]:
    """The default bucket for `purpose`, and those `named`, which must exist."""
    for name in named or ():
        if not await session.bucket(purpose, check_bucket_name(name)).find(session.deadline()):
            raise InvalidInput(f"bucket {name} does not exist; check the name after --{purpose}")
    return list(dict.fromkeys([default_bucket(purpose, session.stream.name), *(named or ())]))


@dataclass(slots=True)
class _PurgeSummary:
    """What a purge has done. Its fields are those of `--json`."""

    aggregates: int
    events: int
    bytes: int
    snapshots: int
    file: str | None
    left: int
    """How many more aggregates could be purged, but are not in the file that exists."""


@dataclass(slots=True)
class _Purge:
    session: Session
    path: Path | None
    readers: Readers
    snapshot_buckets: list[str]
    dry_run: bool

    async def purge(self, before: int) -> _PurgeSummary:
        session = self.session
        check_can_record(session.stream)
        if session.stream.denies_purge:
            raise denied(session.stream, "deny_purge")
        era = session.era
        removed = RemovedAggregates(session.stream.name)
        walked = await walk(session, "Finding what is removed", removed.add)
        await walked.confirm_left_over(session)
        self._check_repair_has_ended(walked)
        due = self._choose(removed, before)

        with kept_in(self.path, session.stream, dry_run=self.dry_run) as keep:
            selection = Selection(removed, walked, keep)
            if due:
                await scan(session, "Reading its events", selection.add, until=walked.head)
            selection.finish()
            with_events = [each for each in due if each.events]
            chosen = [each for each in with_events if each.is_chosen]
            left = len(with_events) - len(chosen)
            if self.path and left and not chosen:
                raise incomplete_file(self.path, plural(left, "aggregate"))
            deletion = Deletion(session, era, walked.head, selection.to_record)
            # A record that is not yet written comes after every projection's start.
            recorded_at = math.inf if deletion.has_new_record else walked.gaps.newest
            await self.readers.check(chosen, selection.to_delete, recorded_at)
            await deletion.check_room()
            if self.path and not self.path.exists() and selection.recorded_before:
                tell(
                    f"warning: an earlier purge has recorded {selection.recorded_before:,} of "
                    "these events, and may have deleted others; keep that one's file too"
                )

        try:
            if not self.dry_run:
                if recorded_at := await deletion.record():
                    await self.readers.check(chosen, selection.to_delete, recorded_at)
                await self._delete(deletion, selection, chosen)
            snapshots = await self._drop_snapshots(due)
        except BaseException as error:
            error.add_note("nothing is lost; run the same purge again to finish it")
            raise
        file = str(self.path) if self.path and chosen else None
        events = selection.to_delete.count
        return _PurgeSummary(len(chosen), events, selection.bytes, snapshots, file, left)

    def _check_repair_has_ended(self, walked: Walk) -> None:
        if walked.torn_left_over:
            name = self.session.stream.name
            raise HistoryLost(f"stream {name} still has a part of a torn commit; {REPAIR_STREAM}")

    def _choose(self, removed: Iterable[Aggregate], before: int) -> list[Aggregate]:
        """Return the aggregates that are due, and mark as chosen those that this run will purge.

        If the file exists, this run resumes an earlier one, and chooses only what is in the file.
        """
        in_file = None
        if self.path and self.path.exists():
            in_file = {event_id(each) for each in records_in(self.path) if is_removal(each)}
        due = []
        for aggregate in removed:
            if aggregate.is_in_use:
                filter = aggregate.removal.filter
                tell(f"warning: {filter} was written to after its removal; remove it again")
            elif aggregate.time < before:
                aggregate.is_chosen = in_file is None or aggregate.event_id in in_file
                due.append(aggregate)
        return due

    async def _delete(
        self, deletion: Deletion, selection: Selection, chosen: Sequence[Aggregate]
    ) -> None:
        """Delete by sequence. Only if the stream denies that, purge each aggregate by its filter.

        The server's purge searches the whole stream each time, and so is far slower.
        """
        session = self.session
        if not session.stream.denies_delete:
            return await deletion.delete(selection.to_delete)
        with progress("Deleting", len(chosen)) as reach:
            for count, each in enumerate(chosen, 1):
                await deletion.check_same_history()
                await session.api.purge(each.removal.filter, each.sequence, session.deadline())
                reach(count)

    async def _drop_snapshots(self, due: Sequence[Aggregate]) -> int:
        session = self.session
        removed = {keys_of(each.removal.store, each.removal.id) for each in due}
        total = 0
        for name in self.snapshot_buckets:
            bucket = session.bucket("snapshots", name)
            stale = await find_stale(session, bucket, removed)
            total += len(stale)
            if self.dry_run:
                continue
            with progress("Dropping snapshots", len(stale)) as reach:
                for count, key in enumerate(stale, 1):
                    await bucket.purge(key, stale[key], session.deadline())
                    reach(count)
        return total


def _show(stream: str, outcome: _PurgeSummary, dry_run: bool) -> None:
    what = f"{plural(outcome.events, 'event')} of {plural(outcome.aggregates, 'aggregate')}"
    size = plural(outcome.bytes, "byte")
    snapshots = plural(outcome.snapshots, "snapshot")
    say(f"{'Would purge' if dry_run else 'Purged'} {what} ({size}) from {stream}, and {snapshots}.")
    if outcome.file:
        say(f"The events {'would be' if dry_run else 'are'} in {outcome.file}.")
    if outcome.left:
        say(f"That file lacks {plural(outcome.left, 'more aggregate')}; purge those to another.")
