"""More work than the server can take, a server that is far away, and rival processes."""

import asyncio
import logging
import sys
from collections import Counter
from itertools import count

import pytest

from benchmarks.link import slow_link
from benchmarks.overload import offer
from natsoc import ANY, Message, OutcomeUnknown, Unavailable, atomically
from natsoc._log import admission
from natsoc._wire.pace import Pace
from natsoc.testing import FaultProxy, Server
from tests.deployments.support import STREAM, Order, Paid, Shop, new_log, pay
from tests.promises.support import ROOT
from tests.support import api, client, soon, until

BYTES_PER_SECOND = 100_000
"""About 200 commands. The link is then the limit, however slow the machine."""


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.CRITICAL, "natsoc")


async def stored(nc):
    return (await api(nc, f"STREAM.INFO.{STREAM}"))["state"]


async def outcome_of(call):
    try:
        await call
    except (OutcomeUnknown, Unavailable) as error:
        return type(error)


@pytest.mark.parametrize("ids", [1, 100], ids=["one aggregate", "many"])
@pytest.mark.long
async def test_twice_the_capacity_keeps_the_server_busy_and_outcomes_known(server, nc, ids):
    async with slow_link(server.url) as link, new_log(timeout=3).connect(link.url) as log:
        orders, numbers = Shop(log).orders, count()
        await asyncio.gather(*(orders.execute(id, pay(0)) for id in range(ids)))
        link.bytes_per_second, before = BYTES_PER_SECOND, await stored(nc)

        def command():
            return orders.execute(next(numbers) % ids, pay(1))

        outcomes, _ = await offer(command, rate=600, seconds=6)
        await command()  # The overload has ended with its calls.
    after = await stored(nc)
    assert outcomes["refused"] and outcomes["unknown"] < outcomes.total() / 100
    assert (
        0 < after["messages"] - before["messages"] - outcomes["stored"] <= outcomes["unknown"] + 1
    )
    assert after["bytes"] - before["bytes"] > 0.8 * BYTES_PER_SECOND * 6


@pytest.mark.parametrize("ids", [1, 10**6], ids=["one aggregate", "many"])
@pytest.mark.long
async def test_a_burst_beyond_the_timeout_is_stored_or_refused_unsent(server, nc, ids):
    far = slow_link(server.url, bytes_per_second=BYTES_PER_SECOND)
    async with far as link, new_log(timeout=4).connect(link.url) as log:
        store = Shop(log).store
        calls = (store.append(n % ids, [Paid(cents=n)], expect=ANY) for n in range(5000))
        outcomes = Counter(await asyncio.gather(*map(outcome_of, calls)))
        await store.append("after", [Paid(cents=0)], expect=0)
        assert (
            not any(lane.is_busy for lane in log._session.lanes.values())
            or outcomes[OutcomeUnknown]
        )
    assert outcomes[None] and outcomes[Unavailable] and outcomes[OutcomeUnknown] < 50
    assert 0 < (await stored(nc))["messages"] - outcomes[None] <= outcomes[OutcomeUnknown] + 1


@pytest.mark.parametrize("call", ["load", "read", "guard"])
@pytest.mark.long
async def test_a_burst_of_reads_beyond_the_timeout_is_answered_or_refused_unsent(server, call):
    async with slow_link(server.url) as link, new_log(timeout=4).connect(link.url) as log:
        shop = Shop(log)
        await asyncio.gather(*(shop.store.append(n, [Paid(cents=n)], expect=0) for n in range(50)))
        link.bytes_per_second = BYTES_PER_SECOND
        calls = {"load": shop.orders.load, "read": shop.store.read}
        read = calls.get(call) or (lambda id: log.guard(shop.store.filter(id)))
        outcomes = await asyncio.gather(
            *(read(n % 50) for n in range(10_000)), return_exceptions=True
        )
    errors = [error for error in outcomes if isinstance(error, Exception)]
    unsent = [error for error in errors if "overloaded" in str(error)]
    assert {type(error) for error in errors} == {Unavailable} and len(errors) < len(outcomes)
    assert len(unsent) > 0.9 * len(errors)


