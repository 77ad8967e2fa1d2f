"""The fast paths in and out, and the only use of anything private to nats-py.

nats-py spends most of a message's time on its header dict and a queue. `Client._process_msg` is
where its parser hands over raw bytes, so natsoc's own subscriptions are served from there, and all
others pass through untouched. Each subscription also has an ordinary callback, which takes over if
the hook is not as expected or is never called.

Likewise `publish` spends its time checking headers that natsoc has checked, so natsoc's messages go
straight into the client's buffer or socket, if the methods for that are as expected.
"""

import asyncio
import inspect
import logging
import math
import re
from collections.abc import Awaitable, Callable, Sequence
from functools import cache
from typing import Any

from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.errors import Error, MaxPayloadError

from natsoc._format import headers
from natsoc._format.record import Frame

Sink = Callable[[bytes, bytes, bytes, bytes | None], None]
"""Takes subject, reply subject, payload and header block. It must neither block nor raise."""

_END = b"\r\n"
_PARAMETERS = ["sid", "subject", "reply", "data", "headers"]
_TRAILER = (
    "Nats-Stream",
    "Nats-Subject",
    "Nats-Sequence",
    "Nats-Time-Stamp",
    "Nats-Num-Pending",
    "Nats-Last-Sequence",
)


def can_tap(client: Client) -> bool:
    return (
        _takes(getattr(client, "_process_msg", None), _PARAMETERS)
        and _takes(getattr(client, "_send_command", None), ["cmd"])
        and _takes(getattr(client, "_flush_pending", None), ["force_flush"])
        and hasattr(client, "__dict__")
    )


@cache
def _warn_once() -> None:
    logging.getLogger("natsoc").warning(
        "this nats-py client lacks the private methods that natsoc's fast path uses, so reads and "
        "writes are slower; upgrade natsoc, or use the nats-py release that it was tested with"
    )


def _takes(method: Any, parameters: list[str]) -> bool:
    return (
        inspect.iscoroutinefunction(method)
        and list(inspect.signature(method).parameters) == parameters
    )


class TirelessClient(Client):
    """The client of a connection that natsoc opens itself. It goes on dialling after an `-ERR`.

    nats-py closes for good on most of those, even if the cause passes, as it does after a reload
    that changes a password or lowers a limit.
    """

    refusal = ""
    """The server's last `-ERR`, until a server admits this client again."""

    async def _process_err(self, err_msg: str) -> None:
        """If the error ends the connection, the server closes it, and nats-py dials again."""
        if "permissions violation" in err_msg:  # `Denials` finds this in `last_error`.
            return await super()._process_err(err_msg)
        self.refusal = err_msg.strip("'")
        await self._error_cb(Error(f"nats: {self.refusal}"))

    async def _process_connect_init(self) -> None:
        try:
            await super()._process_connect_init()
        except Error as error:
            if quoted := re.fullmatch("nats: '(.*)'", str(error)):
                self.refusal = quoted[1].lower()
            raise
        self.refusal = ""


def last_words(client: Client) -> str:
    """Why a server has turned the client away, if one has."""
    if isinstance(client, TirelessClient):
        return client.refusal
    if client.is_closed and client.last_error:
        return str(client.last_error).removeprefix("nats: ")
    return ""


