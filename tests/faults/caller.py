"""Making one call to natsoc, perhaps cancelling it, and writing down how it ended."""

import asyncio
import traceback
from collections.abc import Awaitable, Callable
from itertools import count
from random import Random

import anyio

from natsoc import NatsocError, OutcomeUnknown, Position, Unsupported
from tests.faults.bank import Overdrawn
from tests.faults.journal import Journal


class Caller:
    def __init__(self, name: str, journal: Journal, cancel_rate: float) -> None:
        self.written: Position | None = None
        """The newest position that this process was told of."""
        self._journal = journal
        self._cancel_rate = cancel_rate
        self._ids = (f"{name}.{n}" for n in count(1))

    def new_id(self) -> str:
        return next(self._ids)

    async def call(
        self, id: str, run: Callable[[], Awaitable[dict]], random: Random | None, **fields
    ) -> dict:
        """With no `random`, the call is never cancelled."""
        self._journal.write("call", id=id, **fields)
        try:
            if random and random.random() < self._cancel_rate:
                end = await _cancel_soon(run, random)
            else:
                end = {"outcome": "ok", **await run()}
        except Overdrawn as refusal:
            view = {"group": refusal.group, **refusal.state._asdict()}
            end = {"outcome": "refused", "view": view, "saw": refusal.saw}
        except OutcomeUnknown as error:
            end = {"outcome": "OutcomeUnknown", "key": error.key, "error": str(error)}
        except Unsupported as error:
            end = {"outcome": "Unsupported", "error": str(error)}
        except NatsocError as error:
            end = {"outcome": type(error).__name__, "error": str(error)}
        except BaseException:
            if asyncio.current_task().cancelling():
                raise
            end = {"outcome": "foreign", "error": traceback.format_exc()}
        if end.pop("is_no_op", False):
            end = {"outcome": "no-op", "view": end["view"]}
        if position := end.get("position"):
            self.written = max(self.written or position, position)
            end["position"] = position.sequence
        self._journal.write("end", id=id, **end)
        return end


async def _cancel_soon(run: Callable[[], Awaitable[dict]], random: Random) -> dict:
    """After anything from one turn of the loop to a second, by asyncio or by an anyio scope."""
    delay = 10 ** random.uniform(-4.5, 0)
    if random.random() < 0.5:
        with anyio.move_on_after(delay):
            return {"outcome": "ok", **await run()}
        return {"outcome": "cancelled"}
    try:
        async with asyncio.timeout(delay) as timeout:
            end = await run()
            if timeout.expired():
                raise AssertionError("the call swallowed its cancellation")
    except TimeoutError:
        if not timeout.expired():
            raise
        return {"outcome": "cancelled"}
    return {"outcome": "ok", **end}
