"""The kinds of read. Each gives a view: how many messages of a group it saw, and their digest."""

import json
from collections.abc import Callable
from functools import reduce
from time import monotonic

from natsoc import Position
from tests.faults.bank import Account, Bank, chain, evolve


async def load(bank: Bank, id: str, at_least: Position | None) -> dict:
    return _view(id, await bank.accounts.load(id, at_least=at_least))


async def load_snapshot(bank: Bank, id: str, at_least: Position | None) -> dict:
    return _view(id, await bank.snapshotted.load(id, at_least=at_least))


def _view(id: str, loaded) -> dict:
    last = loaded.position.sequence if loaded.position else 0
    claims = {"version": loaded.version, "last": last}
    return {"view": {"group": f"account.{id}", **loaded.state._asdict(), **claims}}


async def read(bank: Bank, id: str, at_least: Position | None) -> dict:
    history = await bank.store.read(id, at_least=at_least)
    state = reduce(evolve, (event.data for event in history.events), Account())
    return {"view": {"group": f"account.{id}", **state._asdict(), "version": history.version}}


async def replay(bank: Bank, id: str, at_least: Position | None, note_step: Callable) -> dict:
    """The timeout is for each step. Only slow ones are noted, to keep the history small."""
    count, digest, noted = 0, 0, monotonic()
    async for record in (records := bank.log.replay(f"pair.{id}.*", at_least=at_least)):
        if monotonic() - noted > 0.1:
            note_step()
            noted = monotonic()
        body = json.loads(record.data)
        count, digest = count + 1, chain(digest, body["call"], body["part"])
    last = records.guard.sequence
    return {"view": {"group": f"pair.{id}", "count": count, "digest": digest, "last": last}}


READS = {"load": load, "snapshot": load_snapshot, "read": read, "replay": replay}
