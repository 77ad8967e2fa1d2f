"""Expiry, loyalty and confirmations."""

import asyncio
import json
import logging
from datetime import UTC, datetime, timedelta

import httpx
import pytest

from examples.orders import workflows
from natsoc import UnitOfWork
from tests.examples.support import MASTER_KEY, Unpooled, essence, problem, serving
from tests.support import running, until


def deadline(placed):
    return datetime.fromisoformat(placed.json()["pay_by"])


async def test_an_unpaid_order_expires_and_releases_its_stock_in_one_commit(settings, jetstream):
    async with serving(settings.model_copy(update={"pay_within": 0.05})) as shop:
        await shop.restock(warehouse="berlin", quantity=1)
        await shop.restock(warehouse="lyon", quantity=1)
        placed = await shop.place(key="k")
        order = placed.headers["Location"]

        async def expired():
            return (await shop.read(order, after=placed))["status"] == "expired"

        await until(expired)
        assert await shop.available() == {"berlin": 1, "lyon": 1}
        *_, expiry = (await shop.service.shop.orders.store.read(placed.json()["id"])).events
        assert expiry.time >= deadline(placed)
        start = expiry.position.sequence
        stored = [await jetstream.get_msg(settings.stream, start + n) for n in range(3)]
        assert [m.subject.split(".")[-1] for m in stored] == ["Expired", "Released", "Released"]
        assert len({m.headers["Natsoc-Commit"].split()[0] for m in stored}) == 1

        assert problem(await shop.pay(order)) == (409, "wrong-status")
        assert problem(await shop.cancel(order)) == (409, "wrong-status")
        assert essence(await shop.place(key="k")) == essence(placed)
        assert await shop.available() == {"berlin": 1, "lyon": 1}
        assert len((await shop.read("/orders?status=expired"))["orders"]) == 1


async def test_an_order_that_is_paid_or_cancelled_does_not_expire(shop, monkeypatch):
    await shop.restock()
    began = datetime.now(UTC)
    paid, cancelled, raced = [await shop.place() for _ in range(3)]
    assert began <= deadline(paid) - timedelta(seconds=900) <= datetime.now(UTC)
    await shop.pay(paid.headers["Location"])
    await shop.cancel(cancelled.headers["Location"])
    execute, payments = UnitOfWork.execute, []

    async def overtaken_by_a_payment(unit, repository, *args, **options):
        result = await execute(unit, repository, *args, **options)
        if repository is shop.service.shop.stock and not payments:
            payments.append(await other.pay(raced.headers["Location"]))
        return result

    async with serving(shop.service.settings) as other:
        monkeypatch.setattr(UnitOfWork, "execute", overtaken_by_a_payment)
        assert await shop.service.expiry.fire_due(now=deadline(raced)) == 0

    assert [payment.json()["status"] for payment in payments] == ["paid"]
    assert await shop.available() == {"lyon": 6}


async def test_a_payment_earns_its_points_once_even_if_it_is_delivered_again(shop):
    await shop.new_order()
    for order in (await shop.new_order(), await shop.new_order()):
        await shop.pay(order)
    loyalty = shop.service.loyalty
    await loyalty.caught_up()
    assert await shop.read("/customers/c1") == {"id": "c1", "points": 4}

    await loyalty.reset()
    await loyalty.caught_up()
    assert await shop.read("/customers/c1") == {"id": "c1", "points": 4}


class Mailer:
    """An HTTP server on loopback, and the notifier that calls it."""

    def __init__(self):
        self.may_answer = asyncio.Event()
        self.refused = set()  # A mail with one of these customers or addresses gets a 503.
        self.requests = []
        self.accepted = []

    async def serve(self, reader, writer):
        try:
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            length = int(head.split(b"content-length:")[1].split()[0])
            self.requests.append(mail := json.loads(await reader.readexactly(length)))
            await self.may_answer.wait()
            if not (refuses := self.refused & set(mail.values())):
                self.accepted.append(mail)
            writer.write(b"HTTP/1.1 %d \r\nContent-Length: 0\r\n\r\n" % (503 if refuses else 200))
        except (EOFError, ConnectionError):  # The caller has given up.
            pass
        finally:
            writer.close()

    async def confirm(self, id, order):
        mail = {"order": id, "to": order.customer, "address": order.address}
        if (await self.http.post("/", json=mail)).is_error:
            raise ConnectionError(f"cannot send {mail}")


