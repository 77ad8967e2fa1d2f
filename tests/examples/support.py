import asyncio
import os
import socket
import ssl
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import httpx

from examples.orders.app import create_app

ROOT = Path(__file__).parents[2]
MASTER_KEY = "ab" * 32
TOKEN = "0f" * 32


class Client(httpx.AsyncClient):
    """An HTTP client that knows the service's commands."""

    async def command(self, path, body=None, *, key=None, if_match=None):
        headers = {"Idempotency-Key": key, "If-Match": if_match}
        headers = {name: value for name, value in headers.items() if value is not None}
        return await self.post(path, json=body, headers=headers)

    async def restock(self, sku="lamp", warehouse="lyon", quantity=10, **headers):
        body = {"warehouse": warehouse, "quantity": quantity}
        return await self.command(f"/stock/{sku}/restock", body, **headers)

    async def place(self, items=None, customer="c1", address=None, **headers):
        items = [{"sku": sku, "quantity": n} for sku, n in (items or {"lamp": 2}).items()]
        body = {"customer": customer, "items": items}
        body |= {} if address is None else {"address": address}
        return await self.command("/orders", body, **headers)

    async def pay(self, order, reference="r1", **headers):
        return await self.command(f"{order}/pay", {"reference": reference}, **headers)

    async def ship(self, order, **headers):
        return await self.command(f"{order}/ship", {"tracking": "t1"}, **headers)

    async def cancel(self, order, **headers):
        return await self.command(f"{order}/cancel", **headers)

    async def new_order(self):
        """The URL of a placed order for two lamps, which leaves eight more in Lyon."""
        await self.restock()
        return (await self.place()).raise_for_status().headers["Location"]

    async def read(self, path, *, after=None):
        headers = {"Natsoc-Position": after.headers["Natsoc-Position"]} if after else {}
        return (await self.get(path, headers=headers)).raise_for_status().json()

    async def available(self, sku="lamp"):
        return (await self.read(f"/stock/{sku}"))["available"]


def bearer(token):
    return {"Authorization": f"Bearer {token}"} if token else {}


def caller(app, address="127.0.0.1", headers=None):
    """A client that calls `app` with no socket, and seems to come from `address`."""
    peer = None if address is None else (address, 50000)
    transport = httpx.ASGITransport(app, raise_app_exceptions=False, client=peer)
    return Client(transport=transport, base_url="http://localhost", headers=headers)


@asynccontextmanager
async def serving(settings, notifier=None):
    """A client of a copy of the service in this process, which is its `.service`."""
    app, started, done = create_app(settings, notifier), asyncio.Event(), asyncio.Event()

    async def live():  # A fixture starts and ends in different tasks, which a lifespan cannot.
        try:
            async with app.router.lifespan_context(app):
                started.set()
                await done.wait()
        finally:
            started.set()

    lifespan = asyncio.create_task(live())
    try:
        await started.wait()
        if lifespan.done():
            lifespan.result()
        async with caller(app, headers=bearer(settings.token)) as client:
            client.app = app
            client.service = app.state.service
            yield client
    finally:
        done.set()
        await lifespan


@asynccontextmanager
async def python(*arguments, cwd=ROOT, **options):
    process = await asyncio.create_subprocess_exec(sys.executable, *arguments, cwd=cwd, **options)
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.communicate()


class Unpooled(httpx.AsyncBaseTransport):
    """A connection for each request. httpx's pool is slow with hundreds of them."""

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Unused, but costly to make each time.

    async def handle_async_request(self, request):
        async with httpx.AsyncHTTPTransport(verify=self.tls) as transport:
            response = await transport.handle_async_request(request)
            await response.aread()
            return response


def client(url):
    return Client(base_url=url, timeout=100, transport=Unpooled())


@asynccontextmanager
async def copy_of_service(settings, cwd=ROOT, env=os.environ):
    given = ((name, value) for name, value in settings if value is not None)
    environment = {f"ORDERS_{name.upper()}": str(value) for name, value in given}
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        async with (
            python(
                *("-m", "uvicorn", "--factory", "examples.orders.app:create_app"),
                *("--fd", str(listener.fileno()), "--log-level", "warning"),
                pass_fds=[listener.fileno()],
                cwd=cwd,
                env=env | environment,
            ) as process,
            client(f"http://127.0.0.1:{listener.getsockname()[1]}") as http,
        ):
            listener.close()
            http.process = process
            yield http


async def syncs_each_write(monitoring_url):
    async with client(monitoring_url) as http:
        return (await http.read("/varz"))["jetstream"]["config"].get("sync_always", False)


def essence(response):
    headers = [response.headers.get(name) for name in ("ETag", "Location", "Natsoc-Position")]
    return response.status_code, headers, response.json()


def problem(response):
    """The status and the kind of a response, which must be well-formed problem details.

    The kind is the end of its `type`. natsoc's own problems have none, so theirs is the title.
    """
    assert response.headers["Content-Type"] == "application/problem+json", response.text
    body = response.json()
    assert body["status"] == response.status_code and body["title"] and body["detail"]
    if body["type"] == "about:blank":
        return response.status_code, body["title"]
    return response.status_code, body["type"].removeprefix("/problems/")
