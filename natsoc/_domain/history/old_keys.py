"""Searching an aggregate's history for an idempotency key that is not among its latest.

A view's index has the latest keys in full, and only a hint for each older one. A hint names a
version whose event may have the key, and that event is then read to make sure.
"""

from collections.abc import AsyncIterator

from natsoc._domain.history.events import AggregateHistory, open_history
from natsoc._format.commits import COMMIT_ID_LENGTH, commit_end, read_stamp
from natsoc._format.keys import Key, KeyedCommit, stored_key_id
from natsoc._log.session import Entries, Hints, KeyIndex, Session, View, collect_keys
from natsoc._time import Deadline

_PART = 4000
"""How many events are read at once. No commit has this many."""


async def find_old_key(
    session: Session, view: View, key: Key, deadline: Deadline
) -> tuple[KeyedCommit | None, Deadline]:
    """Return the key's first commit if there is one, and the deadline, renewed by a long read."""
    keys = view.keys
    hints = keys.hints_for(key)
    if hints and hints.unread and key.id not in keys.latest:
        deadline = await view.owner.snapshots.read_hints(session, view.id, hints, deadline)
    if key.id in keys.latest or not keys.may_be_older(key):
        return keys.find(key.id), deadline

    keys.takes_generated |= key.generated
    history = await open_history(session, view.lane.filter, deadline)
    if key.generated and not keys.has_generated:
        await _index_generated(history, keys)
    elif hints:
        await _make_lost_hints(history, hints)
    found = keys.find(key.id)
    hints = keys.hints_for(key)
    if hints and not found:
        for version in hints.versions(key.id):
            found = await _commit_at(history, version, key)
            if found:
                break
    return found, history.deadline


async def _commit_at(history: AggregateHistory, version: int, key: Key) -> KeyedCommit | None:
    """The commit that ends at this version, if it has the key."""
    for _, record in (await history.between(max(version - 1, 0), version)).records:
        stamp = read_stamp(record)
        if stamp and stored_key_id(record, stamp) == key.id:
            return KeyedCommit(version, min(stamp.place, version), commit_end(record))
    return None


async def _index_generated(history: AggregateHistory, keys: KeyIndex) -> None:
    """Add the generated keys of the stored history to an index, which already takes new ones."""
    until = (await history.tip()).version
    async for commits in _commits_in_parts(history, 0, until, generated=True):
        for id, commit in commits.items():
            if len(id) == COMMIT_ID_LENGTH:
                keys.add(id, *commit)
    keys.has_generated = True


async def _make_lost_hints(history: AggregateHistory, hints: Hints) -> None:
    """Rebuild from the history each chunk of hints that could not be read from the bucket."""
    for chunk in hints.unread.copy():
        async for commits in _commits_in_parts(history, chunk.after, chunk.until, generated=False):
            hints.add({id: version for id, (version, _, _) in commits.items()})
        if chunk in hints.unread:  # Another call may have done the same meanwhile.
            hints.unread.remove(chunk)


async def _commits_in_parts(
    history: AggregateHistory, first_after: int, until: int, *, generated: bool
) -> AsyncIterator[Entries]:
    """Yield the keyed commits between two versions, in parts, from the newest to the oldest."""
    while until > first_after:
        after = max(first_after, until - _PART)
        commits: Entries = {}
        collect_keys(commits, (await history.between(after, until)).records, generated)
        until = after
        if after > first_after and commits:
            oldest, (version, length, _) = next(iter(commits.items()))
            # This commit may begin before the part, so it is left for the next part, which has it
            # whole.
            if version - length == after:
                del commits[oldest]
                until = version
        if until > first_after:
            history.deadline = history.session.deadline()
        yield commits
