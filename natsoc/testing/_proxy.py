"""A proxy that loses chosen NATS messages."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, Self
from urllib.parse import urlsplit

from natsoc.testing._frames import Framer
from natsoc.testing._ports import HOST
from natsoc.testing._relay import Direction, Relay, Sieve

_Treatment = Literal["pass", "drop", "cut"]


@dataclass
class _ArmedFault:
    direction: Direction
    containing: bytes
    action: _Treatment
    remaining: int
    fired: asyncio.Future[None] = field(default_factory=asyncio.Future)


class FaultProxy:
    """A loopback proxy in front of the server at `url`, running inside `async with`.

    A request is a message from a client (PUB, HPUB), and a reply one from the server (MSG, HMSG).
    `containing` is looked for in the whole frame: subject, reply subject, headers and payload.
    Each fault is armed by the call itself. The future that it returns need not be awaited, and
    cancelling it disarms the fault. Under TLS only `cut`, `stall` and `refuse` have an effect.
    """

    def __init__(self, url: str) -> None:
        self._target = urlsplit(url if "://" in url else f"nats://{url}")
        self._relay = Relay(self._target.hostname or HOST, self._target.port or 4222, self._sieve)
        self._faults: list[_ArmedFault] = []
        self._recordings: dict[object, list[str]] = {}

    async def __aenter__(self) -> Self:
        self._relay.resume()
        await self._relay.__aenter__()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        for fault in self._faults:
            fault.fired.cancel()
        await self._relay.__aexit__()

    @property
    def url(self) -> str:
        """The URL to give to clients. It keeps the credentials of the server's URL."""
        credentials, at, _ = self._target.netloc.rpartition("@")
        return f"{self._target.scheme}://{credentials}{at}{HOST}:{self._relay.port}"

    def drop_reply(
        self, containing: bytes | str = b"", *, count: int = 1, cut: bool = False
    ) -> asyncio.Future[None]:
        """Lose the next `count` matching replies; with `cut`, close each one's link as well."""
        return self._arm("replies", containing, "cut" if cut else "drop", count)

    def drop_request(
        self, containing: bytes | str = b"", *, count: int = 1, cut: bool = False
    ) -> asyncio.Future[None]:
        """Lose the next `count` matching requests; with `cut`, close each one's link as well."""
        return self._arm("requests", containing, "cut" if cut else "drop", count)

    def wait_for_request(self, containing: bytes | str = b"") -> asyncio.Future[None]:
        """A future that is done when the next matching request reaches the proxy.

        A request that is then held or dropped counts too.
        """
        return self._arm("requests", containing, "pass", 1)

    def cut(self) -> None:
        """Close the present links, losing the bytes that they hold. New links are admitted."""
        self._relay.cut()

    def stall(self, *, requests: bool = True, replies: bool = True) -> None:
        """Hold all bytes in these directions, on new links too, until `resume`.

        Once a link holds 4 MiB, the proxy stops reading from it.
        """
        if requests:
            self._relay.stalled.add("requests")
        if replies:
            self._relay.stalled.add("replies")

    def refuse(self) -> None:
        """Close the present links, and turn new ones away until `resume`."""
        self._relay.refuse()

    def resume(self) -> None:
        """End `stall` and `refuse`, delivering what was held."""
        self._relay.resume()

    @contextmanager
    def record(self) -> Iterator[list[str]]:
        """List the subjects of the requests that reach the proxy during the block, in order."""
        token = object()
        self._recordings[token] = []
        try:
            yield self._recordings[token]
        finally:
            del self._recordings[token]

    def _arm(
        self, direction: Direction, containing: bytes | str, action: _Treatment, count: int
    ) -> asyncio.Future[None]:
        if count < 1:
            raise ValueError(f"count must be at least 1, not {count}")
        text = containing.encode() if isinstance(containing, str) else containing
        fault = _ArmedFault(direction, text, action, count)
        self._faults = [armed for armed in self._faults if not armed.fired.done()]
        self._faults.append(fault)
        return fault.fired

    def _sieve(self, direction: Direction) -> Sieve:
        framer = Framer()

        def sieve(data: bytes) -> tuple[bytes, bool]:
            passed: list[bytes] = []
            for frame, subject in framer.feed(data):
                action = "pass" if subject is None else self._judge(direction, subject, frame)
                if action == "cut":
                    return b"".join(passed), True
                if action == "pass":
                    passed.append(frame)
            return b"".join(passed), False

        return sieve

    def _judge(self, direction: Direction, subject: str, frame: bytes) -> _Treatment:
        if direction == "requests":
            for recording in self._recordings.values():
                recording.append(subject)
        action: _Treatment = "pass"
        for fault in self._faults:
            if fault.direction != direction or fault.fired.done() or fault.containing not in frame:
                continue
            if fault.action != "pass":
                if action != "pass":
                    continue  # a message is lost once: this fault waits for the next
                action = fault.action
            fault.remaining -= 1
            if not fault.remaining:
                fault.fired.set_result(None)
        return action
