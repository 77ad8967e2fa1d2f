"""The Node example and natsoc share accounts on three replicas. `make test-node` runs these."""

import asyncio
import json
import os
import re
from contextlib import AsyncExitStack
from functools import partial
from itertools import count
from pathlib import Path
from subprocess import PIPE

import anyio
import pytest

from natsoc import Event, EventStore, Log, Removed, Repository, atomically
from natsoc.testing import FaultProxy, Server
from tests.support import PATIENCE, api, client, routed, soon

HERE = Path(__file__).parent
ROOT = HERE.parent.parent

one_event_and_three = pytest.mark.parametrize("size", [1, 3], ids=["single", "batch"])


class Deposited(Event):
    amount: int
    before: int


class Withdrawn(Event):
    amount: int
    before: int


def change(event):
    return event.amount if isinstance(event, Deposited) else -event.amount


def decide(balance, amounts):
    events = []
    for amount in amounts:
        events.append((Deposited if amount > 0 else Withdrawn)(amount=abs(amount), before=balance))
        balance += amount
    return events


def accounts_on(log):
    store = EventStore(log, "account", Deposited | Withdrawn | Removed)
    return Repository(store, initial=int, evolve=lambda n, event: n + change(event), attempts=1000)


class NodeError(Exception):
    pass


class Node:
    """A process of driver.mjs."""

    def __init__(self, process):
        self.process = process

    async def ask(self, **request):
        self.process.stdin.write(json.dumps(request).encode() + b"\n")
        line = await soon(self.process.stdout.readline())
        assert line, "Node has ended"
        if "error" in (answer := json.loads(line)):
            raise NodeError(answer["error"])
        return answer

    async def execute(self, id, amounts, hold):
        answer = await self.ask(id=id, amounts=amounts, hold=bool(hold))
        if hold:
            await hold()
            answer = await self.ask()
        return answer["version"], answer["decisions"]


class Python:
    """natsoc, with the same `execute` as `Node`."""

    def __init__(self, log):
        self.log = log
        self.accounts = accounts_on(log)

    async def execute(self, id, amounts, hold):
        decisions = 0

        async def counted(balance):
            nonlocal decisions
            decisions += 1
            if hold and decisions == 1:
                await hold()
            return decide(balance, amounts)

        if hold:
            await self.accounts.load(id)  # The held decision must not rest on an old cache.
        return (await self.accounts.execute(id, counted)).version, decisions


