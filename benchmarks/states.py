"""What the size of a state costs a command.

Each command replaces the oldest of an order's lines, so the state keeps its size.
"""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial

from benchmarks.orders import Added, Order, next_line
from benchmarks.race import NATSOC, Contender, Result, race
from benchmarks.setting import Setting, new_store
from benchmarks.versus_postgres import Command, messages_in, new_id, time_writers
from natsoc import Repository

LINES = 100


@dataclass(frozen=True, slots=True)
class Line:
    sku: str
    cents: int


@dataclass(frozen=True, slots=True)
class Cart:
    lines: tuple[Line, ...]
    changes: int = 0


def cart_of(size: int) -> Cart:
    return Cart(tuple(Line(f"sku-{n}", n) for n in range(size)))


def evolve(cart: Cart, event: Added) -> Cart:
    lines = (*cart.lines, Line(event.sku, event.cents))
    return Cart(lines[1:], cart.changes + 1)


async def states(setting: Setting) -> AsyncIterator[Result]:
    def writer(carts: Repository[Cart, Added]) -> Command:
        id = new_id()
        return lambda _: carts.execute(id, lambda cart: next_line(Order(cart.changes)))

    async with new_store(setting.url) as store:
        stored = partial(messages_in, store.log)
        contenders: dict[str, Contender] = {}
        for name, size in (NATSOC, LINES), ("a state of no lines", 0):
            carts = Repository(store, initial=partial(cart_of, size), evolve=evolve)
            seconds = setting.sizes.seconds
            contenders[name] = partial(time_writers, partial(writer, carts), seconds, stored)
        costs = await race(contenders, setting.sizes.rounds)
    yield Result(f"Commands on a frozen state of {LINES} lines; 1 process", costs, at_least=0.8)