@pytest.fixture
async def mailer():
    mailer = Mailer()
    async with await asyncio.start_server(mailer.serve, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        async with httpx.AsyncClient(base_url=url, timeout=None, transport=Unpooled()) as http:
            mailer.http = http
            yield mailer
            mailer.may_answer.set()


async def test_slow_confirmations_go_in_parallel_and_a_failing_one_is_parked_until_it_passes(
    settings, mailer, caplog
):
    caplog.set_level(logging.INFO)
    async with serving(settings.model_copy(update={"master_key": MASTER_KEY}), mailer) as shop:
        confirmations = shop.service.confirmations
        mailer.refused = {"c0", "1 Elm St"}
        await shop.restock(quantity=20)
        placed = [await shop.place(customer=f"c{n}", address=f"{n} Elm St") for n in range(8)]
        await until(lambda: len(mailer.requests) == 8)  # although none has had an answer
        mailer.may_answer.set()

        async def both_parked():
            return len(parked := await confirmations.parked()) == 2 and parked

        parked = await until(both_parked)
        await until(lambda: len(mailer.accepted) == 6)
        assert [each.aggregate_id for each in parked] == [p.json()["id"] for p in placed[:2]]
        assert len((await shop.read("/orders", after=placed[-1]))["orders"]) == 8
        assert (await shop.read("/ready"))["projections"]["confirmations"]["parked"]
        assert await shop.read("/health") == {"alive": True}
        assert parked[0].error.startswith("ConnectionError at ") and "Elm" not in caplog.text

        mailer.refused.remove("c0")
        assert (await shop.delete("/customers/c1")).status_code == 204
        await confirmations.caught_up()

        assert await confirmations.parked() == []
        sent = sorted((mail["to"], mail["address"]) for mail in mailer.accepted)
        assert sent == [(f"c{n}", None if n == 1 else f"{n} Elm St") for n in range(8)]


async def test_a_notifier_that_hangs_is_given_up(shop):
    class Hanging:
        async def confirm(self, id, order):
            await asyncio.Event().wait()

    await shop.service.confirmations.stop()
    await shop.new_order()
    impatient = workflows.confirmations(shop.service.shop, Hanging(), lease=5, timeout=0.01)
    async with running(impatient):
        (parked,) = await until(impatient.parked)
    assert parked.error.startswith("TimeoutError")


async def test_a_requests_id_is_the_correlation_id_of_all_that_it_causes(shop):
    order = await shop.new_order()
    paid = await shop.post(f"{order}/pay", json={"reference": "r"}, headers={"X-Request-Id": "r-7"})
    await shop.service.loyalty.caught_up()

    (points,) = (await shop.service.shop.customers.store.read("c1")).events
    assert paid.headers["X-Request-Id"] == points.correlation_id == "r-7"
    assert (await shop.read(f"{order}/history"))[1]["correlation_id"] == "r-7"

    ids = []
    for sent in (b"x" * 256, b"a %41;b=1", b"", b"x" * 257, "é".encode() * 128, b"\xff", b"a\tb"):
        body, headers = {"warehouse": "lyon", "quantity": 1}, {b"X-Request-Id": sent}
        answer = (
            await shop.post("/stock/a/restock", json=body, headers=headers)
        ).raise_for_status()
        ids.append(answer.headers["X-Request-Id"])
    history = await shop.service.shop.stock.store.read("a")
    assert [event.correlation_id for event in history.events] == ids
    assert ids[:2] == ["x" * 256, "a %41;b=1"] and [len(id) for id in set(ids[2:])] == [36] * 5