@pytest.mark.parametrize(
    ("round_trips", "expected"),
    [
        ([0.1, 0.8, 0.1, 0.1], 0.1),
        ([0.8, 0.8, 0.1, 0.1], 0.8),
        ([0.8, 0.8, *[0.1] * 25], 0.1),
    ],
    ids=["one bad moment", "a slow spell", "a slow spell long ago"],
)
def test_the_pace_remembers_a_slow_spell_for_a_while(round_trips, expected):
    pace = Pace(timeout=4)
    for tenth, seconds in enumerate([*round_trips, 0.1], 10):
        pace.note(tenth / 10 - seconds, tenth / 10, messages=100)
    assert pace.time_for(1) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("slow_round_trip", "expected"), [(0.8, 2.0), (0.01, 0.9)], ids=["queueing", "idle"]
)
def test_the_pace_remembers_what_a_message_cost_in_a_queue(slow_round_trip, expected):
    """Writes go at 200 a second, and then reads at 1,000. More writes than before are next."""
    pace = Pace(timeout=4)
    periods = [(0.01, 20), *[(slow_round_trip, 20)] * 4, *[(0.9, 100)] * 4]
    for tenth, (seconds, messages) in enumerate(periods, 10):
        pace.note(tenth / 10 - seconds, tenth / 10, messages)
    assert pace.time_for(400) == pytest.approx(expected)


@pytest.mark.long
async def test_a_burst_far_from_the_server_is_not_cut_into_round_trips(server):
    async with (
        slow_link(server.url, delay=0.5) as link,
        new_log(timeout=8).connect(link.url) as log,
    ):
        # In windows of 400, these would take longer than the timeout.
        await asyncio.gather(*(log.publish("order.raw", b"", expect=None) for _ in range(6500)))


async def test_a_call_inside_an_admitted_call_is_not_kept_out_by_it(nc):
    async with new_log(timeout=20).connect(nc) as log:
        orders = Shop(log).orders
        log._session.connection.pace.limit = log._session.connection.pace._floor = 4

        def call(n):
            async def work(unit):
                await unit.execute(orders, f"a{n}", pay(1))
                await orders.load(f"b{n}")
                await orders.load(f"c{n}", until=1)

            return atomically(log, work)

        assert all(done.position for done in await asyncio.gather(*map(call, range(300))))


@pytest.mark.parametrize("slow", ["from the start", "all at once"])
@pytest.mark.long
async def test_everything_succeeds_although_every_reply_takes_long(server, slow):
    async with slow_link(server.url) as link, client(link.url) as nc:
        link.delay = 1.5 * (slow == "from the start")
        async with new_log(timeout=30).connect(nc) as log:
            link.delay, shop = 1.5, Shop(log)

            async def follow():
                async with log.follow("order.raw") as feed:
                    return (await anext(feed)).data

            async def publish_and_replay():
                await log.publish("order.raw", b"1", expect=None)
                await log.ingest([Message("order.raw", b"2")] * 2)
                return [record.data async for record in log.replay("order.raw")]

            async def execute_and_load():
                await atomically(log, lambda u: u.execute(shop.orders, "a", pay(1, 2)))
                return (await shop.repository().load("a")).state

            results = await asyncio.gather(follow(), publish_and_replay(), execute_and_load())
            assert results == [b"1", [b"1", b"2", b"2"], Order(cents=3)]


async def test_a_late_reply_counts_though_every_resend_is_lost(server):
    async with FaultProxy(server.url) as proxy, new_log(timeout=20).connect(proxy.url) as log:
        calls = {
            "order.raw": lambda: log.publish("order.raw", b"", expect=None),
            "MSG.GET": log.head,
        }
        for subject, call in calls.items():
            proxy.stall(requests=False)
            sent, task = proxy.wait_for_request(subject), asyncio.create_task(call())
            await soon(sent)
            lost = proxy.drop_request(subject, count=10**6)
            with proxy.record() as seen:

                async def was_resent(subject=subject, seen=seen):
                    return any(subject in each for each in seen)

                await until(was_resent)
            proxy.resume()
            assert (await task).sequence == 1
            lost.cancel()


