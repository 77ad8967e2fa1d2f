"""The service as real processes."""

import asyncio
import os
import random
import re
import signal
from collections import Counter

import httpx
import psutil
import pytest

from examples.orders.domain.order import Placed
from examples.orders.domain.stock import Released, Reserved, Restocked
from examples.orders.shop import Shop
from natsoc import Log
from tests.examples.support import (
    Client,
    client,
    copy_of_service,
    problem,
    python,
    syncs_each_write,
)
from tests.support import PATIENCE, until

STOCK = {"berlin": 30, "lyon": 21, "madrid": 10}
SKUS = ("lamp", "desk")
ORDERS = 80


class Rush:
    """Clients that each place an order and then pay or cancel it, while one copy is killed."""

    def __init__(self, victim, survivor):
        self.victim, self.survivor = victim, survivor
        self.placed = {}
        self.final_status = {}
        self.sold_out = []
        self.cut_off = 0  # Requests that the victim took, and never answered.

    async def insist(self, copy, send):
        for _ in range(50):
            try:
                response = await send(copy)
            except httpx.TransportError as error:
                assert copy is self.victim
                self.cut_off += not isinstance(error, httpx.ConnectError)
                copy = self.survivor
                continue
            if "Retry-After" not in response.headers:
                return response
            await asyncio.sleep(int(response.headers["Retry-After"]))
        raise AssertionError(f"still told to retry: {response.text}")

    def kill_under_a_request(self):
        """Freeze the victim now, and kill it once another request has reached it.

        These clients can lag so far that it has already answered all that they have sent.
        """

        async def trace(event, _):
            if event == "http11.send_request_body.complete" and hooks:
                hooks.clear()
                self.victim.process.send_signal(signal.SIGKILL)

        async def watch(request):
            request.extensions["trace"] = trace

        self.victim.process.send_signal(signal.SIGSTOP)
        hooks = self.victim.event_hooks["request"]
        hooks.append(watch)

    async def sees(self, copy, written):
        id, token = written.json()["id"], {"Natsoc-Position": written.headers["Natsoc-Position"]}
        seen = await self.insist(copy, lambda http: http.get(f"/orders/{id}", headers=token))
        assert seen.json() == written.json()
        self.final_status[id] = seen.json()["status"]

    async def customer(self, number):
        chance, name = random.Random(number), f"c{number}"
        here, there = chance.sample([self.victim, self.survivor], 2)
        items = {sku: chance.randint(1, 3) for sku in chance.sample(SKUS, chance.randint(1, 2))}

        placed = await self.insist(here, lambda http: http.place(items, name, key=name))
        if placed.status_code != 201:
            assert problem(placed) == (409, "out-of-stock")
            self.sold_out.append(name)
            return
        self.placed[placed.json()["id"]] = (name, items)
        if len(self.placed) == 20:
            self.kill_under_a_request()
            there = self.victim
        await self.sees(there, placed)

        order, step = placed.headers["Location"], chance.choice([Client.pay] * 3 + [Client.cancel])
        done = await self.insist(here, lambda http: step(http, order, key=name, if_match='"1"'))
        await self.sees(there, done.raise_for_status())


