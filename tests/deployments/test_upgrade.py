"""Upgrading the servers under a running service."""

import asyncio
from collections import Counter
from itertools import count

import pytest

from natsoc import KvCheckpoint, OutcomeUnknown, Unavailable, atomically
from natsoc.testing import Cluster, Server
from natsoc.testing._binary import find_binary
from tests.deployments.support import STREAM, Shop, new_log, pay, use_everything
from tests.releases import release
from tests.support import running, until

OLD = "2.14.4"


@pytest.mark.long
async def test_a_rolling_upgrade_under_writes_loses_and_repeats_nothing():
    current, done, upgraded = find_binary(None), Counter(), asyncio.Event()

    async def write(name, command):
        for n in count():
            while True:
                try:
                    await command(f"{name}-{n}")
                    break
                except (OutcomeUnknown, Unavailable):
                    continue
            done[name] += 1
            if upgraded.is_set():
                return
            await asyncio.sleep(0.02)

    async def transfer(unit):
        await unit.execute(shop.snapshotted, "from", pay(-1))
        await unit.execute(shop.snapshotted, "to", pay(1))

    commands = {
        "single": lambda key: shop.snapshotted.execute("single", pay(1), key=key),
        "triple": lambda key: shop.snapshotted.execute("triple", pay(1, 1, 1), key=key),
        "transfer": lambda key: atomically(log, transfer, key=key),
    }

    async def all_write_again():
        before = done.copy()

        async def have_written():
            return all(done[name] > before[name] + 2 for name in commands)

        await until(have_written, 60)

    async with Cluster(3, binary=release(OLD)) as cluster:
        async with new_log(replicas=3, timeout=10).connect(cluster.urls) as log:
            shop = Shop(log)
            token = await log.publish("order.raw.first", b"", expect=None)
            view, seen = shop.view(checkpoint=KvCheckpoint())
            async with running(view), asyncio.TaskGroup() as tasks:
                writers = [tasks.create_task(write(*each)) for each in commands.items()]
                await all_write_again()
                # The leader goes first, which makes for the most elections between releases.
                leader = await cluster.leader(STREAM)
                for node in sorted(cluster.servers, key=lambda node: node is not leader):
                    assert node.version == OLD
                    await node.restart(current.path)
                    await all_write_again()
                upgraded.set()
                await asyncio.wait(writers)
                await view.caught_up(timeout=60)

        async with new_log().connect(cluster.url) as log:
            shop, moved = Shop(log), done["transfer"]
            cents = {"single": done["single"], "triple": 3 * done["triple"], "to": moved}
            for id, expected in (cents | {"from": -moved}).items():
                assert (await shop.orders.load(id, at_least=token)).state.cents == expected
                assert (await shop.load_cold(id))[0] == expected
                handled = dict.fromkeys(version for name, version, _ in seen if name == id)
                assert list(handled) == list(range(1, abs(expected) + 1))


async def test_one_node_is_upgraded_in_place_under_a_connected_log():
    async with Server(binary=release(OLD)) as server, new_log().connect(server.url) as log:
        shop = await use_everything(log)
        history = [record async for record in log.replay()]
        await server.restart(find_binary(None).path)
        assert [record async for record in log.replay()] == history
        assert (await shop.orders.execute("a", pay(1, 1))).state.cents == 9
