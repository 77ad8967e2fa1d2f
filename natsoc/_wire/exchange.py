"""Messages on their way to the server, and their replies."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from natsoc._format.record import Frame


@dataclass(slots=True, eq=False)
class Exchange:
    """A request of one or more messages, and its replies.

    It is `done` once the replies are in, or are given up on. A late reply is still taken.
    """

    frames: Sequence[Frame]
    expires: float
    max_silence: float
    """After this many seconds with no reply, the request or its reply counts as lost. With 0, no
    reply is asked for."""
    cost: int = 0
    """The most bytes that the replies can take, apart from one message of unknown size."""
    unknown_cost: int = 0
    """The most bytes that the message of unknown size can take."""
    reconnects: int | None = None
    """If set, the exchange is sent only while the client's count of reconnects is still this."""
    on_end: Callable[[Any], None] | None = None
    """Called with the exchange when it is done, and again after a late reply. It must not raise."""
    replies: list[tuple[bytes, bytes | None]] = field(default_factory=list)
    sent: int = 0
    """Its place in the order of sending; 0 until its last frame has left."""
    sent_at: float = 0.0
    repeated: bool = False
    """Whether it was sent again, or was answered twice while it was in `Connection.watched`."""
    resent_as: "Exchange | None" = None
    """The exchange that repeated this request. A late reply to this one answers that too."""
    paid: int = 0
    """The bytes that it has taken from the connection's budget."""
    replies_at_last_tick: int = 0
    silence: float = 0.0
    done: "asyncio.Future[None]" = field(init=False)
    request: Frame = field(init=False)
    reply_subject: bytes = b""
    asks_each: ClassVar[bool] = False
    """Whether every frame has a reply subject, or only the last."""
    is_prompt: ClassVar[bool] = True
    """Whether the server answers as soon as it can, so that the wait shows how slow it is."""

    def part(self, start: int, stop: int) -> Sequence[Frame]:
        """Some of the frames, as they are to be sent."""
        return self.frames[start:stop]

    def take(self, data: bytes, block: bytes | None) -> bool:
        """Keep a reply, and say whether it was the last."""
        self.replies.append((data, block))
        return not self.asks_each or len(self.replies) == len(self.frames)


class Wait(Exchange):
    """A request that the server holds on purpose."""

    __slots__ = ()
    is_prompt = False


class Survey(Wait):
    """A request that any number of subscribers may answer."""

    __slots__ = ()

    def take(self, data: bytes, block: bytes | None) -> bool:
        self.replies.append((data, block))
        return not data  # no responders
