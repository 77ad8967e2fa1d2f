"""The harness reads each node's copy only once that node has caught up."""

import pytest

from natsoc.testing import Cluster
from tests.faults import copies
from tests.faults.journal import read_lines
from tests.faults.settings import STREAM
from tests.support import PATIENCE, api, client, routed, until

pytestmark = [pytest.mark.long, pytest.mark.timeout(copies.REJOIN_SECONDS + 5 * PATIENCE)]


async def test_a_former_leader_that_rejoins_slowly_is_not_read_as_it_was(tmp_path):
    async with Cluster(3, partitionable=True) as cluster:
        config = {"name": STREAM, "subjects": ["note"], "num_replicas": 3, "allow_direct": True}
        async with client(cluster.url) as nc:
            await api(nc, f"STREAM.CREATE.{STREAM}", config)
            await routed(nc, "note")
            for _ in range(3):
                await nc.request("note", b"{}", PATIENCE)
        await until(lambda: copies.are_all_current(cluster.url))

        former = await cluster.leader(STREAM)
        async with client(former.url) as nc:
            cluster.partition(former)
            for _ in range(3):  # It takes these into its Raft log, and can never store them.
                await nc.publish("note", b"{}")
                await nc.flush()
        async with client((await cluster.leader(STREAM)).url) as nc:
            await routed(nc, "note")
            await api(nc, f"STREAM.MSG.DELETE.{STREAM}", {"seq": 2})
            await nc.request("note", b"{}", PATIENCE)
        cluster.heal()
        await copies.save(cluster.servers, cluster, tmp_path)

    for node in range(3):
        copy = read_lines(tmp_path / f"stream-{node}.jsonl")
        assert [message["sequence"] for message in copy] == [1, 3, 4]
