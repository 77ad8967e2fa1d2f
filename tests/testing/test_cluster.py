import asyncio
import tempfile

import nats
import psutil
import pytest
from nats.js.errors import BadRequestError

from natsoc.testing import Cluster, Server
from natsoc.testing._api import NeedsCredentials, delete_stream
from tests.support import client, eventually


async def create_stream(url, name="S", **options):
    async with client(url, **options) as nc:
        return await nc.jetstream().add_stream(name=name, subjects=[name], num_replicas=3)


async def publish(server):
    async with client(server.url) as nc:
        return await eventually(lambda: nc.jetstream().publish("S", timeout=1), nats.errors.Error)


async def peers_of(server):
    return {route["remote_name"] for route in (await server._monitor("/routez"))["routes"]}


async def test_leadership_moves_on_request(natsoc_cluster, natsoc_stream):
    info = await create_stream(natsoc_cluster.url, natsoc_stream)
    first = await natsoc_cluster.leader(natsoc_stream)
    assert first.name == info.cluster.leader
    second = await natsoc_cluster.step_down(natsoc_stream)
    assert second is not first
    assert second is await natsoc_cluster.leader(natsoc_stream)


async def test_clients_hear_of_no_other_node(natsoc_cluster):
    assert len(set(natsoc_cluster.urls)) == 3
    for url in natsoc_cluster.urls:
        async with client(url) as nc:
            assert nc.discovered_servers == []


@pytest.mark.long
async def test_a_killed_leader_is_replaced_and_all_nodes_restart_one_by_one():
    async with Cluster() as cluster:
        async with client(cluster.url) as nc:
            assert await nc.jetstream().streams_info() == []
        await create_stream(cluster.url)
        old = await cluster.leader("S")
        await old.kill()
        new = await cluster.leader("S")
        assert new is not old
        ack = await publish(new)
        for server in cluster.servers:
            await server.kill()
        for server in cluster.servers:
            await server.restart()
        assert (await publish(await cluster.leader("S"))).seq > ack.seq


async def test_a_partitioned_leader_serves_clients_but_reaches_no_peer_until_healed():
    async with Cluster(partitionable=True) as cluster:
        await create_stream(cluster.url)
        old = await cluster.leader("S")
        cluster.partition(old)
        new = await cluster.leader("S")
        assert new is not old
        assert (await publish(new)).seq == 1
        await old.restart()
        async with client(old.url) as nc:
            assert nc.is_connected
        assert await peers_of(old) == set()

        cluster.heal()

        async def rejoined():
            assert len(await peers_of(old)) == 2

        await eventually(rejoined)
        assert (await publish(old)).seq >= 2

        async def all_apart():
            assert [await peers_of(server) for server in cluster.servers] == [set()] * 3

        # Any route that gossip had made round the proxies would survive this.
        for server in cluster.servers:
            cluster.partition(server)
        await eventually(all_apart)
        with pytest.raises(ValueError, match="not a node"):
            cluster.partition(Server())


async def test_a_cluster_with_credentials_starts_and_shows_its_leader():
    async with Cluster(config="authorization { token: secret }") as cluster:
        info = await eventually(lambda: create_stream(cluster.url, token="secret"), BadRequestError)
        assert (await cluster.leader("S")).name == info.cluster.leader
        with pytest.raises(RuntimeError, match="Authorization Violation"):
            await cluster.step_down("S")


async def test_a_cluster_whose_user_is_denied_the_api_starts_and_says_so():
    config = """
        authorization { users: [{ user: ann, password: x, permissions: { publish: "a" } }] }
        no_auth_user: ann
    """
    async with Cluster(config=config) as cluster:
        with pytest.raises(NeedsCredentials, match="permission was denied"):
            await delete_stream(cluster.url, "S")


async def test_a_partition_needs_proxied_routes(natsoc_cluster):
    with pytest.raises(RuntimeError, match="partitionable=True"):
        natsoc_cluster.partition(natsoc_cluster.servers[0])


def test_one_node_is_no_cluster():
    with pytest.raises(ValueError, match="at least 2 nodes"):
        Cluster(1)


async def test_cancelling_the_start_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    before = set(psutil.Process().children())
    cluster = Cluster(partitionable=True)
    starting = asyncio.create_task(cluster.__aenter__())
    while len(cluster.servers) < 2:
        await asyncio.sleep(0)
    starting.cancel()
    with pytest.raises(asyncio.CancelledError):
        await starting
    assert set(psutil.Process().children()) == before
    assert list(tmp_path.iterdir()) == []