async def test_one_event_commands_share_batches_where_the_server_is_slow(server):
    async with slow_link(server.url) as link, new_log().connect(link.url) as log:
        orders = Shop(log).orders
        await asyncio.gather(*(orders.execute(id, pay(0)) for id in range(48)))
        link.bytes_per_second, start = 4 * BYTES_PER_SECOND, await log.head()

        async def write(id):
            for _ in range(20):
                await orders.execute(id, pay(1))

        await asyncio.gather(*map(write, range(48)))
        records = [record async for record in log.replay(after=start)]
    assert len(records) == 960 and any("Nats-Batch-Id" in r.stored_headers for r in records)


RIVAL = """
import asyncio, sys
from contextlib import suppress
from benchmarks.link import slow_link
from natsoc import Conflict, Unavailable
from tests.deployments.support import Shop, new_log, pay

async def main(url, number):
    async with slow_link(url, delay=0.002) as link, new_log(timeout=5).connect(link.url) as log:
        orders = Shop(log).orders
        print(flush=True)
        await asyncio.to_thread(input)

        async def write():
            while True:
                with suppress(Conflict, Unavailable):
                    await orders.execute("hot", pay(int(number)))

        await asyncio.gather(*(write() for _ in range(8)))

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.mark.long
async def test_each_of_four_processes_on_one_aggregate_gets_its_share(server, nc):
    """It runs until the writer has changed a hundred times."""
    pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE, "cwd": ROOT}
    command, rivals, counts = [sys.executable, "-c", RIVAL, server.url], [], Counter()
    async with new_log().connect(nc) as log:
        try:
            for n in range(4):
                rivals.append(await asyncio.create_subprocess_exec(*command, str(n), **pipes))
            for rival in rivals:
                await rival.stdout.readline()
            for rival in rivals:
                rival.stdin.write(b"\n")
            spells, last = 0, None
            async with log.follow() as feed:
                async for record in feed:
                    spells, last = spells + (record.data != last), record.data
                    counts[record.data] += 1
                    if spells == 100:
                        break
        finally:
            for rival in rivals:
                rival.kill()
                await rival.communicate()
    assert len(counts) == 4 and min(counts.values()) >= counts.total() / 10, counts


async def test_a_forbidden_subject_fails_no_other_command_in_its_batch():
    users = '{ user: u, password: p, permissions: { publish: { deny: ["order.paid.no.>"] } } }'
    async with Server(config=f"authorization {{ users: [{users}] }}") as server:
        async with new_log(timeout=8).connect(server.url.replace("//", "//u:p@")) as log:
            orders = Shop(log).orders
            for ids in (["a", "no", "a", "b"], ["a", "b", "a", "no"]):
                await asyncio.gather(*map(orders.load, ids))
                calls = [asyncio.create_task(orders.execute(id, pay(1, 1))) for id in ids]
                forbidden = calls.pop(ids.index("no"))
                await asyncio.gather(*calls)
                forbidden.cancel()
                await asyncio.wait([forbidden])
            assert [(await orders.load(id)).version for id in ("a", "b", "no")] == [8, 4, 0]


async def test_a_call_behind_a_hopeless_queue_is_refused_without_waiting(server, monkeypatch):
    monkeypatch.setattr(admission, "_LONG_QUEUE", 100)
    far = slow_link(server.url, bytes_per_second=BYTES_PER_SECOND)
    async with far as link, new_log(timeout=10).connect(link.url) as log:
        store = Shop(log).store
        calls = [
            asyncio.create_task(store.append(n, [Paid(cents=1)], expect=0)) for n in range(9000)
        ]

        async def has_measured():
            return log._session.admission._longest < 5000

        await until(has_measured)
        newcomer = store.append("late", [Paid(cents=1)], expect=0)
        with pytest.raises(Unavailable, match="overloaded"):
            newcomer.send(None)
        for call in calls:
            call.cancel()
        await asyncio.wait(calls)
        await store.append("late", [Paid(cents=1)], expect=0)
