"""Act two: the order service of examples/orders, as its HTTP clients see it."""

import asyncio
import os
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import datetime
from pathlib import Path

import httpx

from .stage import say, scene, show

SHOPPERS = 300
AT_ONCE = 30
CONSOLES = 100
SHORT_DEADLINE = 2


async def play() -> None:
    async with order_service() as http:
        say(f"The service that `make orders` runs is now at {http.base_url}.")
        placed = await retried_order(http)
        await pay_and_read(http, placed)
        await flash_sale(http)
    async with order_service(pay_within=SHORT_DEADLINE) as http:
        await expiry(http)


@asynccontextmanager
async def order_service(pay_within: int = 900) -> AsyncIterator[httpx.AsyncClient]:
    """Run the service as a process of its own, and give a client of it."""
    environment = {
        name: text for name, text in os.environ.items() if not name.startswith("ORDERS_")
    }
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "examples.orders", "--port", "0", "--quiet"),
        cwd=Path(__file__).parents[2],
        env=environment | {"ORDERS_PAY_WITHIN": str(pay_within)},
        stdout=asyncio.subprocess.PIPE,
    )
    try:
        assert process.stdout
        first_line = (await process.stdout.readline()).decode()
        if not first_line:
            raise RuntimeError("the order service did not start; its error is above")
        url = first_line.split()[-1].removesuffix("/docs")
        async with httpx.AsyncClient(base_url=url, timeout=60, trust_env=False) as http:
            yield http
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


async def pay_and_read(http: httpx.AsyncClient, placed: httpx.Response) -> None:
    scene(
        "7. A client reads its own write, and a stale one is stopped",
        "The first client pays, and passes the position that it gets to its next read. That read "
        "comes from SQL, and waits until the payment shows there. Another tab, which still has "
        "the unpaid order's ETag, tries to cancel.",
    )
    url = placed.headers["Location"]
    unpaid = {"If-Match": placed.headers["ETag"]}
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


async def flash_sale(http: httpx.AsyncClient) -> None:
    scene(
        "8. A flash sale sells each item once",
        f"{SHOPPERS} shoppers, {AT_ONCE} at a time, each want one of {CONSOLES} consoles. Every "
        "order changes the same product. natsoc decides them in turn and stores them in batches, "
        "so none has to retry, and none is sold what is not there.",
    )
    await http.post("/stock/console/restock", json={"warehouse": "lyon", "quantity": CONSOLES})
    items = [{"sku": "console", "quantity": 1}]
    queue = iter(range(SHOPPERS))
    answers: Counter[tuple[int, str]] = Counter()

    async def buy() -> None:
        for number in queue:
            answer = await http.post("/orders", json={"customer": f"fan-{number}", "items": items})
            answers[answer.status_code, answer.json().get("title", "Created")] += 1

    began = time.monotonic()
    await asyncio.gather(*(buy() for _ in range(AT_ONCE)))
    show("all answered in", f"{time.monotonic() - began:.1f} s")
    for (status, title), shoppers in sorted(answers.items()):
        show(f"{shoppers} shoppers", f"{status} {title}", refused=status != 201)

    available = (await http.get("/stock/console")).json()["available"]
    show("GET /stock/console", available)
    assert answers == {(201, "Created"): CONSOLES, (409, "Out of stock"): SHOPPERS - CONSOLES}
    assert available == {"lyon": 0}


async def expiry(http: httpx.AsyncClient) -> None:
    scene(
        "9. An unpaid order expires",
        f"Another shop allows {SHORT_DEADLINE} seconds to pay. A client orders its last desk, and "
        "hesitates. A timer expires the order, and releases the desk in the same commit.",
    )
    await http.post("/stock/desk/restock", json={"warehouse": "lyon", "quantity": 1})
    order = {"customer": "customer-2", "items": [{"sku": "desk", "quantity": 1}]}
    placed = await http.post("/orders", json=order)
    url = placed.headers["Location"]
    pay_by = datetime.fromisoformat(placed.json()["pay_by"])
    show("POST /orders", f"{placed.status_code}, to be paid by {pay_by:%H:%M:%S} UTC")
    show("GET /stock/desk", (await http.get("/stock/desk")).json()["available"])

    async with asyncio.timeout(30):
        while True:
            history = (await http.get(f"{url}/history")).json()
            if len(history) > 1:
                break
            await asyncio.sleep(0.1)
    late = (datetime.fromisoformat(history[-1]["time"]) - pay_by).total_seconds()
    show("GET .../history", f"{history[-1]['type']}, {late * 1000:.0f} ms after the deadline")
    available = (await http.get("/stock/desk")).json()["available"]
    show("GET /stock/desk", available)

    paid = await http.post(f"{url}/pay", json={"reference": "payment-2"})
    show("POST .../pay", f"{paid.status_code} {paid.json()['detail']}", refused=True)
    assert history[-1]["type"] == "Expired" and available == {"lyon": 1} and paid.status_code == 409
