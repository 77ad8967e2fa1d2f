import asyncio

from tests.examples.support import essence, problem, serving


async def test_a_retry_on_another_copy_gets_the_first_answer_whatever_happened_since(settings):
    async def send_all(shop):
        answers = [await shop.restock(quantity=4, key="k1")]
        answers += [await shop.place(key="k2"), await shop.place(key="k3")]
        kept, dropped = (answer.headers["Location"] for answer in answers[1:])
        answers.append(await shop.cancel(dropped, key="k4", if_match='"1"'))
        answers.append(await shop.pay(kept, key="k5", if_match='"1", "9"'))
        answers.append(await shop.ship(kept, key="k6", if_match='"2"'))
        return [essence(answer.raise_for_status()) for answer in answers]

    async with serving(settings) as one, serving(settings) as other:
        first = await send_all(one)
        assert await send_all(other) == first
        assert await send_all(one) == first
        assert await other.available() == {"lyon": 2}


async def test_simultaneous_retries_for_the_last_items_all_get_the_one_order(settings):
    async with serving(settings) as one, serving(settings) as other:
        await one.restock(quantity=2)
        answers = await asyncio.gather(*(shop.place(key="k") for shop in [one, other] * 5))

        assert answers[0].status_code == 201
        assert all(essence(answer) == essence(answers[0]) for answer in answers)
        assert await one.available() == {"lyon": 0}


async def test_a_key_with_another_body_is_refused(shop):
    await shop.restock(key="k1")
    order = (await shop.place(key="k2")).headers["Location"]
    await shop.pay(order, key="k3")

    for reused in (
        await shop.restock(quantity=11, key="k1"),
        await shop.place({"lamp": 1}, key="k2"),
        await shop.place({"sold-out": 1}, key="k2"),
        await shop.place(customer="c2", key="k2"),
        await shop.pay(order, "r2", key="k3"),
    ):
        assert problem(reused) == (422, "Unprocessable Content")
    assert await shop.available() == {"lyon": 8}


async def test_the_layout_of_the_json_does_not_make_another_body(shop):
    first = await shop.restock(key="k")
    again = await shop.post(
        "/stock/lamp/restock",
        content=b'{ "quantity": 10,\n"warehouse": "lyon" }',
        headers={"Content-Type": "application/json", "Idempotency-Key": "k"},
    )
    assert essence(again) == essence(first)


async def test_a_key_on_another_url_is_another_command(shop):
    await shop.restock(key="k")
    order = (await shop.place(key="k")).headers["Location"]
    await shop.pay(order, key="k")
    assert (await shop.ship(order, key="k")).json()["status"] == "shipped"

    for other in (await shop.new_order(), await shop.new_order()):
        assert (await shop.cancel(other, key="k")).json()["status"] == "cancelled"


async def test_a_refusal_does_not_use_up_its_key(shop):
    assert problem(await shop.place(key="k")) == (409, "out-of-stock")
    await shop.restock()
    assert (await shop.place(key="k")).status_code == 201
