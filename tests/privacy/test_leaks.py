"""A marked value goes through every path, and is looked for in everything that is left behind."""

import asyncio
import json
import logging
import traceback
from base64 import b64encode
from datetime import UTC, datetime
from typing import Annotated

import pytest
import sqlalchemy as sa
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic import Field, field_serializer
from sqlalchemy.ext.asyncio import create_async_engine

from natsoc import (
    ANY,
    Behind,
    DecodeError,
    Event,
    EventStore,
    InvalidInput,
    KvCheckpoint,
    Log,
    LogCheckpoint,
    Projection,
    Repository,
    Timer,
    atomically,
)
from natsoc._cli.app import run
from natsoc.privacy import Erased, Keyring, Personal
from natsoc.sql import SqlCheckpoint
from natsoc.testing import Server
from tests.privacy.support import MASTER_KEY, SUBJECTS, Paid, Registered, Shop, placed
from tests.support import PATIENCE, in_state, running, until

SECRET = "zoe.quillfeather" + "@private.example"
CONTROL = "a value" + " that is not marked"


def forms(value):
    """The value as it is, and the part of its base64 that does not depend on its neighbours."""
    return [value.encode(), *(b64encode(b"x" * n + value.encode())[4:-4] for n in range(3))]


def holds(value, data):
    data = data if isinstance(data, bytes) else str(data).encode()
    return any(form in data for form in forms(value))


def in_full(error):
    return repr(error) + "".join(traceback.format_exception(error))


@pytest.fixture
def spans(monkeypatch):
    exporter = InMemorySpanExporter()
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    return lambda: "".join(span.to_json() for span in exporter.get_finished_spans())


class Rude(Exception):
    pass


async def what_a_failure_shows(view, parks):
    """All that a projection tells of its failure, once it has stored that."""

    async def is_stored():
        stored = await view._bind()[0].store.load()
        return stored and (stored.parked if parks else stored.error)

    async with running(view):
        await until(is_stored)
        with pytest.raises(Behind) as behind:
            await view.caught_up(0)
        status = await view.status()
        parked = await view.parked()
        assert bool(parked) == parks and behind.value.__cause__
        await view.stop()
    return f"{in_full(behind.value)} {status} {parked} {await is_stored()}"


async def write_by_every_path(shop):
    async def both(unit):
        await unit.execute(shop.customers, "c9", lambda _: Registered(email=SECRET))
        await unit.execute(shop.orders, "o1", lambda _: placed("c9", SECRET))

    async def copy(event, unit):
        await unit.execute(shop.orders, "by-saga", lambda _: placed("c9", event.data.email))

    async def fire(unit, id, now):
        await unit.execute(shop.orders, id, lambda state: placed("c9", state[0]))

    first = Registered(email=SECRET, plan=CONTROL)
    await shop.customers.store.append("c9", [first], expect=0)
    await shop.register("c9", SECRET, key="k", fingerprint=SECRET)
    await asyncio.gather(*(atomically(shop.log, both) for _ in range(5)))
    saga = Projection("saga", [shop.customers.store], copy, checkpoint=LogCheckpoint(shop.log))
    async with running(saga):
        await saga.caught_up(PATIENCE)
    await shop.place("timed", "c9", SECRET)
    past = datetime(2020, 1, 1, tzinfo=UTC)
    timer = Timer("t", shop.orders, due=lambda state: past if len(state) == 1 else None, work=fire)
    assert await timer.fire_due() == 1
    assert await shop.order("timed") == (SECRET, SECRET) and SECRET in await shop.order("by-saga")


async def fail_by_every_path(shop, engine, url):
    """The texts of what natsoc reports."""

    async def rude(event, _):
        raise Rude(event.data.email)

    async def rude_about_many(events, _):
        raise ExceptionGroup(str(events), [InvalidInput(events[0].data.email)])

    async def insert_twice(event, db):
        await db.execute(sa.text("INSERT INTO mails VALUES (:a), (:a)"), {"a": event.data.email})

    async def look_up(event, target):
        raise Rude((await shop.customer("c9"))[0])

    async def rude_work(unit, id, now):
        raise Rude((await unit.load(shop.customers, id)).state)

    def refuse(state):
        raise Rude(state)

    async with engine.begin() as db:
        await db.execute(sa.text("CREATE TABLE mails (address TEXT PRIMARY KEY)"))
    plain = EventStore(shop.log, "other", Paid)
    customers = shop.customers.store
    shown = []
    await plain.append("1", [Paid()], expect=0)
    async with Log("ELSEWHERE", subjects=["elsewhere.>"]).connect(url) as elsewhere:
        for n, (store, handle, options) in enumerate(
            [
                (customers, rude, {"checkpoint": KvCheckpoint()}),
                (customers, rude, {"checkpoint": KvCheckpoint(), "concurrency": 4}),
                (customers, rude_about_many, {"checkpoint": KvCheckpoint(), "batch_size": 4}),
                (customers, insert_twice, {"checkpoint": SqlCheckpoint(engine)}),
                (customers, rude, {"checkpoint": LogCheckpoint(elsewhere)}),
                (plain, look_up, {"checkpoint": KvCheckpoint()}),
            ]
        ):
            for parks in (None, 1):
                view = Projection(f"v{n}-{parks}", [store], handle, park_after=parks, **options)
                shown.append(await what_a_failure_shows(view, bool(parks)))
    past = datetime(2020, 1, 1, tzinfo=UTC)
    timer = Timer("rude", shop.customers, due=lambda _: past, work=rude_work)
    async with running(timer):
        shown.append(in_full((await in_state(timer, "failing")).error))
    with pytest.raises(Rude):
        await shop.customers.execute("c9", refuse)
    timer = Timer("wrong", shop.customers, due=lambda state: state[0], work=rude_work)
    async with running(timer):
        wrong = in_full((await in_state(timer, "failing")).error)
    assert "must be a datetime with a time zone, not str" in wrong
    assert all("Rude" in t or "ExceptionGroup" in t or "IntegrityError" in t for t in shown)
    return [*shown, wrong]


