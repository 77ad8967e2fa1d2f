"""Reading projections' checkpoints straight from their bucket, with no worker to ask."""

from natsoc._errors import Unsupported
from natsoc._format.buckets import token_text
from natsoc._format.checkpoints import StoredCheckpoint
from natsoc._format.tokens import Position
from natsoc._log.session import Session
from natsoc._projections.live import Report
from natsoc._projections.sink import KvCheckpoint


async def stored_checkpoint(
    session: Session, bucket: str | None, name: str
) -> StoredCheckpoint | None:
    """Streams can share a bucket, so a checkpoint of another stream counts as missing."""
    stored = await KvCheckpoint(bucket=bucket)._open(session, name).load()
    if stored and session.stream.origin.same_name(Position.parse(stored.position)):
        return stored
    return None


async def stored_reports(session: Session, bucket: str, leave_out: set[str]) -> list[Report]:
    """A report for each checkpoint in the bucket. A damaged one is reported with its error."""
    reports = []
    for key in await session.bucket("checkpoints", bucket).keys(session.deadline()):
        name = token_text(key)
        if name in leave_out:
            continue
        try:
            if stored := await stored_checkpoint(session, bucket, name):
                reports.append(Report.of_checkpoint(name, stored))
        except Unsupported as damaged:
            report = Report.of_checkpoint(name, None)
            reports.append(report.model_copy(update={"error": str(damaged)}))
    return reports
