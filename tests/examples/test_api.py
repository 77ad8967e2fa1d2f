import asyncio

import pytest

from tests.examples.support import problem, serving


async def test_an_order_is_split_over_warehouses_and_reserves_its_stock(shop):
    await shop.restock("lamp", "berlin", 3)
    await shop.restock("lamp", "lyon", 4)
    await shop.restock("desk", "madrid", 1)

    placed = await shop.place({"lamp": 6, "desk": 1})

    assert (placed.status_code, placed.headers["ETag"]) == (201, '"1"')
    assert placed.json()["lines"] == [
        {"sku": "lamp", "warehouse": "lyon", "quantity": 4},
        {"sku": "lamp", "warehouse": "berlin", "quantity": 2},
        {"sku": "desk", "warehouse": "madrid", "quantity": 1},
    ]
    assert await shop.read(placed.headers["Location"], after=placed) == placed.json()
    assert await shop.available("lamp") == {"berlin": 1, "lyon": 0}
    assert await shop.available("desk") == {"madrid": 0}


async def test_one_missing_product_refuses_the_whole_order(shop):
    await shop.restock("lamp")
    before = await shop.service.log.head()

    refused = await shop.place({"lamp": 1, "desk": 1})

    assert problem(refused) == (409, "out-of-stock")
    assert refused.json()["detail"] == "desk: 1 wanted, 0 available"
    assert await shop.service.log.head() == before


async def test_a_product_that_is_listed_twice_counts_twice(shop):
    await shop.restock(quantity=3)
    body = {"customer": "c1", "items": [{"sku": "lamp", "quantity": 2}] * 2}
    assert problem(await shop.command("/orders", body)) == (409, "out-of-stock")


async def test_the_largest_order_can_be_placed_and_cancelled(shop):
    skus = [f"{n:064}" for n in range(100)]
    for warehouse in ("berlin", "lyon", "madrid"):
        await asyncio.gather(*(shop.restock(sku, warehouse, 1) for sku in skus))

    placed = await shop.place(dict.fromkeys(skus, 3))

    assert len(placed.json()["lines"]) == 300
    assert (await shop.cancel(placed.headers["Location"])).status_code == 200


async def test_an_order_keeps_its_history_and_each_version(shop):
    order = await shop.new_order()
    assert problem(await shop.ship(order)) == (409, "wrong-status")
    await shop.pay(order)
    shipped = await shop.ship(order)

    assert await shop.read(order, after=shipped) == shipped.json()
    assert (await shop.get(order)).headers["ETag"] == shipped.headers["ETag"] == '"3"'
    history = await shop.read(f"{order}/history")
    assert [(e["version"], e["type"]) for e in history] == [
        (1, "Placed"),
        (2, "Paid"),
        (3, "Shipped"),
    ]
    assert history[1]["data"] == {"reference": "r1"}
    for version, status in enumerate(["placed", "paid", "shipped"], 1):
        assert (await shop.read(f"{order}/versions/{version}"))["status"] == status
    assert problem(await shop.get(f"{order}/versions/4")) == (404, "not-found")


async def test_cancelling_releases_the_stock_once(shop):
    order = await shop.new_order()

    cancelled = await shop.cancel(order)

    assert (await shop.read(order, after=cancelled))["status"] == "cancelled"
    assert problem(await shop.cancel(order)) == (409, "wrong-status")
    assert await shop.available() == {"lyon": 10}


async def test_an_unknown_order_is_not_found(shop):
    reads = [await shop.get(f"/orders/x{path}") for path in ("", "/history", "/versions/1")]
    commands = [await send("/orders/x") for send in (shop.pay, shop.ship, shop.cancel)]
    assert {problem(response) for response in reads + commands} == {(404, "no-such-order")}


