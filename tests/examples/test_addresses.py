import logging

import pytest
import sqlalchemy as sa

from examples.orders.api.schemas import NewOrder
from tests.examples.support import MASTER_KEY, essence, problem, serving

ELM, OAK = "1 Elm St\nZürich", "2 Oak St"


async def test_an_erasure_reaches_every_place_that_had_the_address(sql_settings, caplog):
    caplog.set_level(logging.INFO)
    async with serving(sql_settings.model_copy(update={"master_key": MASTER_KEY})) as shop:
        assert (await shop.delete("/customers/nobody")).status_code == 204
        await shop.restock()
        placed, plain = await shop.place(address=ELM, key="k1"), await shop.place(key="k2")
        others = await shop.place(customer="c2", address=OAK)
        order = placed.headers["Location"]
        cancelled = await shop.cancel(order, key="k3")
        paths = ["/orders", order, f"{order}/history", f"{order}/versions/2"]

        async def everywhere(after=None):
            pages = [str(await shop.read(path, after=after)) for path in paths]
            async with shop.service.engine.connect() as db:
                return [*pages, str((await db.execute(sa.text("SELECT * FROM orders"))).all())]

        assert placed.json()["address"] == ELM
        assert all("Elm" in text for text in await everywhere(after=cancelled))
        assert essence(await shop.place(address=ELM, key="k1")) == essence(placed)
        for address, key in [(OAK, "k1"), (None, "k1"), (ELM, "k2")]:
            reused = await shop.place(address=address, key=key)
            assert problem(reused) == (422, "Unprocessable Content") and " St" not in reused.text

        assert (await shop.delete("/customers/c1")).status_code == 204
        assert not any("Elm" in text for text in await everywhere())
        head = await shop.service.log.head()
        again = await shop.delete("/customers/c1")
        assert again.status_code == 204 and await shop.service.log.head() == head
        erased = cancelled.json() | {"address": None}
        assert await shop.read(order, after=again) == erased | {"version": 4}
        assert (await shop.cancel(order, key="k3")).json() == erased
        for guess in (ELM, OAK):  # The answer must not tell a right guess from a wrong one.
            repeat = await shop.place(address=guess, key="k1")
            assert repeat.json() == placed.json() | {"address": None}

        await shop.service.read_model.projection.reset()
        assert not any("Elm" in text for text in await everywhere(after=again))
        for kept in (plain, others):
            assert await shop.read(kept.headers["Location"]) == kept.json()

        await shop.service.confirmations.caught_up()
        assert f"confirming order {others.json()['id']} to customer c2" in caplog.text
        stored = [f"{r.data} {dict(r.headers)}" async for r in shop.service.log.replay()]
        assert not any(" St" in text for text in [*stored, caplog.text])


def test_a_fingerprint_does_not_depend_on_the_address():
    body = {"customer": "c1", "items": [{"sku": "lamp", "quantity": 1}]}
    elm, oak = (NewOrder(**body, address=address).fingerprint for address in (ELM, OAK))
    assert elm == oak != NewOrder(**body).fingerprint


async def test_an_erasure_is_unfinished_until_the_read_model_shows_it(settings):
    async with serving(settings.model_copy(update={"master_key": MASTER_KEY})) as shop:
        await shop.restock()
        placed = await shop.place(address=ELM)
        await shop.read(placed.headers["Location"], after=placed)
        view = shop.service.read_model.projection
        await view.stop()
        view.wait = lambda position, timeout=0: type(view).wait(view, position, timeout)

        for _ in range(2):  # The second has nothing to store.
            assert problem(await shop.delete("/customers/c1")) == (503, "unfinished")

        async with serving(shop.service.settings) as other:
            assert (await other.delete("/customers/c1")).status_code == 204
        assert (await shop.read(placed.headers["Location"]))["address"] is None


async def test_an_address_is_refused_if_it_is_bad_or_there_is_no_master_key(shop):
    await shop.restock()
    for address in ("", "Elm\0", "Elm" * 200, ["Elm"]):
        refused = await shop.place(address=address)
        assert problem(refused) == (422, "invalid-request") and "Elm" not in refused.text
    for refused in (await shop.place(address=ELM), await shop.delete("/customers/c1")):
        assert problem(refused) == (409, "no-addresses")
        assert "ORDERS_MASTER_KEY" in refused.text and "Elm" not in refused.text
    assert await shop.available() == {"lyon": 10}


async def test_a_copy_starts_only_with_the_key_of_the_stored_addresses(settings):
    def with_key(key):
        return serving(settings.model_copy(update={"master_key": key}))

    async with with_key(MASTER_KEY) as shop:
        await shop.restock()
        order = (await shop.place(address=ELM)).headers["Location"]

    for key in ("", "cd" * 32):
        with pytest.raises(RuntimeError, match="set ORDERS_MASTER_KEY to the key"):
            async with with_key(key):
                pass
    async with with_key(f"{'cd' * 32},{MASTER_KEY}") as shop:
        assert (await shop.read(f"{order}/versions/2"))["address"] == ELM
