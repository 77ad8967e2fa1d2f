"""What purging an aggregate does to projections, as docs/personal-data.md has it."""

import asyncio

import pytest

from natsoc import HistoryLost, KvCheckpoint, Projection
from tests.domain.support import deposit


async def project(store, name, **options):
    """The aggregate of each event that a durable projection handles until it has caught up."""
    seen = []

    async def handle(recorded, _):
        seen.append(recorded.aggregate_id)

    view = Projection(name, [store], handle, checkpoint=KvCheckpoint(), **options)
    running = asyncio.create_task(view.run())
    waiting = asyncio.create_task(view.caught_up())
    await asyncio.wait([running, waiting], return_when=asyncio.FIRST_COMPLETED)
    waiting.cancel()
    await view.stop()
    await running
    return seen


async def test_a_purge_stops_only_projections_that_have_not_passed_it_and_allow_no_gaps(
    site, accounts
):
    store = accounts.store
    for id in "abab":
        await accounts.execute(id, deposit(1))
    assert await project(store, "passed") == list("abab")
    await site.purge(store.filter("b"))  # with the message that the checkpoint names
    await accounts.execute("c", deposit(1))

    assert await project(store, "passed") == ["c"]
    assert await project(store, "tolerant", allow_gaps=True) == list("aac")
    with pytest.raises(HistoryLost):
        await project(store, "rebuilt")
