"""A server that is out of file descriptors says "none" of every message that is not in memory."""

import asyncio
from contextlib import AsyncExitStack
from datetime import UTC, datetime, timedelta

import pytest

from natsoc import Guard, KvCheckpoint, Unavailable
from natsoc._cli.shared.deleting import Deletion
from natsoc._format.gaps import Ranges
from natsoc._wire import absence
from natsoc.testing import Cluster, FaultProxy, Server
from tests.deployments.support import STREAM, Paid, Shop, new_log, pay
from tests.support import api, ask, client, eventually, out_of_descriptors, running

OLD = "order.paid.old.>"


class Scene:
    """Order `old` and the key `first` are in the stream's first file, and `new` in its last."""

    async def set_up(self, stack, replicas):
        self.cluster = await stack.enter_async_context(Cluster(3)) if replicas > 1 else None
        self.servers = (
            self.cluster.servers if self.cluster else [await stack.enter_async_context(Server())]
        )
        url = self.servers[0].url
        self.shop = Shop(await stack.enter_async_context(new_log(replicas=replicas).connect(url)))
        self.log = self.shop.log
        self.cached_as_new = self.shop.repository()
        await self.cached_as_new.load("old")
        self.began = datetime.now(UTC) - timedelta(seconds=1)
        await self.shop.orders.execute("old", pay(1, 2))
        await self.keyed()
        await self.shop.store.read("none")  # A store reads its first event once, and not later.
        for _ in range(10):
            await self.log.publish("order.raw.filler", b"x" * 900_000, expect=None)
        await self.restart()
        self.nc = await stack.enter_async_context(client(url))
        await self.shop.orders.execute("new", pay(1))
        await self.shop.repository().load("new")
        self.head = await self.log.head()

    async def restart(self):
        """This empties the servers' memory."""
        for server in self.servers:
            await server.stop()
        await asyncio.gather(*(server.restart() for server in self.servers))

    async def keyed(self):
        async with self.log.transaction(key="first") as tx:
            tx.publish("order.raw.keyed", b"")
        return tx.duplicate


async def collect(records):
    return [record async for record in records]


@pytest.fixture(
    params=[1, pytest.param(3, marks=pytest.mark.long)], ids=["one node", "three replicas"]
)
async def scene(request):
    async with AsyncExitStack() as stack:
        await (scene := Scene()).set_up(stack, request.param)
        yield scene


async def test_no_read_or_write_rests_on_a_false_none(scene):
    shop, log = scene.shop, scene.log
    calls = {
        "load": shop.repository().load("old"),
        "read": shop.store.read("old"),
        "guard": log.guard(OLD),
        "replay of one": collect(log.replay(OLD)),
        "replay of all": collect(log.replay()),
        "replay up to the old": collect(log.replay("order.paid.>", until=2)),
        "replay since": collect(log.replay("order.paid.>", since=scene.began)),
        "command": shop.repository().execute("old", pay(5)),
        "command, cached as new": scene.cached_as_new.execute("old", pay(5)),
        "command, cached": shop.orders.execute("old", pay(5)),
        "first append": shop.store.append("old", [Paid(cents=5)], expect=0),
        "guard of 0": log.publish("order.paid.old.Paid", b"{}", expect=Guard(OLD, 0)),
        "true guard": log.publish("order.paid.old.Paid", b"{}", expect=Guard(OLD, 2)),
        "repeated key": scene.keyed(),
    }
    with out_of_descriptors(*scene.servers):
        denial = await ask(scene.nc, f"STREAM.MSG.GET.{STREAM}", {"last_by_subj": OLD})
        outcomes = await asyncio.gather(*calls.values(), return_exceptions=True)
    assert denial["error"]["err_code"] == 10037
    assert {
        name: outcome
        for name, outcome in zip(calls, outcomes, strict=True)
        if type(outcome) is not Unavailable or "file descriptors" not in str(outcome)
    } == {}
    assert await log.head() == scene.head
    assert (await shop.repository().execute("old", pay(4))).state.cents == 7
    assert await scene.keyed()


async def test_what_is_in_memory_or_truly_new_still_works(scene):
    with out_of_descriptors(*scene.servers):
        assert (await scene.shop.repository().load("new")).version == 1
        assert (await scene.shop.repository().load("unborn")).version == 0


async def test_a_feed_waits_and_then_skips_nothing(scene, caplog):
    async def is_waiting():
        assert "file descriptors" in caplog.text

    async with scene.log.follow("order.paid.>") as feed:
        with out_of_descriptors(*scene.servers):
            first = asyncio.ensure_future(anext(feed))
            await eventually(is_waiting)
        assert (await first).sequence == 1


