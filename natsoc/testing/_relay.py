"""A TCP relay whose links can be cut, stalled and refused."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable
from typing import Literal, Self, cast

import anyio

from natsoc.testing._ports import HOST

Direction = Literal["requests", "replies"]
Sieve = Callable[[bytes], tuple[bytes, bool]]
"""Takes the bytes that arrived. Returns those to pass on, and whether to cut the link then."""

_MOST_HELD = 4 * 1024 * 1024


def _no_sieve(direction: Direction) -> Sieve:
    return lambda data: (data, False)


class Relay:
    """Runs on event loop callbacks alone, so it may be entered and left in different tasks."""

    port: int

    def __init__(
        self, host: str, port: int, make_sieve: Callable[[Direction], Sieve] = _no_sieve
    ) -> None:
        self.target = (host, port)
        self.make_sieve = make_sieve
        self.stalled: set[Direction] = set()
        self._refusing = False
        self._links: set[_Link] = set()

    async def __aenter__(self) -> Self:
        # asyncio's own server leaks a socket that it has accepted just before it is closed.
        self._listener = socket.create_server((HOST, 0), backlog=1024)
        self._listener.setblocking(False)
        self.port = self._listener.getsockname()[1]
        asyncio.get_running_loop().add_reader(self._listener.fileno(), self._accept)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        asyncio.get_running_loop().remove_reader(self._listener.fileno())
        self._listener.close()
        self.cut()
        if self._links:
            with anyio.CancelScope(shield=True):
                await asyncio.wait([link.closed for link in self._links])

    def cut(self) -> None:
        for link in list(self._links):
            link.cut()

    def refuse(self) -> None:
        self._refusing = True
        self.cut()

    def resume(self) -> None:
        self._refusing = False
        self.stalled.clear()
        for link in list(self._links):
            link.flow()

    def _accept(self) -> None:
        try:
            client, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        if self._refusing:
            client.close()
            return
        link = _Link(self, client)
        self._links.add(link)
        link.closed.add_done_callback(lambda _: self._links.discard(link))


class _Link:
    """A client's connection, and the one made to the target for it."""

    def __init__(self, relay: Relay, client: socket.socket) -> None:
        self.relay = relay
        self.is_cut = False
        self.closed: asyncio.Future[None] = asyncio.Future()
        self._socket = client
        self._client = _Socket(self, "requests")
        self._target = _Socket(self, "replies")
        self._opening = asyncio.create_task(self._open())
        self._opening.add_done_callback(self._opened)

    def flow(self) -> None:
        self._client.pass_to(self._target)
        self._target.pass_to(self._client)
        connected = self._client.transport or self._target.transport
        if self._opening.done() and not connected and not self.closed.done():
            self.closed.set_result(None)

    def cut(self) -> None:
        self.is_cut = True
        self._opening.cancel()
        for end in (self._client, self._target):
            if end.transport:
                end.transport.abort()

    async def _open(self) -> None:
        loop = asyncio.get_running_loop()
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await loop.connect_accepted_socket(lambda: self._client, self._socket)
        await loop.create_connection(lambda: self._target, *self.relay.target)

    def _opened(self, opening: asyncio.Task[None]) -> None:
        if opening.cancelled() or opening.exception():
            self.cut()
            if not self._client.transport:
                self._socket.close()
        self.flow()


class _Socket(asyncio.Protocol):
    """One connection of a link, with what has arrived on it and not been passed on."""

    def __init__(self, link: _Link, direction: Direction) -> None:
        self.transport: asyncio.Transport | None = None
        self._link = link
        self._direction = direction
        self._sieve = link.relay.make_sieve(direction)
        self._held = bytearray()
        self._ended = False
        self._congested = False

    def pass_to(self, other: _Socket) -> None:
        stalled = self._direction in self._link.relay.stalled
        if other._ended:
            self._held.clear()
        elif other.transport and not other.transport.is_closing() and not stalled:
            data = self._held
            self._held = bytearray()
            other.transport.write(data)
            if self._ended:
                other.transport.close()
        if self.transport and not self.transport.is_closing():
            if other._congested or len(self._held) > _MOST_HELD:
                self.transport.pause_reading()
            else:
                self.transport.resume_reading()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        if self._link.is_cut:
            self.transport.abort()

    def data_received(self, data: bytes) -> None:
        data, cut = self._sieve(data)
        self._held += data
        self._link.flow()
        if cut:
            self._link.cut()

    def connection_lost(self, exc: Exception | None) -> None:
        self.transport = None
        self._ended = True
        self._congested = False
        self._link.flow()

    def pause_writing(self) -> None:
        self._congested = True

    def resume_writing(self) -> None:
        self._congested = False
        # Closing a transport from inside this callback makes asyncio close it twice.
        asyncio.get_running_loop().call_soon(self._link.flow)
