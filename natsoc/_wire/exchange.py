"""Messages on their way to the server, and their replies."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from natsoc._format.record import Frame


@dataclass(slots=True, eq=False)
class Exchange:
    """It is done once its replies are in, or are given up on. A late one is still taken."""

    frames: Sequence[Frame]
    expires: float
    max_silence: float
    """After so many seconds with no reply, the request or its reply counts as lost."""
    cost: int = 0
    """The bytes that the replies can take, but for one message of unknown size."""
    unknown_cost: int = 0
    """The most bytes that this one message can take."""
    reconnects: int | None = None
    """If set, it is not sent once the client's count of reconnects is another."""
    on_end: Callable[[Any], None] | None = None
    """Called with it when it is done, and again for a late reply. This must not raise."""
    replies: list[tuple[bytes, bytes | None]] = field(default_factory=list)
    sent: int = 0
    """Its place in the order of sending; 0 until its last frame has left."""
    sent_at: float = 0.0
    repeated: bool = False
    """Whether it was sent again, or was answered twice while it was in `Connection.watched`."""
    resent_as: "Exchange | None" = None
    """The same request, which a late reply to this one answers too."""
    paid: int = 0
    """What it has taken from the budget."""
    replies_at_last_tick: int = 0
    silence: float = 0.0
    done: "asyncio.Future[None]" = field(init=False)
    request: Frame = field(init=False)
    reply_subject: bytes = b""
    asks_each: ClassVar[bool] = False
    """Whether every frame has a reply subject, or only the last."""
    is_prompt: ClassVar[bool] = True
    """Whether it is answered as soon as can be, and so shows how slow the server is."""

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
