import asyncio
from contextlib import asynccontextmanager

import pytest
import sqlalchemy as sa

from examples.orders.domain.stock import Restocked
from examples.orders.notifier import LogNotifier
from examples.orders.service import Service
from examples.orders.settings import Settings
from natsoc import UnitOfWork
from natsoc.testing import FaultProxy
from tests.examples.support import problem, serving
from tests.support import PATIENCE, until


@pytest.fixture
async def proxy(natsoc_url):
    async with FaultProxy(natsoc_url) as proxy:
        yield proxy


@asynccontextmanager
async def behind(proxy, settings):
    """A copy that soon gives up."""
    async with serving(settings.model_copy(update={"nats_url": proxy.url, "timeout": 2})) as hasty:
        yield hasty
        proxy.resume()


@pytest.fixture
async def hasty(settings, proxy):
    async with behind(proxy, settings) as hasty:
        yield hasty


async def test_without_nats_commands_are_unavailable_and_lists_still_work(shop, hasty, proxy):
    order = await shop.new_order()
    await shop.service.read_model.projection.caught_up()
    proxy.refuse()

    *refused, listed, alive = await asyncio.gather(
        hasty.place(key="k"),
        hasty.pay(order),
        hasty.get("/ready"),
        hasty.get("/orders"),
        hasty.get("/health"),
    )

    for response in refused:
        assert problem(response) == (503, "Service Unavailable")
        assert response.headers["Retry-After"] == "1"
    assert len(listed.json()["orders"]) == 1 and alive.status_code == 200

    async def ready():
        return (await hasty.get("/ready")).status_code == 200

    proxy.resume()
    await until(ready, 2 * PATIENCE)
    assert await shop.available() == {"lyon": 8}
    assert (await shop.read(f"{order}/history"))[-1]["type"] == "Placed"


async def test_an_unknown_outcome_is_settled_by_repeating_with_its_key(shop, settings):
    async def lose_the_answer_and_repeat(sku, key):
        await shop.restock(sku)
        async with FaultProxy(settings.nats_url) as proxy, behind(proxy, settings) as hasty:
            sent = proxy.wait_for_request(b".Placed")
            sent.add_done_callback(lambda _: proxy.stall(requests=False))
            unknown = await hasty.place({sku: 2}, customer=sku, key=key)

        assert problem(unknown) == (504, "outcome-unknown")
        told = unknown.json()["idempotency_key"]
        assert told == (key or told)
        assert await shop.available(sku) == {"lyon": 8}  # In truth it was stored.

        placed = await shop.place({sku: 2}, customer=sku, key=told)
        assert placed.status_code == 201
        assert await shop.available(sku) == {"lyon": 8}
        assert len((await shop.read(f"/orders?customer={sku}", after=placed))["orders"]) == 1

    async with asyncio.TaskGroup() as tasks:  # Each has to wait out a timeout.
        tasks.create_task(lose_the_answer_and_repeat("lamp", key="mine"))
        tasks.create_task(lose_the_answer_and_repeat("desk", key=None))


async def test_losing_every_race_for_stock_is_contention_even_with_if_match(
    shop, proxy, settings, jetstream, monkeypatch
):
    order = await shop.new_order()
    execute = UnitOfWork.execute
    restocked = Restocked(warehouse="berlin", quantity=1).model_dump_json().encode()

    async def overtaken(*args, **options):
        result = await execute(*args, **options)
        await jetstream.publish("stock.lamp.Restocked", restocked)
        return result

    async with behind(proxy, settings) as hasty:
        monkeypatch.setattr(UnitOfWork, "execute", overtaken)
        refused = await hasty.cancel(order, if_match='"1"')

    assert problem(refused) == (409, "Conflict") and refused.headers["Retry-After"] == "1"
    assert (await shop.available())["lyon"] == 8


async def test_an_unreadable_event_is_an_internal_error_that_quotes_nothing(shop):
    await shop.service.log.publish("stock.lamp.Restocked", b"secret", expect=None)
    failed = await shop.get("/stock/lamp")
    assert problem(failed) == (500, "internal-error") and "secret" not in failed.text


