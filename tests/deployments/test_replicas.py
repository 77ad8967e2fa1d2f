"""How many replicas a stream and its buckets get."""

import re
import shlex
from typing import Annotated

import pytest

from natsoc import Event, EventStore, KvCheckpoint, Rejected
from natsoc.privacy import Erased, Keyring, Personal
from natsoc.testing import Cluster
from tests.changes import change, settled
from tests.deployments.support import STREAM, Shop, new_log
from tests.support import PATIENCE, api, client, running, until

KEYS = f"KV_natsoc-keys-{STREAM}"
CHECKPOINTS = f"KV_natsoc-checkpoints-{STREAM}"


class Named(Event):
    name: Annotated[str, Personal("")]


def people(log):
    keyring = Keyring(log, [bytes(32)])
    return EventStore(log, "person", Named | Erased, layout="order.p.{id}.{type}", keyring=keyring)


async def replicas(nc, stream, prefix="$JS.API"):
    return (await api(nc, f"STREAM.INFO.{stream}", prefix=prefix))["config"]["num_replicas"]


async def run_a_projection(log):
    view, _ = Shop(log).view(checkpoint=KvCheckpoint())
    async with running(view):
        await view.caught_up(PATIENCE)


@pytest.fixture
async def cluster():
    async with Cluster() as cluster:
        yield cluster


async def test_by_default_a_stream_has_three_replicas_on_a_cluster_and_else_one(
    natsoc_cluster, natsoc_url, natsoc_stream
):
    for url, wanted in [(natsoc_cluster.url, 3), (natsoc_url, 1)]:
        async with client(url) as nc, new_log(natsoc_stream).connect(nc):
            assert await replicas(nc, natsoc_stream) == wanted


async def test_behind_a_leaf_node_it_is_the_streams_server_that_counts(hub, leaf):
    async with new_log(domain="hub").connect(leaf.url), client(hub.url) as nc:
        assert await replicas(nc, STREAM) == 1


async def test_a_cluster_that_cannot_place_three_replicas_names_the_way_to_ask_for_one():
    async with Cluster(2) as cluster:
        with pytest.raises(Rejected, match="replicas=1"):
            async with new_log().connect(cluster.url):
                pass
        async with new_log(replicas=1).connect(cluster.url) as log:
            assert (await log.head()).sequence == 0


async def test_by_default_an_existing_stream_is_taken_as_it_is(natsoc_cluster, natsoc_stream):
    async with client(natsoc_cluster.url) as nc:
        for asked in (1, None):
            async with new_log(natsoc_stream, replicas=asked).connect(nc):
                assert await replicas(nc, natsoc_stream) == 1


async def test_after_a_scale_up_the_keys_follow_and_a_new_bucket_gets_three(cluster, pass_time):
    async with client(cluster.url) as nc, new_log(replicas=1).connect(cluster.url) as log:
        store = people(log)
        await store.append("p1", [Named(name="Zoë")], expect=0)
        assert await replicas(nc, KEYS) == 1
        await change(nc, STREAM, num_replicas=3)
        pass_time()
        await store.read("p1")

        async def has_followed():
            return (await settled(nc, KEYS))["config"]["num_replicas"] == 3

        await until(has_followed)
        await run_a_projection(log)
        assert await replicas(nc, CHECKPOINTS) == 3
        assert (await store.read("p1")).events[0].data.name == "Zoë"


async def test_a_keyring_that_may_not_scale_its_bucket_logs_an_error_and_goes_on(caplog):
    users = """no_auth_user: admin
        authorization { users: [
            { user: admin, password: a }
            { user: app, password: a, permissions: { publish: { deny: "$JS.API.*.UPDATE.>" } } }
        ] }"""
    async with Cluster(config=users) as cluster, client(cluster.url) as nc:
        async with new_log(replicas=1).connect(nc) as log:
            await people(log).append("p1", [Named(name="Zoë")], expect=0)
        await change(nc, STREAM, num_replicas=3)
        async with new_log().connect(cluster.url, user="app", password="a") as log:
            assert (await people(log).read("p1")).events[0].data.name == "Zoë"
            (error,) = await until(lambda: [r for r in caplog.records if r.levelname == "ERROR"])
        assert error.getMessage().endswith(f"run: nats stream edit {KEYS} --replicas 3")
        assert await replicas(nc, KEYS) == 1


async def test_the_cure_for_too_few_replicas_scales_the_buckets_too(cluster):
    async with client(cluster.url) as nc:
        async with new_log(replicas=1).connect(nc) as log:
            await people(log).append("p1", [Named(name="Zoë")], expect=0)
            await run_a_projection(log)
        with pytest.warns(UserWarning, match="num_replicas 1, not the 3") as caught:
            async with new_log(replicas=3).connect(nc):
                pass
    commands = re.search("nats stream.*", str(caught[0].message))[0].split("&&")
    assert list(map(shlex.split, commands)) == [
        ["nats", "stream", "edit", name, "--replicas", "3"] for name in (STREAM, KEYS, CHECKPOINTS)
    ]