@pytest.mark.long
@pytest.mark.timeout(300)
async def test_scarce_stock_stays_right_when_one_of_two_copies_is_killed(sql_settings):
    settings = sql_settings.model_copy(update={"lease": 2})
    async with copy_of_service(settings) as one, copy_of_service(settings) as other:

        async def worker_first():
            for pair in ([one, other], [other, one]):
                if (await pair[0].read("/ready"))["projections"]["orders"]["state"] == "working":
                    return pair

        await asyncio.gather(one.read("/health"), other.read("/health"))
        rush = Rush(*await until(worker_first, 2 * PATIENCE))  # The victim works the read model.
        for sku in SKUS:
            for warehouse, quantity in STOCK.items():
                (await one.restock(sku, warehouse, quantity)).raise_for_status()

        async with asyncio.TaskGroup() as customers:
            for number in range(ORDERS):
                customers.create_task(rush.customer(number))

        assert await rush.victim.process.wait() == -signal.SIGKILL
        assert rush.cut_off and rush.sold_out
        assert len(rush.placed) + len(rush.sold_out) == ORDERS

        async def caught_up():
            projections = (await rush.survivor.read("/ready"))["projections"]
            return all(progress["lag"] == 0 for progress in projections.values())

        await until(caught_up, 2 * PATIENCE)
        listed = (await rush.survivor.read("/orders?limit=500"))["orders"]

    async with Log(settings.stream).connect(settings.nats_url) as log:
        await check_against_a_fresh_replay(Shop(log, 900, []), rush, listed)


async def check_against_a_fresh_replay(shop, rush, listed):
    assert {id async for id in shop.orders.store.ids()} == set(rush.placed)

    replayed, reserved, released, points = [], Counter(), Counter(), {}
    for id, (customer, items) in rush.placed.items():
        first, _ = (await shop.orders.store.read(id)).events
        assert isinstance(first.data, Placed) and first.data.customer == customer
        order = await shop.orders.load(id)
        assert order.state.status == rush.final_status[id]
        replayed.append(
            {"id": id, "version": order.version, "status": order.state.status, "address": None}
            | first.data.model_dump(mode="json")
        )
        supplied = Counter()
        for line in order.state.lines:
            supplied[line.sku] += line.quantity
            reserved[id, line.sku, line.warehouse] = line.quantity
            if order.state.status == "cancelled":
                released[id, line.sku, line.warehouse] = line.quantity
        assert supplied == items
        if order.state.status == "paid":
            points[customer] = sum(items.values())

    assert sorted(listed, key=lambda o: o["id"]) == sorted(replayed, key=lambda o: o["id"])

    moved = {Reserved: Counter(), Released: Counter()}
    for sku in SKUS:
        level = Counter()
        for event in (recorded.data for recorded in (await shop.stock.store.read(sku)).events):
            level[event.warehouse] += event.quantity * (-1 if isinstance(event, Reserved) else 1)
            assert 0 <= level[event.warehouse] <= STOCK[event.warehouse]
            if not isinstance(event, Restocked):
                moved[type(event)][event.order_id, sku, event.warehouse] += event.quantity
    assert moved == {Reserved: reserved, Released: released}

    customers = shop.customers
    awarded = {id: (await customers.load(id)).state.points async for id in customers.store.ids()}
    assert awarded == points


def listening_ports(processes):
    sockets = [each for process in processes for each in process.net_connections()]
    return {each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN}


async def test_the_local_service_needs_no_set_up_syncs_and_stops_cleanly_on_ctrl_c(
    tmp_path,
):
    arguments = ["--port", "0", "--quiet"]
    pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    async with python("-m", "examples.orders", *arguments, env=environment, **pipes) as process:
        docs = (await process.stdout.readline()).decode().split()[-1]
        async with client(docs.removesuffix("/docs")) as http:
            assert (await http.get(docs)).status_code == 200
            await http.new_order()
            # uvicorn trusts this header from loopback, and takes it for the client's address.
            proxied = await http.get("/orders", headers={"X-Forwarded-For": "127.0.0.1"})
            assert problem(proxied) == (403, "local-only")
        children = psutil.Process(process.pid).children()

        nats_port = int(re.search(rb":(\d+),", await process.stdout.readline())[1])
        (monitoring_port,) = listening_ports(children) - {nats_port}
        assert await syncs_each_write(f"http://127.0.0.1:{monitoring_port}")

        process.send_signal(signal.SIGINT)
        _, errors = await process.communicate()

    assert (process.returncode, errors) == (0, b"")
    assert children and not any(child.is_running() for child in children)
    assert list(tmp_path.iterdir()) == []
