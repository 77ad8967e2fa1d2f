"""Correlation, causation and metadata, given once for all the events of a request."""

import asyncio
from functools import partial
from typing import Annotated
from uuid import uuid4

import httpx
import pytest
from anyio import from_thread, to_thread
from fastapi import Depends, FastAPI, Header

from natsoc import ANY, InvalidInput, Projection, atomically, context
from natsoc.testing import recorded
from tests.domain.support import Deposited, deposit, deposits, on_one_node_and_three, store_on
from tests.support import running, warnings_in


def marks(event):
    return event.correlation_id, event.causation_id, event.metadata


async def last(store, id="a"):
    return (await store.read(id, last=1)).events[0]


async def test_a_context_applies_to_every_way_to_write_an_event_and_ends_with_its_block(
    accounts, log
):
    with context(correlation_id="r", metadata={"user": "Zoë"}):
        await accounts.store.append("a", deposits(1, 2), expect=0)
        await asyncio.create_task(accounts.execute("a", deposit(3)))
        await atomically(log, lambda unit: unit.execute(accounts, "a", deposit(4)))
    await accounts.execute("a", deposit(5))
    *inside, outside = (await accounts.store.read("a")).events
    assert list(map(marks, inside)) == [("r", None, {"user": "Zoë"})] * 4
    assert marks(outside) == (None, None, {}) and inside[0].headers == {}


async def test_inner_contexts_lie_over_outer_ones_and_a_calls_metadata_over_both(accounts, log):
    async def work(unit):
        with context(metadata=dict.fromkeys("bcd", "inner")):
            await unit.execute(accounts, "a", deposit(1), metadata={"d": "command"})

    with context(correlation_id="r", metadata=dict.fromkeys("abcd", "outer")):
        await atomically(log, work, metadata=dict.fromkeys("cd", "unit"))
    expected = {"a": "outer", "b": "inner", "c": "unit", "d": "command"}
    assert marks(await last(accounts.store)) == ("r", None, expected)


def test_a_cause_passes_on_its_correlation_or_else_its_id():
    event = Deposited(cents=1)
    id = uuid4()
    root = recorded(event)
    with context(correlation_id="outer"), context(caused_by=root):
        child = recorded(event)
        with context(correlation_id=id):
            renamed = recorded(event)
    with context(caused_by=child):
        grandchild = recorded(event)
    with context(caused_by=child, correlation_id="own"):
        both = recorded(event)
    assert marks(child) == (root.event_id, root.event_id, {})
    assert marks(renamed) == (str(id), root.event_id, {})
    assert marks(grandchild) == (root.event_id, child.event_id, {})
    assert marks(both) == ("own", child.event_id, {})


def test_metadata_is_taken_as_it_is_when_the_block_begins():
    metadata = {"roles": ["a"]}
    with context(metadata=metadata):
        metadata["roles"].append(object())
        assert recorded(Deposited(cents=1)).metadata == {"roles": ["a"]}


@pytest.mark.parametrize("id", [" a ", "Zoë", "50%41", "a\r\nNats-Rollup: all", "\0", "é" * 128])
async def test_any_text_is_a_correlation_id_and_stays_text(store, site, id):
    with context(correlation_id=id):
        await store.append("a", deposits(1), expect=0)
    assert (await last(store)).correlation_id == id
    assert "Nats-Rollup" not in (await site.message(1))[2]


@pytest.mark.parametrize(
    "options",
    [
        {"correlation_id": ""},
        {"correlation_id": "x" * 257},
        {"correlation_id": b"x"},
        {"caused_by": Deposited(cents=1)},
        {"caused_by": "id"},
        {"metadata": {"a": b"bytes"}},
        {"metadata": ["a"]},
    ],
    ids=str,
)
def test_a_bad_argument_is_refused_as_the_block_begins(options):
    with pytest.raises(InvalidInput, match=next(iter(options))), context(**options):
        pytest.fail("the block ran")


async def test_another_writers_huge_id_does_not_stop_what_it_causes(store, site):
    await site.foreign_deposit("a", 1, {"Natsoc-Correlation": "é" * 30_000})
    with context(caused_by=await last(store)):
        await store.append("b", deposits(1), expect=0)
    assert (await last(store, "b")).correlation_id == "é" * 256


@on_one_node_and_three
async def test_a_thousand_requests_on_one_aggregate_each_keep_their_own(accounts, log):
    async def request(n):
        with context(correlation_id=f"r{n}", caused_by=causes[n], metadata={"n": n}):
            if n % 3 == 0:
                await accounts.execute("a", deposit(n))
            elif n % 3 == 1:
                await accounts.store.append("a", deposits(n), expect=ANY)
            else:
                await atomically(log, lambda unit: unit.execute(accounts, "a", deposit(n)))

    causes = [recorded(Deposited(cents=n)) for n in range(1000)]
    await asyncio.gather(*map(request, range(1000)))
    events = (await accounts.store.read("a")).events
    expected = {n: (f"r{n}", causes[n].event_id, {"n": n}) for n in range(1000)}
    assert len(events) == 1000 and {event.data.cents: marks(event) for event in events} == expected
    batches = [record.stored_headers.get("Nats-Batch-Id") async for record in log.replay()]
    assert len(set(batches)) < 500, "the commits did not share batches"


