"""Whom an erasure reaches, and from where it may be called."""

import pytest

from natsoc import EventStore, InvalidInput, atomically
from natsoc.privacy import Erased
from tests.privacy.support import Paid, Registered, live_keys, values
from tests.support import PATIENCE, soon


@pytest.fixture
def suppliers(shop):
    return EventStore(shop.log, "other", Registered | Erased, keyring=shop.keyring)


async def fill(shop, suppliers, id):
    await shop.register(id, "customer")
    await shop.place("o1", str(id), "Elm St")
    await suppliers.append(id, [Registered(email="supplier")], expect=0)


@pytest.mark.parametrize("id", [7, "7", -7, "007"], ids=repr)
async def test_a_number_that_is_an_id_in_two_stores_needs_its_stores(shop, suppliers, site, id):
    await fill(shop, suppliers, id)
    with pytest.raises(InvalidInput, match=r"stores customer, other.*nothing was erased.*stores="):
        await shop.keyring.erase(id)
    assert len(await live_keys(site)) == await site.count() == 3

    await shop.keyring.erase(id, stores=[shop.customers.store, "order"])
    assert (await shop.customer(id), await shop.order("o1")) == (("", "Erased"), (None, "Erased"))
    with pytest.raises(InvalidInput, match="stores="):  # A careless repeat.
        await shop.keyring.erase(id)
    assert values(await suppliers.read(id)) == ("supplier",)


async def test_a_value_in_the_clear_makes_a_number_ambiguous_too(shop, suppliers, site):
    await shop.register(7, "customer")
    await site.foreign("other.7.Registered", {"email": "supplier"})
    with pytest.raises(InvalidInput, match="stores="):
        await shop.keyring.erase(7)
    await shop.keyring.erase(7, stores=["customer"])
    assert values(await suppliers.read(7)) == ("supplier",)


async def test_any_other_id_is_erased_from_every_store(shop, suppliers, site):
    await fill(shop, suppliers, "c7")
    await shop.keyring.erase("c7")
    assert not await live_keys(site)


async def test_a_number_is_no_problem_where_the_other_id_is_not_an_owner(shop, site):
    await shop.register(7, "customer")
    await shop.place(7, "7", "Elm St")
    await shop.keyring.erase(7)
    assert not await live_keys(site)


@pytest.mark.parametrize("stores", [[], "customer", ["customers"], ["customer", 7], 7], ids=repr)
async def test_stores_that_the_keyring_does_not_have_are_refused(shop, stores):
    await shop.register(7, "customer")
    with pytest.raises(InvalidInput, match="this keyring's stores: customer, order"):
        await shop.keyring.erase(7, stores=stores)
    assert await shop.customer(7) == ("customer",)


async def test_a_units_work_may_erase(shop, site):
    async def close(unit):
        await unit.load(shop.customers, "c9")
        await shop.keyring.erase("c9")
        await unit.execute(shop.orders, "o1", lambda _: Paid())

    await shop.register("c9", "zoe")
    await shop.place("o1", "c9", "Elm St")
    await site.foreign("order.o2.Placed", {"customer": "c9", "address": {"street": "Oak St"}})
    await atomically(shop.log, close)
    assert await shop.customer("c9") == ("", "Erased")
    assert await shop.order("o1") == (None, "Erased", "Paid")
    assert await shop.order("o2") == (None, "Erased")


async def test_an_erasure_does_not_wait_for_the_turn_of_the_unit_that_calls_it(open_shop):
    shop = await open_shop(timeout=10 * PATIENCE)  # A turn lasts a fifth of that.
    await shop.register("c9", "zoe")
    runs = []

    async def close(unit):
        runs.append(await unit.load(shop.customers, "c9"))
        await shop.keyring.erase("c9")  # The first run loses to this.
        await unit.execute(shop.orders, "o1", lambda _: Paid())

    await soon(atomically(shop.log, close))
    assert len(runs) == 2 and await shop.order("o1") == ("Paid",)
