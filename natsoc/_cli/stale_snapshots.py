"""For `natsoc purge`: the snapshots that no load will use again."""

from collections.abc import Container

from natsoc._format.snapshots import is_chunk_key
from natsoc._log.session import Bucket, Session


async def find_stale(session: Session, bucket: Bucket, removed: Container[str]) -> dict[str, int]:
    """Their keys and revisions. `removed` has the filter for each removed aggregate's keys."""
    stream = await bucket.find(session.deadline())
    if stream is None:
        return {}
    stale: dict[str, int] = {}
    latest: dict[tuple[str, ...], tuple[str, int]] = {}  # by store, id and state type
    entries = session.read_bucket(bucket, stream, stream.last_sequence, session.deadline())
    async for key, entry in entries:
        tokens = key.split(".")
        if len(tokens) < 4 or not entry.data:
            continue
        if ".".join([*tokens[:2], ">"]) in removed:
            stale[key] = entry.sequence
        elif not is_chunk_key(key):
            kind = tuple(tokens[:3])
            if kind in latest:
                replaced, revision = latest[kind]
                stale[replaced] = revision
            latest[kind] = key, entry.sequence
    return stale