async def test_orders_are_listed_newest_first_by_pages_and_filters(sql_settings):
    async with serving(sql_settings) as shop:
        await shop.restock()
        ids = [(await shop.place(customer=name)).json()["id"] for name in "abab"]
        paid = await shop.pay(f"/orders/{ids[0]}")

        async def page(query):
            found = await shop.read(f"/orders?{query}", after=paid)
            return [ids.index(order["id"]) for order in found["orders"]], found["next"]

        first, before = await page("limit=2")
        assert first == [3, 2]
        assert await page(f"limit=2&before={before}") == ([1, 0], None)
        assert await page("customer=a") == ([2, 0], None)
        assert await page("customer=a&status=paid") == ([0], None)
        assert await page(f"before={2**63 - 1}") == ([3, 2, 1, 0], None)


async def test_bad_input_is_explained_and_stores_nothing(shop):
    await shop.restock()
    before = await shop.service.log.head()
    json = {"Content-Type": "application/json"}

    refused = [
        *[await shop.place({"lamp": n}) for n in (0, -1, 1.5, True, "1", 10**30)],
        *[await shop.place(customer=name) for name in ("", "a\0", "a\n", "a b", "x" * 65)],
        await shop.place({f"sku{n}": 1 for n in range(101)}),
        await shop.place(key=""),
        await shop.place(key="k" * 256),
        await shop.command("/orders", {"customer": "c1", "items": []}),
        await shop.command("/orders/x/pay", {"reference": "r1", "cents": 1}),
        await shop.post("/orders", content=b"{", headers=json),
        await shop.post("/orders", content=rb'{"customer": "\ud800", "\ud800": 1}', headers=json),
        await shop.restock(warehouse="atlantis"),
        await shop.restock(sku="x" * 300),
        await shop.get("/orders/a%00"),
        await shop.get("/orders/x/versions/0"),
        await shop.get(f"/orders/x/versions/{2**63}"),
        *[await shop.get(f"/orders?{q}") for q in ("limit=0", "status=x", f"before={2**63}")],
        await shop.get("/orders?customer=%00"),
    ]

    for response in refused:
        assert problem(response) == (422, "invalid-request")
        assert response.json()["errors"][0]["loc"]
    assert (await shop.post("/orders", content=b" " * 70_000, headers=json)).status_code == 413
    assert (await shop.get("/orders", headers={"Natsoc-Position": "x"})).status_code == 400
    assert await shop.service.log.head() == before


async def test_the_api_docs_offer_the_headers(shop):
    assert (await shop.get("/docs")).status_code == 200
    paths = (await shop.read("/openapi.json"))["paths"]

    def headers(operation):
        return {each["name"].lower() for each in operation["parameters"] if each["in"] == "header"}

    assert headers(paths["/orders/{id}/pay"]["post"]) == {
        "idempotency-key",
        "if-match",
        "x-request-id",
    }
    assert headers(paths["/orders/{id}"]["get"]) == {"natsoc-position"}


@pytest.mark.parametrize("command", ["pay", "cancel"])
async def test_if_match_takes_every_form(shop, command):
    send = getattr(shop, command)
    order = await shop.new_order()
    for stale in ('"2"', '"0"', '"2", "3"'):
        assert problem(await send(order, if_match=stale)) == (412, "Precondition Failed"), stale
    for foreign in ('W/"1"', '"01"', '"a,1"', '""', f'"{"9" * 5000}"'):
        assert problem(await send(order, if_match=foreign)) == (412, "precondition-failed"), foreign
    for malformed in ("1", "", '"1', '"1" "2"', '*, "1"'):
        assert problem(await send(order, if_match=malformed)) == (400, "bad-request"), malformed
    assert len(await shop.read(f"{order}/history")) == 1

    for current in ('"1"', "*", '"7", "1"', 'W/"1", "x" ,"1",'):
        assert (await send(await shop.new_order(), if_match=current)).status_code == 200, current
    two_lines = [("If-Match", '"7"'), ("If-Match", '"1"')]
    assert (await shop.post(f"{order}/cancel", headers=two_lines)).status_code == 200


async def test_of_two_restocks_on_one_etag_only_one_passes(shop):
    etag = (await shop.get("/stock/lamp")).headers["ETag"]
    answers = await asyncio.gather(shop.restock(if_match=etag), shop.restock(if_match=etag))
    assert sorted(answer.status_code for answer in answers) == [200, 412]
    assert await shop.available() == {"lyon": 10}