async def test_a_broken_database_stops_lists_but_not_commands(sql_settings):
    async with serving(sql_settings.model_copy(update={"max_lag": 0})) as shop:

        async def rename(old, new):
            async with shop.service.engine.begin() as db:
                await db.execute(sa.text(f"ALTER TABLE {old} RENAME TO {new}"))

        async def failing():
            ready = await shop.get("/ready")
            return ready if ready.json()["projections"]["orders"]["error"] else None

        await rename("orders", "gone")
        await shop.restock()
        placed = (await shop.place()).raise_for_status()
        assert problem(await shop.get("/orders")) == (503, "unavailable")
        ready = await until(failing, 2 * PATIENCE)
        assert ready.status_code == 503 and ready.json()["projections"]["orders"]["lag"] > 0

        await rename("gone", "orders")
        assert await shop.read(placed.headers["Location"], after=placed) == placed.json()
        assert (await shop.read("/ready"))["projections"]["orders"]["lag"] == 0


async def test_lost_history_leaves_the_service_up_to_say_so(settings, jetstream):
    async with serving(settings) as shop:
        await shop.restock()
        for projection in shop.service.projections:
            await projection.stop()
        await shop.place()
        await shop.place()
        head = await shop.service.log.head()
    await jetstream.delete_msg(settings.stream, head.sequence - 1)

    async with serving(settings) as shop:

        async def lost():
            ready = await shop.get("/ready")
            return ready if ready.json()["projections"]["orders"]["state"] == "lost" else None

        assert (await until(lost, 2 * PATIENCE)).status_code == 503


async def test_a_copy_whose_projection_has_crashed_asks_to_be_restarted(settings, jetstream):
    async with serving(settings.model_copy(update={"lease": 1})) as shop:
        assert await shop.read("/health") == {"alive": True}
        checkpoints = await jetstream.key_value(f"natsoc-checkpoints-{settings.stream}")
        await checkpoints.put("loyalty", b"damaged")

        async def dead():
            return (await shop.get("/health")).status_code == 503

        assert await until(dead, 2 * PATIENCE)


async def test_copies_can_create_the_tables_at_once(sql_settings):
    copies = [Service(sql_settings, LogNotifier()) for _ in range(8)]
    results = await asyncio.gather(
        *(copy.read_model.create_tables() for copy in copies), return_exceptions=True
    )
    try:
        assert results == [None] * 8
        assert await copies[0].read_model.get("x") is None
    finally:
        for copy in copies:
            await copy.engine.dispose()


async def test_a_database_error_quotes_no_address(shop):
    with pytest.raises(sa.exc.DBAPIError) as failure:
        async with shop.service.engine.begin() as db:
            await db.execute(sa.text("UPDATE missing SET address = :text"), {"text": "1 Elm St"})
    assert "Elm" not in str(failure.value)


def test_printed_settings_show_no_secret():
    secret = "ab" * 32
    url = f"x://user:{secret}@localhost"
    settings = Settings(nats_url=url, database_url=url, master_key=secret, token=secret)
    assert secret not in f"{settings} {settings!r}"


@pytest.mark.parametrize(
    ("variable", "values"),
    [
        ("ORDERS_REPLICAS", ["three"]),
        ("ORDERS_PAY_WITHIN", ["15m", "0", "-1", "nan", "inf", "1e30"]),
        ("ORDERS_MASTER_KEY", ["abab", "abab" * 17, "abax" * 16, f"{'abab' * 16},"]),
        ("ORDERS_TOKEN", ["", " ", " " * 40, "abab", "abab" * 9 + "\n", "ababé" * 9]),
    ],
)
def test_a_bad_setting_is_named_and_not_quoted(monkeypatch, variable, values):
    for value in values:
        monkeypatch.setenv(variable, value)
        with pytest.raises(ValueError, match=variable) as refusal:
            Settings.from_environment()
        assert "aba" not in str(refusal.value)
