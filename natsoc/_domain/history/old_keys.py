"""Looking in an aggregate's history for a key that its index does not have exactly."""

import math

from natsoc._domain.history.events import AggregateHistory, open_history
from natsoc._format.buckets import SNAPSHOT_KEYS
from natsoc._format.commits import COMMIT_ID_LENGTH
from natsoc._format.keys import Key, KeyedCommit
from natsoc._log.session import KeyIndex, Session, View, collect_keys
from natsoc._time import Deadline

_PART = 4000
"""In events. It is more than any commit has."""


async def find_old_key(
    session: Session, view: View, key: Key, deadline: Deadline
) -> tuple[KeyedCommit | None, Deadline]:
    """After a long history the deadline is a new one."""
    keys = view.keys
    must_index = key.generated and not keys.has_generated
    if not must_index and (key.id in keys.latest or not keys.where_older(key)):
        return keys.find(key.id), deadline
    keys.takes_generated |= must_index
    history = await open_history(session, view.lane.filter, deadline)
    if must_index:
        await _index_generated(history, keys)
    found = keys.find(key.id)
    for after, until in keys.where_older(key):
        if found is None:
            found = (await _keys_between(history, after, until, key.generated)).get(key.id)
    return found, history.deadline


async def _keys_between(
    history: AggregateHistory, after: int, until: int | None, generated: bool
) -> dict[str, KeyedCommit]:
    """Oldest first."""
    found: dict[str, tuple[int, int, int]] = {}
    collect_keys(found, (await history.between(after, until)).records, generated)
    return {id: KeyedCommit(*entry) for id, entry in found.items()}


async def _index_generated(history: AggregateHistory, keys: KeyIndex) -> None:
    """From the head backwards, as far as the index keeps keys. It already takes newer ones."""
    until = (await history.tip()).version
    wanted = math.inf if keys.keeps_older else SNAPSHOT_KEYS
    while until and wanted > 0:
        after = max(0, until - _PART)
        commits = await _keys_between(history, after, until, generated=True)
        until = after
        oldest = next(iter(commits), "")
        if after and oldest and commits[oldest].version - commits[oldest].length == after:
            until = commits.pop(oldest).version  # It may be cut, so the next part has it whole.
        for id, commit in commits.items():
            if len(id) == COMMIT_ID_LENGTH:
                keys.add(id, *commit)
        wanted -= len(commits)
        if until:
            history.deadline = history.session.deadline()
    keys.has_generated = True
