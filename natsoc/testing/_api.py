"""The few questions that the testing kit asks a server, each over a connection of its own."""

import asyncio
import json
from typing import Any

from natsoc._errors import Unavailable
from natsoc._tasks import run_with_timeout
from natsoc._time import Deadline
from natsoc._wire.api import NO_STREAM
from natsoc._wire.connection import TICK, Connection
from natsoc._wire.denials import Denied
from natsoc._wire.dial import REFUSAL, open_connection
from natsoc._wire.exchange import Exchange
from natsoc.testing._ports import HOST
from natsoc.testing._waiting import until

_TIMEOUT = 2.0


class NeedsCredentials(RuntimeError):
    """The server wants credentials, permissions or a certificate that the URL does not give."""


async def monitor(port: int, path: str) -> dict[str, Any]:
    """Read a page of the monitoring port, which works whatever the clients' auth and TLS."""

    async def get() -> bytes:
        reader, writer = await asyncio.open_connection(HOST, port)
        try:
            writer.write(f"GET {path} HTTP/1.0\r\n\r\n".encode())
            return await reader.read()
        finally:
            writer.transport.abort()

    response = await run_with_timeout(get(), _TIMEOUT)
    body = response.partition(b"\r\n\r\n")[2]
    try:
        page: dict[str, Any] = json.loads(body)
    except ValueError:
        raise EOFError(f"{path} answered {body[:80]!r}") from None
    return page


async def jetstream(url: str, operation: str, body: object = None) -> dict[str, Any]:
    """Make one request of the JetStream API, and return its reply, error or not.

    If there is no reply this raises `ConnectionError`, which `until` takes for "not yet".
    """
    payload = b"" if body is None else json.dumps(body).encode()
    try:
        async with open_connection(url, _TIMEOUT, {}) as connection:
            data = await _ask(connection, f"$JS.API.{operation}", payload)
    except Unavailable as error:
        if isinstance(error, Denied) or REFUSAL.search(str(error)):
            raise NeedsCredentials(f"cannot ask for {operation}: {error}") from None
        raise ConnectionError(str(error)) from None
    if not data:
        raise ConnectionError(f"nothing answers {operation}")
    reply: dict[str, Any] = json.loads(data)
    return reply


async def _ask(connection: Connection, subject: str, payload: bytes) -> bytes:
    """The reply's payload, or empty bytes. Raises `Denied` as soon as the server denies it."""
    request = Exchange([(subject, payload, "")], Deadline.after(_TIMEOUT).at, _TIMEOUT)
    done = connection.submit(request)
    while not done.done():
        await asyncio.wait([done], timeout=TICK)
        connection.check_permitted(subject)
    return request.replies[0][0] if request.replies else b""


async def delete_stream(url: str, stream: str) -> None:
    reply: dict[str, Any] = {}

    async def gone() -> bool:
        nonlocal reply
        reply = await jetstream(url, f"STREAM.DELETE.{stream}")
        return "error" not in reply or reply["error"].get("err_code") == NO_STREAM

    await until(gone, lambda: f"stream {stream} is not deleted: {reply.get('error', 'no answer')}")