async def test_a_marked_value_is_in_nothing_that_natsoc_leaves(spans, caplog, tmp_path, capsys):
    caplog.set_level(logging.DEBUG, "natsoc")
    engine = create_async_engine(f"sqlite+aiosqlite:///{tmp_path}/model.db")
    async with Server(store=tmp_path / "store") as server:
        async with Log("SHOP", subjects=SUBJECTS, timeout=PATIENCE).connect(server.url) as log:
            shop = Shop(log)
            await write_by_every_path(shop)
            errors = await fail_by_every_path(shop, engine, server.url)
        await engine.dispose()
        for command in (["export", "SHOP", f"{tmp_path}/shop.jsonl"], ["read", "SHOP"]):
            assert await asyncio.to_thread(run, [*command, "--server", server.url]) == 0

    files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    texts = {"log": caplog.text, "spans": spans(), "errors": errors, "read": capsys.readouterr()}
    assert not [where for where, data in (files | texts).items() if holds(SECRET, data)]
    # The search finds what is not marked, and the failures did reach each of these places.
    assert {path.suffix for path, data in files.items() if holds(CONTROL, data)} >= {
        ".blk",
        ".jsonl",
    }
    assert b"IntegrityError" in files[tmp_path / "model.db"]
    assert "Rude" in texts["spans"] and "tests.privacy.test_leaks:" in texts["log"]


async def test_on_error_and_run_get_the_real_exception_and_status_does_not(shop):
    async def refuse(event):
        raise Rude(event.data.email)

    async def on_error(error, record, attempt):
        return "stop" if error.args == (SECRET,) else "skip"

    await shop.register("c9", SECRET)
    view, _ = shop.view(refuse, on_error=on_error)
    with pytest.raises(Rude, match=SECRET):
        await view.run()
    line = refuse.__code__.co_firstlineno + 1
    assert str((await view.status()).error) == f"Rude at {__file__}:{line}"


@pytest.mark.parametrize("fail", [lambda email: {}[email], lambda email: json.loads(email)])
async def test_a_withheld_error_names_the_applications_line_even_if_a_library_raised_it(
    shop, caplog, fail
):
    async def look_up(event, _):
        fail((await shop.customer("c9"))[0])

    await shop.register("c9", SECRET)
    plain = EventStore(shop.log, "other", Paid)
    await plain.append("1", [Paid()], expect=0)
    view = Projection("view", [plain], look_up, checkpoint=KvCheckpoint(), park_after=1)
    shown = await what_a_failure_shows(view, parks=True)
    place = f"Error at {__file__}:{fail.__code__.co_firstlineno}"
    assert place in shown and place in caplog.text
    assert not holds(SECRET, shown + caplog.text)


async def test_one_of_natsocs_errors_keeps_its_cause_only_for_on_error(shop):
    async def write_badly(event):
        await plain.execute("1", lambda _: Paid())

    def evolve(state, event):
        raise KeyError("the cause")

    async def on_error(error, record, attempt):
        causes.append(error.__cause__)

    causes = []
    plain = Repository(EventStore(shop.log, "other", Paid), initial=int, evolve=evolve)
    await shop.register("c9", SECRET)
    view, _ = shop.view(write_badly, on_error=on_error)
    async with running(view):
        error = (await in_state(view, "failing")).error
        await until(lambda: causes)
    assert (type(error), error.__cause__, type(causes[0])) == (InvalidInput, None, KeyError)


async def test_a_projection_that_uses_no_personal_data_keeps_its_errors(shop):
    async def refuse(event, _):
        raise Rude("the reason")

    await shop.register("c9", SECRET)
    plain = EventStore(shop.log, "other", Paid)
    await plain.append("1", [Paid()], expect=0)
    view = Projection("view", [plain], refuse, checkpoint=KvCheckpoint(), park_after=1)
    assert "Rude: the reason" in await what_a_failure_shows(view, parks=True)


async def test_natsocs_own_errors_quote_no_value(shop, site):
    class Stricter(Event, name="Registered"):
        email: Annotated[str, Personal(""), Field(max_length=3)]

    class Garbled(Event):
        email: Annotated[str, Personal("")]

        @field_serializer("email")
        def garble(self, email):
            raise Rude(email)

    def evolve(state, event):
        raise Rude(event)

    await shop.register("c9", SECRET)
    log = await site.log(subjects=SUBJECTS)
    keyring = Keyring(log, [MASTER_KEY])
    store = EventStore(log, "customer", Stricter | Garbled | Erased, keyring=keyring)
    picky = Repository(shop.customers.store, initial=tuple, evolve=evolve)
    unvalidated = Stricter.model_construct(email=SECRET)
    for call, kind, words in [
        (store.read("c9"), DecodeError, "email: string_too_long"),
        (store.append("c9", [unvalidated], expect=ANY), InvalidInput, "email: string_too_long"),
        (store.append("c9", [Garbled(email=SECRET)], expect=ANY), InvalidInput, "Serialization"),
        (picky.execute("c7", lambda _: Registered(email=SECRET)), InvalidInput, "raises Rude"),
    ]:
        with pytest.raises(kind, match=words) as failure:
            await call
        assert not holds(SECRET[:8], in_full(failure.value))
