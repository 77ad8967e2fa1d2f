"""What the runner itself costs: catching up in memory, with a handler that does nothing.

Costs are the process's CPU time, since the server shares the cores. The baseline is a `replay` of
the same events, each decoded by pydantic. The bare loop adds what any projection has to do: it
checks for gaps, finds each event's commit, aggregate, type, revision and version, and awaits the
handler with a `Recorded` and a context. It has no schedule, and so no retries or parking.
"""

from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from time import process_time
from typing import Any

from benchmarks.orders import Added
from benchmarks.race import NATSOC, Contender, Result, check, race
from benchmarks.setting import Setting, run_to_the_head
from natsoc import EventStore, Projection, Recorded
from natsoc._domain.context import NO_CONTEXT, current_context, handling
from natsoc._format.commits import stands_alone
from natsoc._format.events import stored_version
from natsoc._format.ids import unescape


async def in_memory(setting: Setting) -> AsyncIterator[Result]:
    events = setting.sizes.small
    store = await setting.filled(events)
    ways = {NATSOC: _natsoc, "a decoded `replay`": _replay, "the bare loop": _bare}
    contenders: dict[str, Contender] = {
        name: partial(_time, way, store, events) for name, way in ways.items()
    }
    costs = await race(contenders, setting.sizes.rounds)
    yield Result(f"Catching up in memory on {events:,} events", costs, "µs", at_most=1.6)


async def _time(
    way: Callable[[EventStore[Added]], Awaitable[int]], store: EventStore[Added], events: int
) -> float:
    began = process_time()
    check(await way(store), events)
    return (process_time() - began) / events


async def _natsoc(store: EventStore[Added]) -> int:
    count = 0

    async def handle(event: Recorded[Added], _: None) -> None:
        nonlocal count
        count += 1

    await run_to_the_head(Projection("nothing", [store], handle))
    return count


async def _replay(store: EventStore[Added]) -> int:
    count = 0
    async for record in store.log.replay():
        Added.model_validate_json(record.data)
        count += 1
    return count


async def _bare(store: EventStore[Added]) -> int:
    count = 0

    async def handle(event: Recorded[Any], _: None) -> None:
        nonlocal count
        count += 1

    codec = store._codec
    layout = codec.layout
    async for record in store.log.replay():
        is_next = record.sequence == count + 1 and stands_alone(record)
        if is_next and (match := layout.find_id(record.subject)) and (data := codec.decode(record)):
            id = unescape(match[1])
            event = Recorded(record, data, codec.store, id, stored_version(record))
            current_context.set(handling(event))
            await handle(event, None)
    current_context.set(NO_CONTEXT)
    return count