class Bank:
    """One test's stream, and the commands that were acknowledged on it."""

    def __init__(self, urls, stream, nc):
        self.urls = urls
        self.stream = stream
        self.nc = nc
        self.exits = AsyncExitStack()
        self.numbers = count(1)
        self.acknowledged = {}

    async def python(self):
        log = Log(self.stream, subjects=["account.>"], replicas=3, timeout=PATIENCE)
        return Python(await self.exits.enter_async_context(log.connect(self.urls[0])))

    async def node(self, url=None, timeout=5):
        arguments = (HERE / "driver.mjs", url or self.urls[1], self.stream, str(timeout * 1000))
        process = await asyncio.create_subprocess_exec(
            "node", *arguments, stdin=PIPE, stdout=PIPE, limit=2**24
        )

        async def end():
            if process.returncode is None:
                process.kill()
            await process.communicate(b"")

        self.exits.push_async_callback(end)
        return Node(process)

    async def proxy(self):
        return await self.exits.enter_async_context(FaultProxy(self.urls[1]))

    def amounts(self, size):
        """No two events of a test have the same amount. Every third is a small withdrawal."""
        numbers = [next(self.numbers) for _ in range(size)]
        return [10**6 + n if n % 3 else -n for n in numbers]

    async def command(self, writer, id, size, hold=None):
        """Awaits `hold` between the first load and its write. Gives the number of decisions."""
        amounts = self.amounts(size)
        version, decisions = await writer.execute(id, amounts, hold)
        self.acknowledged.setdefault(id, []).append((version, amounts))
        return decisions

    async def check(self):
        """New readers on both sides find exactly what was acknowledged."""
        cold, node = (await self.python()).accounts, await self.node()
        event_ids = []
        for id, commands in self.acknowledged.items():
            expected = [
                pair
                for last, amounts in sorted(commands)
                for pair in enumerate(amounts, last - len(amounts) + 1)
            ]
            assert [version for version, _ in expected] == list(range(1, len(expected) + 1))
            amounts = [amount for _, amount in expected]
            loaded = await cold.load(id)
            assert (loaded.state, loaded.version) == (sum(amounts), len(amounts))

            events = (await cold.store.read(id)).events
            assert [(r.version, change(r.data)) for r in events] == expected
            assert [r.data.before for r in events] == [
                sum(amounts[: r.version - 1]) for r in events
            ]

            for last, amounts in commands:
                ids = [r.event_id for r in events[last - len(amounts) : last]]
                commit, place = re.fullmatch(r"([0-9a-f]{24})-(\d+)", ids[0]).groups()
                assert ids == [f"{commit}-{int(place) + n}" for n in range(len(amounts))]
                event_ids += ids

            assert [
                (e["version"], e["type"], e["data"]) for e in (await node.ask(id=id))["events"]
            ] == [(r.version, type(r.data).__name__, r.data.model_dump()) for r in events]

        assert len(set(event_ids)) == len(event_ids)
        assert len([record async for record in cold.store.log.replay()]) == len(event_ids)


@pytest.fixture
async def bank(natsoc_cluster, natsoc_stream):
    async with client(natsoc_cluster.urls[1]) as nc:
        bank = Bank(natsoc_cluster.urls, natsoc_stream, nc)
        async with bank.exits:
            yield bank


@pytest.fixture
async def python(bank):
    """It creates the stream."""
    python = await bank.python()
    await routed(bank.nc, "account.any.Deposited")
    return python


@pytest.fixture
async def node(bank, python):
    return await bank.node()


@one_event_and_three
async def test_a_writer_that_is_overtaken_decides_again(bank, node, python, size):
    for id, slow, fast in [("a", node, python), ("b", python, node)]:
        for rival_size in (2, 1, 3):  # The first round is for a new account.
            overtake = partial(bank.command, fast, id, rival_size)
            assert await bank.command(slow, id, size, overtake) == 2
    await bank.check()


async def test_of_two_writes_on_one_history_exactly_one_is_stored(bank, node, python):
    for _ in range(10):
        for node_size, python_size in [(1, 1), (1, 3), (3, 1), (3, 3)]:
            both_loaded = asyncio.Barrier(2).wait
            decisions = await soon(
                asyncio.gather(
                    bank.command(node, "a", node_size, both_loaded),
                    bank.command(python, "a", python_size, both_loaded),
                )
            )
            assert min(decisions) == 1 < max(decisions)
    await bank.check()


async def test_four_writers_race_freely(bank, node, python):
    writers = [node, await bank.node(bank.urls[2]), python, await bank.python()]
    for id in "ab":
        await bank.command(python, id, 2)
    all_loaded = asyncio.Barrier(len(writers)).wait

    async def work(writer):
        first = await bank.command(writer, "a", 2, all_loaded)
        for n in range(15):
            await bank.command(writer, "ab"[n % 2], 1 + n % 3)
        return first

    firsts = await asyncio.gather(*map(work, writers))
    assert firsts.count(1) == 1
    await bank.check()


