"""The connection under a log: borrowed from the caller, or opened from a URL and owned."""

import asyncio
import logging
import re
from collections import UserString
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from nats.aio.client import Client

from natsoc._errors import InvalidInput, Unavailable
from natsoc._tasks import clean_up
from natsoc._wire.budget import shared_budget
from natsoc._wire.connection import Connection
from natsoc._wire.tap import TirelessClient, end_remains, tasks_of

Target = Client | str | Sequence[str]

# nats-py's own defaults give up after 60 attempts, and take minutes to notice a dead socket.
_OPTIONS = {
    "name": "natsoc",
    "max_reconnect_attempts": -1,
    "reconnect_time_wait": 0.1,
    "ping_interval": 5,
}
REFUSAL = re.compile("authorization|authentication|certificate|secure connection", re.IGNORECASE)
"""Finds the errors of a connection that dialling again will not cure."""
SEED = r"\bSU[A-Z2-7]{56}\b"
_logger = logging.getLogger("natsoc")


@asynccontextmanager
async def open_connection(
    target: Target, timeout: float, options: Mapping[str, Any]
) -> AsyncIterator[Connection]:
    async with AsyncExitStack() as stack:
        if isinstance(target, Client):
            if options:
                raise InvalidInput("connection options go with a URL, not with a connected client")
            if not (target.is_connected or target.is_reconnecting):
                raise Unavailable("the NATS client is not connected; await its connect() first")
            if any(task.get_loop() is not asyncio.get_running_loop() for task in tasks_of(target)):
                raise InvalidInput(
                    "the NATS client was connected in another event loop, or before a fork; "
                    "connect one here"
                )
            client = target
        else:
            urls = _urls(target)
            client = TirelessClient()
            _check_credentials(options.get("user_credentials"))
            stack.push_async_callback(lambda: clean_up(end_remains(client)))
            stack.push_async_callback(lambda: clean_up(client.close()))
            await _dial(client, urls, timeout, options)
        connection = Connection(client, timeout, stack.enter_context(shared_budget(client)))
        stack.push_async_callback(connection.close)
        await connection.open()
        yield connection


def redact(text: str) -> str:
    """Hide the user, password or token of every URL in `text`."""
    return re.sub(r"^(\w+://)?.*@", r"\1***@", text, flags=re.DOTALL)


def _urls(target: object) -> list[str]:
    # A comma before a later "@" is part of a password, unless a new URL plainly starts there.
    urls: Any = re.split(r",\s*(?=\w+://|[^@]*$)", target) if isinstance(target, str) else target
    is_list = isinstance(urls, Sequence) and all(isinstance(url, str) and url for url in urls)
    if not is_list or not urls:
        raise InvalidInput("connect takes a connected nats-py client, or a URL such as nats://host")
    return [url if "://" in url else f"nats://{url}" for url in map(str.strip, urls)]


def _check_credentials(source: object) -> None:
    """nats-py looks for the JWT in a loop that never ends without one, blocking the event loop."""
    if not isinstance(source, str | Path | UserString):
        return
    if isinstance(source, UserString):
        name = "user_credentials"
        text = source.data
    else:
        name = f"the credentials file {source}"
        try:
            text = Path(source).read_text(errors="replace")
        except OSError as error:  # The path is not quoted: it may be the secret itself.
            raise InvalidInput(f"cannot read user_credentials: {error.strerror}") from None
    if "BEGIN NATS USER JWT" not in text or not re.search(rf"USER NKEY SEED-+\s+{SEED}", text):
        raise InvalidInput(f"{name} lacks a user's JWT and seed; give a .creds file")


def _split_login(urls: list[str]) -> tuple[list[str], dict[str, str]]:
    """The URLs without their login, and that login as options, if it is percent-encoded.

    nats-py, unlike other clients, sends a URL's credentials without decoding them.
    """
    logins = {urlsplit(url).netloc.rpartition("@")[0] for url in urls} - {""}
    if len(logins) != 1:
        return urls, {}
    (login,) = logins
    if "%" not in login:
        return urls, {}
    user, colon, password = map(unquote, login.partition(":"))
    bare = [url.replace(f"{login}@", "", 1) for url in urls]
    if colon:
        return bare, {"user": user, "password": password}
    return bare, {"token": user}


async def _dial(
    client: Client, urls: list[str], timeout: float, options: Mapping[str, Any]
) -> None:
    """Connect within `timeout`, and give up at once if a server refuses the client."""
    latest: Exception | None = None
    refused = asyncio.Event()

    async def on_error(error: Exception) -> None:
        nonlocal latest
        _logger.debug("connection error: %r", error)
        if not refused.is_set():
            latest = error
        if REFUSAL.search(str(error)):
            refused.set()

    async def connect() -> None:
        # With endless reconnects nats-py also repeats a first connection without end.
        servers, login = _split_login(urls)
        settings: dict[str, Any] = {**_OPTIONS, "error_cb": on_error, **login, **options}
        dialling = asyncio.ensure_future(
            client.connect(servers[0] if len(servers) == 1 else servers, **settings)
        )
        tasks = [dialling, asyncio.ensure_future(refused.wait())]
        try:
            await asyncio.wait(tasks, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
            if not dialling.done() or dialling.cancelled():
                raise TimeoutError
            dialling.result()
        finally:
            # nats-py can swallow a cancellation, and would then connect after it was closed.
            await clean_up(_cancel_until_done(tasks))

    where = ", ".join(map(redact, urls))
    try:
        await connect()
    except Exception as error:
        if latest or isinstance(error, OSError):
            cause = str(latest or error) or "no answer"
            if "secure connection" in cause:
                cause += "; the client and the server must both use TLS, or neither"
            raise Unavailable(f"cannot connect to {where}: {cause}") from None
        # The parser's own words may quote a piece of the password.
        cause = str(error) if isinstance(error, TypeError | ImportError) else "check the URL"
        raise InvalidInput(f"cannot connect to {where}: {cause}") from None


async def _cancel_until_done(tasks: "Sequence[asyncio.Future[Any]]") -> None:
    while running := [task for task in tasks if task.cancel()]:
        await asyncio.wait(running, timeout=0.01)
    await asyncio.gather(*tasks, return_exceptions=True)
