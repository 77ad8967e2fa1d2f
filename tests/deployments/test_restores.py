"""A backup is restored under a connected log, and the stream gets back to the same sequences."""

import asyncio
import os
import shutil
from contextlib import AsyncExitStack

import pytest
from sqlalchemy.ext.asyncio import create_async_engine

from natsoc import ANY, Behind, HistoryLost, KvCheckpoint, OutcomeUnknown, Unavailable, atomically
from natsoc.sql import SqlCheckpoint
from natsoc.testing import Cluster, FaultProxy, Server
from tests.changes import settled
from tests.deployments.support import (
    STREAM,
    Paid,
    Shop,
    back_up,
    edit_stream,
    new_log,
    pay,
    restore,
    roll_back,
)
from tests.releases import release
from tests.support import (
    PATIENCE,
    api,
    as_rival,
    ask,
    client,
    keep_folder,
    routed,
    running,
    soon,
    until,
    warnings_in,
)


class Overdrawn(Exception):
    pass


def withdraw(cents):
    def decide(order):
        if order.cents < cents:
            raise Overdrawn(order.cents)
        return Paid(cents=-cents)

    return decide


class Scene:
    """Order `a` has 1 cent in the backup, and 1,000 in the cache of `shop`."""

    async def enter(self, stack, url):
        self.url = url
        self.nc = await stack.enter_async_context(client(url))
        self.proxy = await stack.enter_async_context(FaultProxy(url))
        self.shop = Shop(await stack.enter_async_context(new_log().connect(self.proxy.url)))
        await self.shop.orders.execute("a", pay(1))
        self.backup = await back_up(self.nc, STREAM)
        self.lost = await self.shop.orders.execute("a", pay(999), key="lost")
        return self

    async def restore(self, *amounts):
        """Another process then pays those."""
        await roll_back(self.nc, self.backup)
        await settled(self.nc, STREAM)
        await routed(self.nc, "order.raw")
        async with new_log().connect(self.url) as other:
            return await Shop(other).orders.execute("a", pay(*amounts))


@pytest.fixture(params=["one node", "three replicas", "2.14", "2.14, three replicas"])
async def scene(request):
    """2.14 keeps a stream's `created` time through a restore."""
    binary = release("2.14.4") if "2.14" in request.param else None
    replicas = 3 if "three" in request.param else 1
    async with AsyncExitStack() as stack:
        servers = Cluster(binary=binary) if replicas > 1 else Server(binary=binary)
        await stack.enter_async_context(servers)
        await keep_folder(servers.url, replicas)
        scene = await Scene().enter(stack, servers.url)
        scene.servers = servers
        yield scene


on_one_node = pytest.mark.parametrize("scene", ["one node"], indirect=True)


async def test_a_command_decides_on_the_restored_history(scene, pass_time, caplog):
    await scene.restore(1)
    pass_time()
    with pytest.raises(Overdrawn, match="^2$"):
        await scene.shop.orders.execute("a", withdraw(1000))
    again = await scene.shop.orders.execute("a", pay(999), key="lost")
    assert (again.duplicate, again.state.cents) == (False, 1001)
    assert sum("as after a restore" in text for text in warnings_in(caplog)) == 1


async def test_a_log_goes_on_from_a_restored_stream_that_is_shorter(scene, pass_time):
    await scene.restore()
    pass_time()
    assert (await scene.shop.orders.load("a")).state.cents == 1
    assert (await scene.shop.store.append("a", [Paid(cents=1)], expect=ANY)).version == 2


@on_one_node
async def test_a_load_just_after_a_restore_does_not_take_it_for_a_deletion(scene):
    await scene.restore()
    assert (await scene.shop.orders.load("a")).state.cents == 1


@on_one_node
@pytest.mark.parametrize("in_a_unit", [False, True])
async def test_a_command_that_is_deciding_during_a_restore_decides_again(
    scene, pass_time, in_a_unit
):
    orders, seen = scene.shop.orders, []

    async def decide(order):
        seen.append(order.cents)
        if len(seen) == 1:
            await as_rival(scene.restore(1))
            pass_time()
        return withdraw(1000)(order)

    with pytest.raises(Overdrawn):
        if in_a_unit:
            await atomically(scene.shop.log, lambda unit: unit.execute(orders, "a", decide))
        else:
            await orders.execute("a", decide)
    assert seen == [1000, 2]


async def test_a_write_that_is_under_way_is_not_resent_to_the_restored_stream(scene):
    proxy, orders = scene.proxy, scene.shop.orders
    lost = proxy.drop_request("Natsoc-Commit", cut=True)
    writing = asyncio.ensure_future(orders.execute("a", withdraw(1000)))
    await soon(lost)
    proxy.refuse()
    await scene.restore(1)
    proxy.resume()
    with pytest.raises(OutcomeUnknown, match="restored") as caught:
        await writing
    with pytest.raises(Overdrawn):
        await orders.execute("a", withdraw(1000), key=caught.value.key)


