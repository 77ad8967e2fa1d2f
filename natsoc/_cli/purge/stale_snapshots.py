"""Finding the snapshots that no load will use again."""

from collections.abc import Container

from natsoc._format.snapshots import Snapshot, chunk_name
from natsoc._log.session import Bucket, Session


async def find_stale(session: Session, bucket: Bucket, removed: Container[str]) -> dict[str, int]:
    """The keys and revisions of the entries to drop.

    Those are the snapshots and chunks of keys of each removed aggregate, and every snapshot that a
    later one has replaced. `removed` has the filter for each removed aggregate's entries.

    A bucket may be shared, so each entry has to show by its value that it is a snapshot or a chunk.
    """
    stream = await bucket.find(session.deadline())
    if stream is None:
        return {}
    stale: dict[str, int] = {}
    latest: dict[tuple[str, ...], tuple[str, int]] = {}  # by store, id and state type
    entries = session.read_bucket(bucket, stream, stream.last_sequence, session.deadline())
    async for key, entry in entries:
        tokens = key.split(".")
        is_snapshot = _is_snapshot_of(session, entry.data)
        if ".".join([*tokens[:2], ">"]) in removed:
            if is_snapshot or tokens[2:] == ["keys", chunk_name(entry.data)]:
                stale[key] = entry.sequence
        elif is_snapshot:
            kind = tuple(tokens[:3])
            if kind in latest:
                replaced, revision = latest[kind]
                stale[replaced] = revision
            latest[kind] = key, entry.sequence
    return stale


def _is_snapshot_of(session: Session, value: bytes) -> bool:
    try:
        return session.stream.origin.same_name(Snapshot.from_bytes(value).position)
    except ValueError:
        return False