class Outlet:
    """Sends messages whose subjects, headers and sizes have been checked."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._raw = can_tap(client)

    async def put(self, frames: Sequence[Frame], reply: str) -> None:
        """Put frames into the client's buffer. This waits if the buffer is full."""
        client = self._client
        if not self._raw:
            for subject, data, lines in frames:
                await client.publish(subject, data, reply, headers.from_lines(lines) or None)
            return
        rendered = self.render(frames, reply, reply, math.inf)
        if not rendered:
            raise MaxPayloadError
        await client._send_command(rendered)

    def render(
        self, frames: Sequence[Frame], reply: str, last_reply: str, room: float
    ) -> bytes | None:
        """The frames as protocol bytes. The last gets `last_reply`, and the others `reply`.

        Returns `None` if they take more bytes than `room`, or one is over the server's limit.
        """
        parts: list[bytes] = []
        left = len(frames)
        max_payload = self._client.max_payload
        for subject, data, lines in frames:
            left -= 1
            to = reply if left else last_reply
            size = len(data)
            if lines:
                block = f"NATS/1.0\r\n{lines}\r\n".encode()
                size += len(block)
                parts += (
                    f"HPUB {subject} {to} {len(block)} {size}\r\n".encode(),
                    block,
                    data,
                    _END,
                )
            else:
                parts += (f"PUB {subject} {to} {size}\r\n".encode(), data, _END)
            room -= size
            if size > max_payload or room < 0:
                return None
        return b"".join(parts)

    @property
    def is_clear(self) -> bool:
        """Whether `write` may be used: nothing else waits for the socket, which is no WebSocket."""
        client = self._client
        if not self._raw:
            return False
        transport = getattr(client, "_transport", None)
        writer = getattr(transport, "_io_writer", None)
        if not writer or client.pending_data_size or not client.is_connected or client.is_draining:
            return False
        return not (writer.transport.is_closing() or writer.transport.get_write_buffer_size())

    def write(self, rendered: bytes) -> None:
        """Write to the socket at once. `put` and `flush` take two turns of the event loop."""
        transport: Any = self._client._transport
        transport.write(rendered)

    async def flush(self) -> None:
        """Have nats-py's own task write what was put."""
        if self._raw:
            await self._client._flush_pending()


async def subscribe(client: Client, subject: str, sink: Sink) -> Callable[[], Awaitable[None]]:
    """Send what arrives on `subject` to `sink`. Returns the way to stop."""

    async def deliver(message: Msg) -> None:
        sink(message.subject.encode(), message.reply.encode(), message.data, _block(message))

    # Limits of 0 turn off nats-py's silent dropping; natsoc bounds what it asks for instead.
    subscription = await client.subscribe(
        subject, cb=deliver, pending_msgs_limit=0, pending_bytes_limit=0
    )
    sid = getattr(subscription, "_id", None)
    tap = _Tap.on(client) if isinstance(sid, int) and can_tap(client) else None
    if tap:
        tap.sinks[sid] = sink
    else:
        _warn_once()

    async def unsubscribe() -> None:
        if tap:
            tap.remove(sid)
        await subscription.unsubscribe()

    return unsubscribe


def tasks_of(client: Client) -> "list[asyncio.Task[object]]":
    return [task for task in vars(client).values() if isinstance(task, asyncio.Task)]


def server_info(client: Client) -> dict[str, Any]:
    """How the connected server introduced itself."""
    return getattr(client, "_server_info", {})


async def end_remains(client: Client) -> None:
    """End what `close` left of a client that natsoc owns.

    Its reconnecting task can swallow the one cancellation that it gets, and then runs for ever.
    `close` also stops short of the socket if its last flush fails or stalls.
    """
    while tasks := [task for task in tasks_of(client) if task.cancel()]:
        await asyncio.wait(tasks, timeout=0.01)
    if transport := getattr(client, "_transport", None):
        transport.close()
        await transport.wait_closed()


class _Tap:
    """Stands in for one client's `_process_msg` while natsoc has subscriptions on it."""

    def __init__(self, client: Any) -> None:
        self.sinks: dict[object, Sink] = {}
        self._client = client
        self._shadowed = vars(client).get("_process_msg")
        self._original = client._process_msg
        client._process_msg = self.process

    @classmethod
    def on(cls, client: Any) -> "_Tap":
        present = getattr(client._process_msg, "__self__", None)
        return present if isinstance(present, cls) else cls(client)

    async def process(
        self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: bytes | None
    ) -> None:
        sink = self.sinks.get(sid)
        if sink is None:
            await self._original(sid, subject, reply, data, headers)
        else:
            sink(subject, reply, data, headers)

    def remove(self, sid: object) -> None:
        self.sinks.pop(sid, None)
        if not self.sinks and self._client._process_msg == self.process:
            del self._client._process_msg
            if self._shadowed:
                self._client._process_msg = self._shadowed


def _block(message: Msg) -> bytes | None:
    """Undo nats-py's parsing, which files a status among the headers."""
    if not message.headers:
        return None
    fields = {getattr(name, "value", name): value for name, value in message.headers.items()}
    if message.reply:
        return headers.render(fields)
    if "Nats-Sequence" in fields:
        trailer = {name: fields.pop(name) for name in _TRAILER if name in fields}
        return headers.render(fields | trailer)
    status = f"{fields.pop('Status', '')} {fields.pop('Description', '')}".strip()
    return headers.render(fields, status)