async def test_a_read_that_spans_a_restore_does_not_hide_it(scene, pass_time):
    """Its answer is newer than all that the log knew, and is of the restored history."""
    lost = scene.proxy.drop_request("MSG.GET", cut=True)
    loading = asyncio.ensure_future(scene.shop.orders.load("b"))
    await soon(lost)
    scene.proxy.refuse()
    await scene.restore(1)
    async with new_log().connect(scene.url) as other:
        await Shop(other).orders.execute("b", pay(1))
    scene.proxy.resume()
    assert (await loading).version == 1
    with pytest.raises(Overdrawn):
        await scene.shop.orders.execute("a", withdraw(1000))


@pytest.mark.parametrize("scene", ["one node", "three replicas"], indirect=True)
async def test_a_write_before_the_next_look_does_not_hide_a_restore(scene, pass_time):
    await scene.restore(1)
    await scene.shop.log.publish("order.raw.1", b"", expect=None)
    pass_time()
    with pytest.raises(Overdrawn):
        await scene.shop.orders.execute("a", withdraw(1000))


@pytest.mark.parametrize("scene", ["one node", "three replicas"], indirect=True)
async def test_no_call_rests_on_a_stream_that_is_half_restored(scene, pass_time):
    for _ in range(40):
        await scene.shop.log.publish("order.raw.1", os.urandom(100_000), expect=None)
    await scene.shop.orders.execute("a", withdraw(1000))
    backup = await back_up(scene.nc, STREAM)
    await api(scene.nc, f"STREAM.DELETE.{STREAM}")

    async def has_a_part():
        return (await ask(scene.nc, f"STREAM.INFO.{STREAM}")).get("state", {}).get(
            "messages", 0
        ) > 2

    async def half_way():
        await until(has_a_part)
        with pytest.raises(Unavailable, match="being restored"):
            async with new_log(timeout=1).connect(scene.url):
                pass
        pass_time()
        loading.append(asyncio.ensure_future(scene.shop.orders.load("a")))
        await soon(scene.proxy.wait_for_request("DIRECT.GET"))

    loading = []
    await restore(scene.nc, backup, half_way)
    assert (await loading[0]).state.cents == 0


@pytest.mark.long
@pytest.mark.parametrize("overtaken", [False, True], ids=["shorter", "overtaken"])
async def test_files_that_are_put_back_on_a_cluster_are_a_restore(tmp_path, overtaken):
    """They change neither the `created` time nor the Raft group."""

    async def with_servers_stopped(change):
        await asyncio.gather(*(server.stop() for server in cluster.servers))
        for server in cluster.servers:
            change(server.store, tmp_path / server.name)
        await asyncio.gather(*(server.restart() for server in cluster.servers))
        await cluster.leader(STREAM)

    def put_back(store, copy):
        shutil.rmtree(store)
        shutil.copytree(copy, store)

    async with Cluster() as cluster, new_log().connect(cluster.url) as log:
        orders = Shop(log).orders
        await orders.execute("a", pay(1))
        await with_servers_stopped(shutil.copytree)
        await orders.execute("a", pay(999))
        await with_servers_stopped(put_back)
        if overtaken:
            async with new_log().connect(cluster.url) as other:
                await Shop(other).orders.execute("a", pay(1))
        with pytest.raises(Overdrawn):
            await orders.execute("a", withdraw(1000))


@pytest.mark.parametrize("scene", ["one node", "2.14"], indirect=True)
async def test_a_write_is_settled_through_an_edit_and_a_restart(scene, caplog):
    """On 2.14 that changes the `created` time."""
    lost = scene.proxy.drop_request("Natsoc-Commit", cut=True)
    writing = asyncio.ensure_future(scene.shop.orders.execute("a", withdraw(1000)))
    await soon(lost)
    scene.proxy.refuse()
    await edit_stream(scene.nc, STREAM, description="edited")
    await scene.servers.restart()
    scene.proxy.resume()
    assert (await writing).state.cents == 0
    assert not any("restore" in text for text in warnings_in(caplog))


@pytest.fixture(params=["kv", "sql"])
async def checkpoint(request, tmp_path):
    engine = create_async_engine(f"sqlite+aiosqlite:///{tmp_path}/model.db")
    yield KvCheckpoint() if request.param == "kv" else SqlCheckpoint(engine)
    await engine.dispose()


@pytest.mark.parametrize("scene", ["one node", "three replicas", "2.14"], indirect=True)
@pytest.mark.parametrize("amounts", [(5,), (5, 6, 7)], ids=["ahead", "overtaken"])
async def test_a_process_that_only_waits_does_not_believe_a_lost_checkpoint(
    scene, checkpoint, pass_time, amounts
):
    worker, seen = scene.shop.view(checkpoint=checkpoint)
    waiter, _ = scene.shop.view(checkpoint=checkpoint)
    async with running(worker):
        await waiter.wait((await scene.shop.orders.execute("a", pay(3))).position)
        await worker.stop()
    await scene.restore(*amounts)
    pass_time()
    async with new_log().connect(scene.url) as log:
        later = Shop(log)
        position = (await later.orders.load("a", until=2)).position
        for view in (waiter, later.view(checkpoint=checkpoint)[0]):
            with pytest.raises(Behind, match="restored") as caught:
                await view.wait(position, timeout=0)
            assert isinstance(caught.value.__cause__, HistoryLost)

    waiting = asyncio.ensure_future(waiter.wait(position, PATIENCE))
    await worker.reset()
    async with running(worker):
        await waiting
    assert seen[:2] == [("a", 1, 1), ("a", 2, 5)]
