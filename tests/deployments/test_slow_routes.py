"""A cluster whose nodes hear of a new stream or consumer well after it was acknowledged.

The API's answers travel on the system account's own routes, and subscriptions on the others.
In between, a node tells its clients "no responders".
"""

import asyncio

import pytest

from natsoc import KvCheckpoint, Snapshots
from natsoc.testing import Cluster, _relay
from tests.deployments.support import STREAM, Order, Shop, pay
from tests.log.support import Site, put, take
from tests.support import running, soon

LAG = 0.1
NAMES = "abcdef"


@pytest.fixture
async def site(monkeypatch):
    receive, prompt = _relay._Socket.data_received, set()

    def delayed(end, data):
        if b'"route_account":"$SYS"' in data:
            prompt.add(end._link)
        if end._link in prompt or end._link.relay not in cluster._relays.values():
            receive(end, data)
        else:
            asyncio.get_running_loop().call_later(LAG, receive, end, data)

    monkeypatch.setattr(_relay._Socket, "data_received", delayed)
    cluster = Cluster(partitionable=True)
    async with cluster, Site(cluster.url, STREAM, cluster) as site:
        assert prompt
        yield site


async def on_each_node(site, use):
    """Twice on each, since the node that leads what `use` creates knows of it at once."""

    async def run(url, name):
        proxy = await site.proxy(url)
        log = await site.log(proxy.url)
        # This bounds these waits, also on a busy machine.
        log._session.connection.least_silence = 10
        await use(log, proxy, name)

    await site.create()
    await asyncio.gather(*map(run, site.urls * 2, NAMES))


async def test_a_cluster_is_entered_with_all_its_routes(site):
    """One for the system account and a pool of three, to each of two peers."""
    pages = [await server._monitor("/routez") for server in site.cluster.servers]
    assert [page["num_routes"] for page in pages] == [8, 8, 8]


async def test_a_stream_that_a_test_creates_is_there_for_plain_clients(site):
    clients = [await site.client(url) for url in site.urls]
    await site.create()
    await asyncio.gather(*(nc.jetstream(timeout=30).publish("order.1") for nc in clients))
    assert await site.count() == 3


async def test_the_first_write_to_a_new_stream_is_stored(site):
    async def use(_, proxy, name):
        await put(await site.log(proxy.url, stream=name, subjects=[name]), name)
        assert await site.count(name) == 1

    await on_each_node(site, use)


async def test_the_first_snapshot_in_a_new_bucket_is_saved(site):
    async def use(log, _, name):
        orders = Shop(log).repository(snapshots=Snapshots(Order, every=2, bucket=name))
        await orders.execute(name, pay(1, 1))
        assert await site.count(f"KV_{name}") == 1

    await on_each_node(site, use)


async def test_a_projection_starts_on_a_new_bucket_with_no_failure(site, caplog):
    async def use(log, _, name):
        shop = Shop(log)
        view, seen = shop.view(name, checkpoint=KvCheckpoint(bucket=name, lease=60))
        async with running(view):
            await view.wait((await shop.orders.execute(name, pay(1))).position)
            await view.stop()
        assert (name, 1, 1) in seen

    await on_each_node(site, use)
    assert "no responders" not in caplog.text


async def test_a_feed_keeps_its_new_consumer(site):
    async def use(log, proxy, name):
        with proxy.record() as seen:
            async with log.follow(f"order.{name}") as feed:
                reading = asyncio.create_task(take(feed, 1))
                for _ in range(2):
                    await soon(proxy.wait_for_request("CONSUMER.MSG.NEXT"))
                consumers = {subject for subject in seen if "CONSUMER.CREATE" in subject}
                await put(log, f"order.{name}")
                await reading
        assert len(consumers) == 1

    await on_each_node(site, use)
