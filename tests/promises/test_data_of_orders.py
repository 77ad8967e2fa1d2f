"""Today's order service, on all that each release's has stored."""

import asyncio
from datetime import UTC, datetime

import pytest

from examples.orders.service import Service
from tests.examples.conftest import (  # noqa: F401
    database_url,
    jetstream,
    settings,
    sql_settings,
    sqlite_url,
)
from tests.examples.support import MASTER_KEY, TOKEN, copy_of_service, essence, problem, serving
from tests.promises.support import RELEASED, importing_from, unpack
from tests.support import until

NEW_FIELDS = {"pay_by": None, "address": None}


class Confirmed(list):
    async def confirm(self, id, order):
        self.append(id)


async def send_all(shop):
    """Leaves an order that is unpaid, one that is cancelled and one that is shipped."""
    answers = [await shop.restock(quantity=20, key="k")]
    answers += [await shop.place(key=key) for key in ("unpaid", "cancelled", "shipped")]
    _, cancelled, shipped = (answer.headers["Location"] for answer in answers[1:])
    answers.append(await shop.cancel(cancelled, key="k"))
    answers.append(await shop.pay(shipped, key="k", if_match='"1"'))
    answers.append(await shop.ship(shipped, key="k"))
    return [answer.raise_for_status() for answer in answers]


async def reuse_keys(shop, shipped):
    return [
        await shop.restock(quantity=21, key="k"),
        await shop.place({"lamp": 1}, key="unpaid"),
        await shop.pay(shipped, "another", key="k"),
    ]


async def pay_for_an_order(shop):
    """Returns once loyalty has passed the payment."""

    async def caught_up():
        return (await shop.read("/ready"))["projections"]["loyalty"]["lag"] == 0

    paid = (await shop.pay((await shop.place()).headers["Location"])).raise_for_status()
    await until(caught_up)
    return paid


@pytest.fixture(params=["settings", "sql_settings"], ids=["sqlite", "postgresql if given"])
def chosen(request):
    return request.getfixturevalue(request.param)


async def test_todays_service_takes_over_from_the_first_release(chosen, jetstream, tmp_path):  # noqa: F811
    release = unpack(RELEASED[0], tmp_path / "release", "natsoc", "examples")
    async with copy_of_service(chosen, cwd=release, env=importing_from(release)) as old:
        first = await send_all(old)
        assert not NEW_FIELDS.keys() & first[1].json().keys()
        unpaid, _, shipped = (answer.headers["Location"] for answer in first[1:4])
        refusals = await reuse_keys(old, shipped)
        await pay_for_an_order(old)
        checkpoints = await jetstream.key_value(f"natsoc-checkpoints-{chosen.stream}")
        earlier = (await checkpoints.get("loyalty")).value
        last = await pay_for_an_order(old)
        assert (await old.read("/customers/c1"))["points"] == 6
        page = await old.read("/orders?limit=2", after=last)
        rest = await old.read(f"/orders?before={page['next']}")
        old.process.terminate()
        await old.process.wait()
    # As if it had died between storing the last payment's points and moving its checkpoint.
    await checkpoints.put("loyalty", earlier)

    confirmed = Confirmed()
    today = chosen.model_copy(update={"master_key": MASTER_KEY, "lease": 1})
    copies = [Service(today, confirmed) for _ in range(4)]
    await asyncio.gather(*(copy.read_model.create_tables() for copy in copies))
    await asyncio.gather(*(copy.engine.dispose() for copy in copies))
    async with serving(today, confirmed) as new:
        before = await new.service.log.head()
        for path, stored in [("/orders?limit=2", page), (f"/orders?before={page['next']}", rest)]:
            orders = [order | NEW_FIELDS for order in stored["orders"]]
            assert await new.read(path, after=last) == stored | {"orders": orders}
        assert await new.read(f"{unpaid}/versions/1") == first[1].json() | NEW_FIELDS

        for then, now in zip(first, await send_all(new), strict=True):
            status, headers, body = essence(then)
            assert essence(now) == (status, headers, body | NEW_FIELDS if "id" in body else body)
        for then, now in zip(refusals, await reuse_keys(new, shipped), strict=True):
            assert problem(then) == (422, "key-reused")
            assert problem(now) == (422, "Unprocessable Content")
        assert problem(await new.place(key="unpaid", address="Elm")) == (
            422,
            "Unprocessable Content",
        )

        assert await new.service.expiry.fire_due(now=datetime(2200, 1, 1, tzinfo=UTC)) == 0
        await new.service.loyalty.caught_up()
        await new.service.loyalty.reset()
        await new.service.loyalty.caught_up()
        assert await new.service.log.head() == before

        (await new.pay(unpaid)).raise_for_status()
        placed = await new.place(address="Elm")
        assert (await new.read("/orders", after=placed))["orders"][0] == placed.json()
        await new.service.loyalty.caught_up()
        await new.service.confirmations.caught_up()
        assert (await new.read("/customers/c1"))["points"] == 8
        assert confirmed == [placed.json()["id"]]


@pytest.mark.parametrize("later", RELEASED[1:])
async def test_todays_service_takes_over_from_a_later_release(later, chosen, tmp_path):
    release = unpack(later, tmp_path / "release", "natsoc", "examples")
    same = chosen.model_copy(update={"master_key": MASTER_KEY, "lease": 1})
    async with copy_of_service(same, cwd=release, env=importing_from(release)) as old:
        first = await send_all(old)
        addressed = (await old.place(address="Elm", key="addressed")).raise_for_status()
        orders = await old.read("/orders", after=await pay_for_an_order(old))
        old.process.terminate()
        await old.process.wait()

    async with serving(same) as new:
        before = await new.service.log.head()
        assert list(map(essence, await send_all(new))) == list(map(essence, first))
        assert essence(await new.place(address="Elm", key="addressed")) == essence(addressed)
        for refusal in await reuse_keys(new, first[3].headers["Location"]):
            assert problem(refusal) == (422, "Unprocessable Content")
        await new.service.loyalty.caught_up()
        assert await new.service.log.head() == before

    async with serving(same.model_copy(update={"token": TOKEN})) as guarded:
        assert await guarded.read("/orders", after=addressed) == orders
        assert (await guarded.read("/customers/c1"))["points"] == 4
        order = addressed.headers["Location"]
        assert await guarded.read(f"{order}/versions/2") == addressed.json()
        assert (await guarded.pay(order)).json()["status"] == "paid"
