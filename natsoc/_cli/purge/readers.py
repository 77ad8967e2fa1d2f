"""Whether a projection still needs the events that are to be deleted."""

from collections.abc import Sequence
from dataclasses import dataclass

from natsoc._cli.purge.removed import Aggregate
from natsoc._cli.shared.checkpoints import stored_reports
from natsoc._errors import Unavailable
from natsoc._format.gaps import Ranges
from natsoc._format.subjects import overlap
from natsoc._log.session import Session
from natsoc._projections.live import Report, survey


@dataclass(slots=True)
class Readers:
    """The projections that are running, and those with a checkpoint in one of `buckets`."""

    session: Session
    buckets: list[str]
    wait: float

    async def check(
        self, chosen: Sequence[Aggregate], to_delete: Ranges, recorded_at: float
    ) -> None:
        """Raise if a projection still needs events of the `chosen` aggregates.

        `recorded_at` is the sequence at which the purge is recorded. A projection that began after
        that leaves the purged events out, and so needs none of them.
        """
        if not chosen:
            return
        last_of_store: dict[str, Aggregate] = {}
        for aggregate in sorted(chosen, key=lambda each: each.sequence):
            last_of_store[aggregate.removal.store_filter] = aggregate
        for report in await self._find():
            removals = [each.sequence for each in last_of_store.values() if _reads(report, each)]
            if not removals:
                continue
            if why := self._objection(report, max(removals), to_delete, recorded_at):
                raise Unavailable(
                    f"nothing was deleted, since projection {report.name} {why}; if it is gone for "
                    'good, see "Purging" in docs/stored-data.md'
                )

    def _objection(
        self, report: Report, needed: int, to_delete: Ranges, recorded_at: float
    ) -> str | None:
        """Why this projection stops the purge, if it does. It must get to the sequence `needed`."""
        if report.position is None:
            return None
        if not self.session.stream.origin.owns(report.position):
            return "has its checkpoint from another stream; relocate or reset it first"
        for parked in report.first_parked:
            if parked in to_delete:
                return f"has parked sequence {parked}; mend or skip what `natsoc parked` lists"
        reached = report.position.sequence if report.reached is None else report.reached
        if reached < needed and report.first_head < recorded_at:
            return (
                f"is at sequence {reached}, and needs the events up to {needed}; let it catch up, "
                "or give an earlier --before"
            )
        return None

    async def _find(self) -> list[Report]:
        """A standby's checkpoint can be out of date, so it counts only if no worker is active."""
        reports = await survey(self.session, self.wait)
        worked = {report.name for report in reports if report.state != "standby"}
        reports = [each for each in reports if each.state != "standby" or each.name not in worked]
        for bucket in self.buckets:
            reports += await stored_reports(self.session, bucket, set())
        return reports


def _reads(report: Report, aggregate: Aggregate) -> bool:
    """Whether the projection reads the aggregate's store.

    Filters are compared, since two services can have two names for one store. A worker of an
    earlier release reports only the names.
    """
    if report.filters:
        return any(overlap(filter, aggregate.removal.store_filter) for filter in report.filters)
    return not report.stores or aggregate.removal.store in report.stores
