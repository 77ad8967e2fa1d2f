"""A node that has lost its leader describes a stream from its own copy, however stale."""

from unittest.mock import AsyncMock, patch

import pytest

from natsoc import Log, NatsocError, Unavailable
from natsoc._log.read.reader import Reader
from natsoc.testing import Cluster, FaultProxy
from tests.privacy.support import SUBJECTS, Shop
from tests.support import PATIENCE, ask, client, eventually, until

BUCKET = "KV_natsoc-keys-SHOP"


async def is_standing_for_election(nc, stream):
    """It then lists itself as a replica that was heard from just now."""
    try:
        cluster = (await ask(nc, f"STREAM.INFO.{stream}", seconds=0.2)).get("cluster", {})
    except TimeoutError:
        return False
    heard = [peer["active"] for peer in cluster.get("replicas", ()) if peer["current"]]
    return "leader" not in cluster and any(nanoseconds < 10**9 for nanoseconds in heard)


@pytest.mark.long
async def test_no_erasure_listing_or_absence_rests_on_a_node_that_is_cut_off():
    log = Log("SHOP", subjects=SUBJECTS, replicas=3, timeout=PATIENCE)
    other = Log("SHOP", timeout=2)
    shop = Shop(log)
    moved = Shop(other)
    async with Cluster(partitionable=True) as cluster:
        async with log.connect(cluster.url):
            await shop.register("c7", "ann")
        leaders = [await cluster.leader(stream) for stream in ("SHOP", BUCKET)]
        node = next(server for server in cluster.servers if server not in leaders)
        async with (
            FaultProxy(leaders[0].url) as proxy,
            other.connect([proxy.url, node.url], dont_randomize=True),
            client(node.url) as nc,
        ):
            cluster.partition(node)
            await eventually(lambda: moved.register("c9", "zoe", key="c9"), NatsocError)
            proxy.refuse()

            await until(lambda: is_standing_for_election(nc, BUCKET), 2 * PATIENCE)
            with pytest.raises(Unavailable):
                await moved.keyring.erase("c9")

            await until(lambda: is_standing_for_election(nc, "SHOP"), 2 * PATIENCE)
            with pytest.raises(Unavailable):
                [id async for id in moved.customers.store.ids()]

            # As a partition heals, a deposed leader's "none" can pass for its successor's.
            await until(lambda: is_standing_for_election(nc, "SHOP"), 2 * PATIENCE)
            with (
                patch.object(Reader, "_ask_leader", AsyncMock(return_value=[None])),
                pytest.raises(Unavailable),
            ):
                await moved.customer("c9")