@pytest.mark.long
async def test_an_unreadable_end_or_checkpoint_is_not_taken_for_a_missing_one(server, nc):
    whole, gapped = new_log(), new_log("GAPPED", subjects=["gapped"])
    async with whole.connect(nc), gapped.connect(nc):
        shop = Shop(whole)
        view, _ = shop.view(checkpoint=KvCheckpoint())
        async with running(view):
            await view.wait((await shop.orders.execute("a", pay(1))).position)
            await view.stop()
        for _ in range(3):
            await gapped.publish("gapped", b"", expect=None)
        await api(nc, "STREAM.MSG.DELETE.GAPPED", {"seq": 2})
        bucket = f"KV_natsoc-checkpoints-{STREAM}"
        await server.restart()

        async def when_forgotten():
            # A stream's last file leaves memory after 10 s unused, and a look would keep it there.
            await asyncio.sleep(12)
            with out_of_descriptors(server):
                for stream in (STREAM, "GAPPED", bucket):
                    answer = await ask(nc, f"STREAM.MSG.GET.{stream}", {"last_by_subj": ">"})
                    assert "error" in answer
                calls = collect(whole.replay()), collect(gapped.replay())
                checkpoint = view._bind()[0].store.load()
                return await asyncio.gather(*calls, checkpoint, return_exceptions=True)

        for outcome in await eventually(when_forgotten):
            assert isinstance(outcome, Unavailable) and "file descriptors" in str(outcome)


async def new_log_of_three_files(stack, scene, name):
    """The server gives so small a stream files of 32 kB, which hold nine messages each."""
    config = {
        "name": name,
        "subjects": [f"{name}.>", f"_natsoc.{name}.>"],
        "max_bytes": 100_000,
        "discard": "new",
        "num_replicas": len(scene.servers),
        "allow_atomic": True,
        "allow_direct": True,
    }
    await api(scene.nc, f"STREAM.CREATE.{name}", config)
    log = new_log(name, subjects=[f"{name}.>"])
    await stack.enter_async_context(log.connect(scene.servers[0].url))
    for _ in range(22):
        await log.publish(f"{name}.filler", b"x" * 3400, expect=None)
    return log


@pytest.mark.long
async def test_an_unreadable_file_is_not_taken_for_deleted_messages(scene):
    """One stream has lost a message inside, and cannot open its last two files. The other has lost
    both ends of its last file, and cannot open its middle one.
    """

    async def can_read(name, sequence):
        return "message" in await ask(scene.nc, f"STREAM.MSG.GET.{name}", {"seq": sequence})

    async with AsyncExitStack() as stack:
        inside = await new_log_of_three_files(stack, scene, "INSIDE")
        end = await new_log_of_three_files(stack, scene, "END")
        (in_middle_file,) = await collect(end.replay(after=12, limit=1))
        await api(scene.nc, "STREAM.MSG.DELETE.INSIDE", {"seq": 2})
        await scene.restart()
        # A file that is written stays open.
        last = await end.publish("END.last", b"", expect=None)
        for sequence in (19, last.sequence):
            await api(scene.nc, "STREAM.MSG.DELETE.END", {"seq": sequence})

        async def when_forgotten():
            await asyncio.sleep(12)  # A file leaves memory after 10 s unused.
            assert await can_read("INSIDE", 1) and await can_read("END", 1)
            with out_of_descriptors(*scene.servers):
                assert not await can_read("INSIDE", 21) and not await can_read("END", 13)
                replays = (
                    inside.replay(after=12),
                    end.replay(after=12),
                    end.replay(since=in_middle_file.time),
                )
                return await asyncio.gather(*map(collect, replays), return_exceptions=True)

        outcomes = await eventually(when_forgotten)
        assert [type(outcome) for outcome in outcomes] == [Unavailable] * 3
        assert all("file descriptors" in str(outcome) for outcome in outcomes)
        assert [record.sequence async for record in inside.replay()] == [1, *range(3, 23)]
        assert [record.sequence async for record in end.replay()] == [*range(1, 19), 20, 21, 22]


async def test_a_message_that_cannot_be_deleted_is_not_taken_for_a_deleted_one(scene):
    session = scene.log._session
    deletion = Deletion(session, session.era, 0, {})
    first = Ranges()
    first.add(1, 1)
    with out_of_descriptors(*scene.servers), pytest.raises(Unavailable, match="file descriptors"):
        await deletion.delete(first)


async def test_a_guard_of_0_is_confirmed_again_unless_that_was_just_done(server, monkeypatch):
    async with FaultProxy(server.url) as proxy, new_log().connect(proxy.url) as log:
        for seconds, counts in [(3600, 0), (0, 1)]:
            monkeypatch.setattr(absence, "RECENT_SECONDS", seconds)
            guard = await log.guard(f"order.{seconds}")
            with proxy.record() as seen:
                await log.publish(guard.filter, b"", expect=guard)
            assert seen.count(f"$JS.API.STREAM.INFO.{STREAM}") == counts
