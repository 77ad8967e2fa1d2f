"""The few questions that the kit asks a server, over connections of its own."""

import asyncio
import json
import os
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

from natsoc.testing._ports import HOST
from natsoc.testing._waiting import until

NO_SUCH_STREAM = 10059
_TIMEOUT = 2.0


class NeedsCredentials(RuntimeError):
    """The server wants credentials or a certificate that the URL does not give."""


def parse_url(url: str) -> SplitResult:
    return urlsplit(url if "://" in url else f"nats://{url}")


async def monitor(port: int, path: str) -> dict[str, Any]:
    """Read a page of the monitoring port, which works whatever the clients' auth and TLS."""
    async with _connect(HOST, port) as (reader, writer):
        writer.write(f"GET {path} HTTP/1.0\r\n\r\n".encode())
        body = (await reader.read()).partition(b"\r\n\r\n")[2]
    try:
        page: dict[str, Any] = json.loads(body)
    except ValueError:
        raise EOFError(f"{path} answered {body[:80]!r}") from None
    return page


async def jetstream(url: str, operation: str, body: object = None) -> dict[str, Any]:
    """Make one request of the JetStream API, and return its reply, error or not."""
    address = parse_url(url)
    payload = b"" if body is None else json.dumps(body).encode()
    inbox = f"_INBOX.{os.urandom(8).hex()}"
    async with _connect(address.hostname or HOST, address.port or 4222) as (reader, writer):
        info = json.loads((await reader.readuntil(b"\r\n")).removeprefix(b"INFO"))
        if info.get("tls_required"):
            try:
                await writer.start_tls(
                    ssl.create_default_context(), server_hostname=address.hostname
                )
            except ssl.SSLError as error:
                raise NeedsCredentials(f"cannot ask for {operation}: {error}") from None
        writer.write(
            f"CONNECT {json.dumps(_options(address))}\r\nSUB {inbox} 1\r\n"
            f"PUB $JS.API.{operation} {inbox} {len(payload)}\r\n".encode()
            + payload
            + b"\r\n"
        )
        while not (line := await reader.readuntil(b"\r\n")).startswith(b"MSG"):
            if line.startswith(b"-ERR"):
                raise NeedsCredentials(f"cannot ask for {operation}: {line[4:].decode().strip()}")
            if line.startswith(b"HMSG"):
                raise ConnectionError(f"nothing answers {operation}")
        reply: dict[str, Any] = json.loads(await reader.readexactly(int(line.split()[-1])))
        return reply


async def delete_stream(url: str, stream: str) -> None:
    reply: dict[str, Any] = {}

    async def gone() -> bool:
        nonlocal reply
        reply = await jetstream(url, f"STREAM.DELETE.{stream}")
        return "error" not in reply or reply["error"].get("err_code") == NO_SUCH_STREAM

    await until(gone, lambda: f"stream {stream} is not deleted: {reply.get('error', 'no answer')}")


def _options(address: SplitResult) -> dict[str, object]:
    options: dict[str, object] = {"verbose": False, "headers": True, "no_responders": True}
    if address.password is not None:
        options |= {"user": unquote(address.username or ""), "pass": unquote(address.password)}
    elif address.username:
        options["auth_token"] = unquote(address.username)
    return options


@asynccontextmanager
async def _connect(
    host: str, port: int
) -> AsyncIterator[tuple[asyncio.StreamReader, asyncio.StreamWriter]]:
    async with asyncio.timeout(_TIMEOUT):
        reader, writer = await asyncio.open_connection(host, port)
        try:
            yield reader, writer
        finally:
            writer.transport.abort()