@pytest.mark.parametrize("options", [{}, {"concurrency": 4}, {"batch_size": 5}], ids=str)
async def test_only_a_handler_of_single_events_has_a_cause_and_none_has_the_starters_context(
    store, options
):
    async def handle(given, _):
        seen["handle"] = recorded(Deposited(cents=0))
        raise ValueError

    async def on_error(*_):
        seen["on_error"] = recorded(Deposited(cents=0))
        return "skip"

    seen = {}
    view = Projection("view", [store], handle, on_error=on_error, **options)
    with context(correlation_id="request", metadata={"user": "ann"}):
        await store.append("a", deposits(1), expect=0)
        async with running(view):
            await view.caught_up()
    caused = ("request", (await last(store)).event_id, {})
    assert marks(seen["handle"]) == ((None, None, {}) if "batch_size" in options else caused)
    assert marks(seen["on_error"]) == (None, None, {})


async def test_a_copy_keeps_who_caused_what(store, log, site):
    with context(correlation_id="Zoë"):
        await store.append("a", deposits(1), expect=0)
    with context(caused_by=await last(store)):
        await store.append("a", deposits(2), expect=1)
    records = [record async for record in log.replay()]
    await site.api("STREAM.DELETE")
    copy = await site.log()
    await copy.ingest(records)
    first, second = (await store_on(copy).read("a")).events
    assert (marks(first), marks(second)) == (("Zoë", None, {}), ("Zoë", first.event_id, {}))


def with_middleware(app):
    @app.middleware("http")
    async def correlate(request, call_next):
        with context(correlation_id=request.headers["x-request-id"]):
            return await call_next(request)


def with_dependency(app):
    async def correlate(x_request_id: Annotated[str, Header()]):
        with context(correlation_id=x_request_id):
            yield

    app.router.dependencies.append(Depends(correlate))


def with_sync_dependency(app):
    def correlate(x_request_id: Annotated[str, Header()]):
        with context(correlation_id=x_request_id):
            yield

    app.router.dependencies.append(Depends(correlate))


async def serve(accounts, set_up, count):
    app = FastAPI()
    set_up(app)

    @app.post("/{n}")
    async def post(n: int):
        await accounts.execute("a", deposit(n))

    transport = httpx.ASGITransport(app)
    async with httpx.AsyncClient(transport=transport, base_url="http://shop") as client:
        posts = (client.post(f"/{n}", headers={"X-Request-Id": f"r{n}"}) for n in range(count))
        assert all(response.is_success for response in await asyncio.gather(*posts))
    return {e.data.cents: e.correlation_id for e in (await accounts.store.read("a")).events}


@pytest.mark.parametrize("set_up", [with_middleware, with_dependency])
async def test_fastapi_sets_the_context_with_one_block(accounts, set_up, caplog):
    assert await serve(accounts, set_up, 50) == {n: f"r{n}" for n in range(50)}
    assert warnings_in(caplog) == []


async def test_a_dependency_that_fastapi_runs_in_a_thread_is_refused(accounts):
    with pytest.raises(InvalidInput, match="make the dependency `async def`"):
        await serve(accounts, with_sync_dependency, 1)
    assert (await accounts.load("a")).version == 0


def nested(depth):
    value = "core"
    for level in range(depth - 1):
        value = [value] if level % 2 else {"in": value}
    return {"deep": value}


@pytest.mark.parametrize("depth", [200, 201, 600, 5000])
@pytest.mark.parametrize("by_context", [False, True])
async def test_deep_metadata_reads_back_or_is_refused(store, depth, by_context):
    async def write():
        with context(metadata=nested(depth) if by_context else None):
            await store.append(
                "a", deposits(1), expect=0, metadata=None if by_context else nested(depth)
            )

    if depth == 200:
        await write()
        assert (await last(store)).metadata == nested(depth)
    else:
        with pytest.raises(InvalidInput, match="metadata"):
            await write()
        assert (await store.read("a")).version == 0


async def test_a_thread_that_enters_a_context_for_its_own_calls_gives_it_to_them(store):
    def endpoint():
        with context(correlation_id="r"):
            from_thread.run(partial(store.append, "a", deposits(1), expect=0))

    await to_thread.run_sync(endpoint)
    assert (await last(store)).correlation_id == "r"
