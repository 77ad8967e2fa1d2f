"""What an operator has a running worker do from the command line: a reset, or a relocation.

Any message can be lost, and the work can take long. So the operator repeats an order, under one id,
until the worker says how it has ended. The worker carries each id out once.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from pydantic import BaseModel, ValidationError

from natsoc._log.session import Session

OrderKind = Literal["reset", "relocate"]
Actions = Mapping[OrderKind, Callable[[], Awaitable[None]]]


class Order(BaseModel):
    id: str
    worker: str


class OrderReply(BaseModel):
    is_done: bool
    error: str | None = None


@dataclass(slots=True)
class Orders:
    """Carries out the orders that one run is given."""

    session: Session
    worker: str
    actions: Actions
    describe: Callable[[Exception], str]
    _tasks: "dict[str, asyncio.Task[str | None]]" = field(default_factory=dict)  # by id

    def answer(self, action: OrderKind, data: bytes) -> bytes:
        """Start a new order, and reply how it stands. An order to another worker is ignored."""
        try:
            order = Order.model_validate_json(data)
        except ValidationError:
            return b""
        if order.worker != self.worker:
            return b""
        if order.id not in self._tasks:
            work = self._carry_out(action)
            self._tasks[order.id] = self.session.connection.start_task(work, f"natsoc {action}")
        task = self._tasks[order.id]
        if task.cancelled():
            return b""
        error = task.result() if task.done() else None
        return OrderReply(is_done=task.done(), error=error).model_dump_json().encode()

    async def _carry_out(self, action: OrderKind) -> str | None:
        try:
            await self.actions[action]()
        except Exception as error:
            return self.describe(error)
        return None
