"""Real workers on three replicas, which are killed, frozen past their lease and restarted."""

import asyncio
import random
import signal
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from natsoc import Log
from natsoc._cli.app import run
from natsoc._projections.live import survey
from natsoc.testing import Server
from tests.domain.support import on_three_nodes
from tests.support import PATIENCE, running, until
from tests.workflows.support import Shop, TooLate, after, pay

pytestmark = [on_three_nodes, pytest.mark.long, pytest.mark.timeout(10 * PATIENCE)]


class Workers:
    def __init__(self, url, shop, folder):
        self._arguments = (url, shop.log.stream, folder)
        self._shop = shop
        self._folder = folder
        self.started = {}
        (folder / "calls").touch()

    async def start(self, kind, up_to):
        """Returns once the given number of workers answer."""

        async def all_answer():
            return len(await survey(self._shop.log._connected(), 0.2)) >= up_to

        for _ in range(up_to - len(self.started)):
            command = sys.executable, "-m", "tests.workflows.worker", kind, *self._arguments
            process = await asyncio.create_subprocess_exec(*command, cwd=Path(__file__).parents[2])
            self.started[process.pid] = process
        await until(all_answer, 2 * PATIENCE)

    def calls(self):
        """Pairs of a process id and an order's id."""
        lines = (self._folder / "calls").read_text().split("\n")[:-1]
        return [tuple(map(int, line.split())) for line in lines]

    async def busy_with(self, ids):
        """The worker that has called its handler for one of these orders."""
        pids = await until(
            lambda: [pid for pid, id in self.calls() if id in ids and pid in self.started],
            2 * PATIENCE,
        )
        return self.started[pids[-1]]

    async def kill(self, process):
        with suppress(ProcessLookupError):
            process.kill()
        await self.started.pop(process.pid).wait()

    def takeovers(self):
        return (self._folder / "log").read_text().count("takes over")


@pytest.fixture
async def workers(proxy, shop, tmp_path):
    workers = Workers(proxy.url, shop, tmp_path)
    yield workers
    for process in list(workers.started.values()):
        await workers.kill(process)


async def test_a_saga_stores_each_step_once_through_faults_a_reset_and_a_move(
    shop, workers, proxy, site, tmp_path
):
    saga = shop.saga()
    ids = []
    for fault in ("kill", "freeze", "kill"):
        await workers.start("saga", up_to=2)
        lost = proxy.drop_reply(count=2, containing='"batch"', cut=fault == "freeze")
        wave = range(len(ids), len(ids) + 200)
        ids += wave
        paying = asyncio.create_task(shop.pay_many(wave))
        victim = await workers.busy_with(wave[random.randrange(20, 60) :])
        if fault == "kill":
            await workers.kill(victim)
        else:
            victim.send_signal(signal.SIGSTOP)
        await saga.wait(await paying, 2 * PATIENCE)
        if fault == "freeze":  # It goes on with the steps that it had in hand.
            victim.send_signal(signal.SIGCONT)
        assert lost.done()
    assert workers.takeovers() and await shop.awarded() == ids

    calls = len(workers.calls())
    await saga.reset()
    await saga.caught_up(2 * PATIENCE)
    assert {id for _, id in workers.calls()[calls:]} == set(ids) and await shop.awarded() == ids

    async with Server() as elsewhere:
        file = str(tmp_path / "shop.jsonl")
        stream = shop.log.stream
        for command in (
            ["export", stream, file, "--server", site.urls[0]],
            ["import", "MOVED", file, "--server", elsewhere.url],
        ):
            assert await asyncio.to_thread(run, command) == 0
        async with Log("MOVED", timeout=PATIENCE).connect(elsewhere.url) as log:
            moved = Shop(log)
            saga = moved.saga(concurrency=16)
            async with running(saga):
                await saga.wait(await moved.pay_many([len(ids)]), 2 * PATIENCE)
            assert len(set(moved.calls)) == len(ids) + 1
            assert await moved.awarded() == [*ids, len(ids)]


async def test_payments_race_their_expiry_and_each_order_has_exactly_one_end(shop, workers):
    async def try_to_pay(id, delay):
        await asyncio.sleep(delay)  # which spreads the payments over the time of the firings
        with suppress(TooLate):
            await shop.orders.execute(id, pay)
            paid.add(id)

    async def have_ended():
        return len(paid) + (await shop.stock.load("sku")).state >= len(ids)

    paid = set()
    ids = []
    for fault in ("kill", "freeze", "kill", "freeze"):
        await workers.start("timer", up_to=2)
        wave = range(len(ids), len(ids) + 500)
        ids += wave
        due = after(0.5)
        await asyncio.gather(*(shop.place(id, due) for id in wave))
        victim = await workers.busy_with(wave)
        payments = [try_to_pay(id, random.uniform(0, 1)) for id in wave if id % 10]
        paying = asyncio.gather(*payments)
        await workers.busy_with(wave[::10][random.randrange(5, 15) :])
        if fault == "kill":
            await workers.kill(victim)
        else:
            victim.send_signal(signal.SIGSTOP)
        await paying
        await until(have_ended, 2 * PATIENCE)
        if fault == "freeze":
            victim.send_signal(signal.SIGCONT)
    await workers.start("timer", up_to=2)
    await shop.timer().caught_up(2 * PATIENCE)

    ends = [each.state.ends for each in await asyncio.gather(*map(shop.orders.load, ids))]
    assert ends == [("Paid",) if id in paid else ("Expired",) for id in ids]
    assert await shop.has_expired(*(str(id) for id in ids if id not in paid))
    beaten = paid & {id for _, id in workers.calls()}
    assert beaten and any(id % 10 and id not in paid for id in ids), "there was no race"
    assert workers.takeovers()