@one_event_and_three
@pytest.mark.parametrize("cut", [False, True], ids=["silence", "cut"])
@pytest.mark.parametrize("window", [120, 0.1], ids=["remembered", "forgotten"])
async def test_node_stores_a_commit_once_whose_ack_is_lost(bank, python, size, cut, window):
    """A rival writes meanwhile, and the server may have forgotten the message id."""
    config = (await api(bank.nc, f"STREAM.INFO.{bank.stream}"))["config"]
    config["duplicate_window"] = int(window * 1e9)
    await api(bank.nc, f"STREAM.UPDATE.{bank.stream}", config)
    proxy = await bank.proxy()
    node = await bank.node(proxy.url, timeout=1)

    dropped = proxy.drop_reply(f'{{"stream":"{bank.stream}"'.encode(), cut=cut)
    command = asyncio.create_task(bank.command(node, "a", size))
    await soon(dropped)
    proxy.stall()
    await bank.command(python, "a", 1)
    proxy.resume()

    assert await command == 1
    await bank.check()


@one_event_and_three
async def test_node_does_not_take_a_rivals_commit_for_its_lost_one(bank, python, size):
    proxy = await bank.proxy()
    node = await bank.node(proxy.url, timeout=1)
    dropped = proxy.drop_request(b"Nats-Msg-Id")
    assert await bank.command(node, "a", size, lambda: bank.command(python, "a", 2)) == 2
    assert dropped.done()
    await bank.check()


@pytest.mark.parametrize("place", [1, 2])
async def test_node_sends_a_batch_again_that_arrived_in_part(bank, python, place):
    proxy = await bank.proxy()
    dropped = proxy.drop_request(f"Nats-Batch-Sequence: {place}".encode())
    assert await bank.command(await bank.node(proxy.url), "a", 3) == 1
    assert dropped.done()
    await bank.check()


@one_event_and_three
async def test_node_writes_across_a_change_of_leader(bank, node, natsoc_cluster, size):
    await bank.command(node, "a", 2)
    assert await bank.command(node, "a", size, lambda: natsoc_cluster.step_down(bank.stream)) == 1
    await bank.check()


async def test_both_sides_escape_ids_alike(bank, node, python):
    for vector in json.loads((ROOT / "docs/format-vectors.json").read_bytes())["ids"]:
        await bank.command(node, vector["id"], 2)
        await bank.command(python, vector["id"], 1)
    await bank.check()


async def test_node_continues_after_a_transaction_with_a_marker(bank, node, python):
    async def open_both(unit):
        for id in "ab":
            await unit.execute(python.accounts, id, lambda balance: decide(balance, [5, 7]))

    await atomically(python.log, open_both, key="once", metadata={"by": "Zoë"})
    bank.acknowledged = {id: [(2, [5, 7])] for id in "ab"}
    for id in "ab":
        await bank.command(node, id, 2)
    await bank.check()


async def test_node_refuses_a_history_with_a_hole(bank, node, python):
    await bank.command(python, "a", 3)
    await api(bank.nc, f"STREAM.MSG.DELETE.{bank.stream}", {"seq": 2})
    with pytest.raises(NodeError, match="lost events after version 1"):
        await bank.command(node, "a", 1)


async def test_the_command_line():
    async def main(*arguments):
        command = ["node", ROOT / "examples/node/main.js", *arguments]
        environment = {**os.environ, "NATS_URL": server.url}
        done = await anyio.run_process(command, env=environment, check=False)
        return done.returncode, (done.stdout + done.stderr).decode().strip()

    log = Log("BANK", subjects=["account.>"], timeout=PATIENCE)
    async with Server() as server, log.connect(server.url):
        assert await main("alice", "100", "-30") == (0, "alice has 70 at version 2")
        assert await main("alice", "5", "-80") == (1, "cannot withdraw 80 from 75")
        assert await main("alice") == (0, "alice has 70 at version 2")
        assert (await main("alice", "ten"))[0] == 2
        assert (await accounts_on(log).load("alice")).state == 70


async def test_node_writes_nothing_to_an_aggregate_that_is_removed(node, python):
    store = python.accounts.store
    await node.execute("a", [5], hold=None)
    with pytest.raises(NodeError, match="is removed"):
        await node.execute("a", [6], hold=lambda: store.remove("a", expect=1))
    assert (await store.read("a")).version == 2
