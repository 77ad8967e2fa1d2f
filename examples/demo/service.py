"""Act two: the order service of examples/orders, as its HTTP clients see it."""

import asyncio
import sys
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import httpx

from .stage import say, scene, show


async def play() -> None:
    async with (
        order_service() as url,
        httpx.AsyncClient(base_url=url, timeout=60, trust_env=False) as http,
    ):
        say(f"The service that `make orders` runs is now at {url}.")
        placed = await retried_order(http)
        await scarce_stock(http)
        await pay_and_read(http, placed)


@asynccontextmanager
async def order_service() -> AsyncIterator[str]:
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "examples.orders", "--port", "0", "--quiet"),
        cwd=Path(__file__).parents[2],
        stdout=asyncio.subprocess.PIPE,
    )
    try:
        assert process.stdout
        first_line = (await process.stdout.readline()).decode()
        if not first_line:
            raise RuntimeError("the order service did not start; its error is above")
        yield first_line.split()[-1].removesuffix("/docs")
    finally:
        if process.returncode is None:
            process.terminate()
        await process.wait()


async def retried_order(http: httpx.AsyncClient) -> httpx.Response:
    scene(
        "6. A retried order is placed once",
        "Berlin has six lamps and Lyon four. A client orders seven, then sends the request again "
        "with the same Idempotency-Key, as it would after a timeout.",
    )
    for warehouse, quantity in (("berlin", 6), ("lyon", 4)):
        await http.post("/stock/lamp/restock", json={"warehouse": warehouse, "quantity": quantity})

    order = {"customer": "customer-1", "items": [{"sku": "lamp", "quantity": 7}]}
    first = await http.post("/orders", json=order, headers={"Idempotency-Key": "checkout-1"})
    again = await http.post("/orders", json=order, headers={"Idempotency-Key": "checkout-1"})
    show("POST /orders", f"{first.status_code} {first.headers['Location']}")
    show("the same again", f"{again.status_code} {again.headers['Location']}")
    lines = first.json()["lines"]
    show("its lines", ", ".join(f"{line['quantity']} from {line['warehouse']}" for line in lines))

    available = (await http.get("/stock/lamp")).json()["available"]
    show("GET /stock/lamp", available)
    assert again.json() == first.json() and sum(available.values()) == 3
    return first


async def scarce_stock(http: httpx.AsyncClient) -> None:
    scene("7. Stock is never oversold", "Twenty clients at once want one of the last three lamps.")
    order = {"customer": "customer-2", "items": [{"sku": "lamp", "quantity": 1}]}
    answers = await asyncio.gather(*(http.post("/orders", json=order) for _ in range(20)))

    placed = [answer for answer in answers if answer.status_code == 201]
    show(f"{len(placed)} clients", "201 Created")
    refusals = Counter((a.status_code, a.json()["title"]) for a in answers if a.is_error)
    for (status, title), clients in refusals.items():
        show(f"{clients} clients", f"{status} {title}", refused=True)
    assert len(placed) == 3


async def pay_and_read(http: httpx.AsyncClient, placed: httpx.Response) -> None:
    scene(
        "8. A client reads its own write, and a stale one is stopped",
        "The first client pays, and passes the position that it gets to its next read. That read "
        "comes from SQL, and waits until the payment shows there. Another tab, which still has "
        "the unpaid order's ETag, tries to cancel.",
    )
    url, unpaid = placed.headers["Location"], {"If-Match": placed.headers["ETag"]}
    paid = await http.post(f"{url}/pay", json={"reference": "payment-1"}, headers=unpaid)
    position = paid.headers["Natsoc-Position"]
    show("POST .../pay", f"{paid.status_code} Natsoc-Position: {position}")

    order = (await http.get(url, headers={"Natsoc-Position": position})).json()
    show("GET the order", f"{order['status']}, at version {order['version']}")

    stale = await http.post(f"{url}/cancel", headers=unpaid)
    show("POST .../cancel", f"{stale.status_code} {stale.json()['detail']}", refused=True)

    history = (await http.get(f"{url}/history")).json()
    show("GET .../history", ", ".join(event["type"] for event in history))
    assert order["status"] == "paid" and stale.status_code == 412
