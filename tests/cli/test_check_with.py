"""`check --deep --with`: the application's code, tried on all stored history."""

import asyncio
import os
import re
import sys
import tracemalloc
from textwrap import dedent

import pytest

from natsoc import Message
from tests.cli.support import Paid, Placed, finish, process, repository
from tests.support import api

SHOP = """\
import sys
from uuid import UUID, uuid4
from pydantic import BaseModel, Field
from natsoc import Event, EventStore, Log, Repository, Snapshots

class Placed(Event):
    sku: str = "a"

class Paid(Event):
    cents: int = 1

def count(state, event):
    return state + 1

log = Log({stream!r})
"""
STORE = 'store = EventStore(log, "order", Placed | Paid)\n'
ORDERS = STORE + "orders = Repository(store, initial=int, evolve=count)\n"
NOWHERE = ("--server", "")
"""With no server, any attempt to connect is another failure."""


@pytest.fixture
def shop(tmp_path, monkeypatch, natsoc_stream):
    """Writes the module `shop` into the current directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def write(*parts):
        text = SHOP.format(stream=natsoc_stream) + "".join(map(dedent, parts))
        (tmp_path / "shop.py").write_text(text)
        return text

    yield write
    sys.modules.pop("shop", None)


@pytest.fixture
def check(natsoc, natsoc_stream):
    def run(*names, more=()):
        options = [f"--with=shop:{name}" for name in names]
        return natsoc("check", natsoc_stream, "--deep", *options, *more)

    return run


async def store_events(log, *events):
    """Each is a subject without its `order.`, JSON, and perhaps headers."""
    for at, data, *headers in events:
        guard = await log.guard(f"order.{at.partition('.')[0]}.>")
        await log.publish(f"order.{at}", data.encode(), expect=guard, headers=dict(*headers))


def errors(ran):
    assert (ran.status, ran.err) == (1, ""), ran
    return re.findall(r"^error: (.*)\n  cure: .", ran.out, re.MULTILINE)


def line_of(text, words):
    return text[: text.index(words)].count("\n") + 1


async def test_the_installed_command_finds_a_module_in_the_current_directory(
    shop, natsoc_url, natsoc_log
):
    shop(ORDERS, "class service:\n    repository = orders\n")
    await repository(natsoc_log)[0].append("1", [Placed(), Paid()], expect=0)
    arguments = ("check", natsoc_log.stream, "--deep", "--with", "shop:service.repository")
    async with process(natsoc_url, *arguments) as child:
        assert (await finish(child)).ok().splitlines()[1:] == [
            "Store order: 2 events; 0 of 1 aggregate cannot be read.",
            "Repository shop:service.repository: 0 of 1 aggregate cannot be loaded.",
            f"Stream {natsoc_log.stream} is fit to be an event store for this code: "
            "0 errors, 0 warnings.",
        ]


async def test_only_the_stores_own_events_are_folded_and_nothing_is_written(
    shop, check, filled, nc
):
    shop("""
        seen = []
        def evolve(state: int, event) -> int:
            seen.append((state, log._session))
            return state + 1
        store = EventStore(log, "order", Paid, ignore=["Placed"])
        orders = Repository(store, initial=int, evolve=evolve, snapshots=Snapshots(int, every=1))
    """)
    before = await filled.head(), await api(nc, "STREAM.NAMES")
    assert "6 events; 0 of 2 aggregates" in (await check("orders")).ok()
    assert sys.modules["shop"].seen == [(0, None), (0, None), (1, None), (2, None)]
    assert (await filled.head(), await api(nc, "STREAM.NAMES")) == before


async def test_failures_are_grouped_by_name_and_cause_and_show_no_values(shop, check, natsoc_log):
    text = shop("""
        class Line(BaseModel):
            count: int = Field(alias="n")
        class Packed(Event, extra="forbid"):
            lines: dict[str, list[Line]]
        class Shipped(Event, revision=2):
            @classmethod
            def upcast(cls, data, revision):
                return {"to": UUID(data["to"])}
        store = EventStore(log, "order", Placed | Paid | Packed | Shipped)
    """)
    await store_events(
        natsoc_log,
        ("1.Placed", "{}"),
        ("1.Paid", '{"cents":"secret-1"}'),
        ("2.Paid", '{"cents":"secret-2"}'),
        ("2.Paid", "secret-3"),
        ("2.Packed", '{"lines":{"secret-4":[{}]},"secret-5":1}'),
        ("2.Packed", '{"lines":{"secret-6":[{"n":1},{},{}]},"secret-7":1}'),
        ("2.Shipped", '{"to":"secret-8"}'),
        ("2.Viewed", "{}"),
        ("3.Placed", "{}"),
    )
    ran = await check("store")
    assert [error.removeprefix("store order cannot decode ") for error in errors(ran)] == [
        "Paid (2 events, first at sequence 2): it is no Paid (cents: int_parsing)",
        "Paid (1 event, first at sequence 4): it is no Paid (json_invalid)",
        "Packed (2 events, first at sequence 5): it is no Packed "
        "(*: extra_forbidden, lines.*.*.n: missing)",
        "Shipped (1 event, first at sequence 7): decoding raises ValueError at "
        f"shop:{line_of(text, 'UUID(data')}",
        "Viewed (1 event, first at sequence 8): its name is unknown",
    ]
    assert "secret" not in ran.out
    assert "9 events; 2 of 3 aggregates cannot be read" in ran.out and "5 errors" in ran.out


async def test_a_newer_revision_and_a_missing_type_fail(shop, check, natsoc_log, nc):
    shop('store = EventStore(log, "order", Paid, layout="order.{id}")')
    newer = {"Natsoc-Type": "Paid", "Natsoc-Revision": "2"}
    await nc.jetstream().publish("order.1", b"{}", headers=newer)
    await nc.jetstream().publish("order.1", b"{}")
    revision, nameless = errors(await check("store"))
    assert "Paid reads revisions up to 1" in revision and "nothing names its type" in nameless


async def test_after_an_aggregates_failure_its_events_are_decoded_but_not_folded(
    shop, check, natsoc_log
):
    evolve = """
        def evolve(state, event):
            return state + {"a": 1}[event.sku]
        orders = Repository(store, initial=int, evolve=evolve)
    """
    text = shop(STORE, evolve)
    fails, undecodable = '{"sku":"secret"}', '{"sku":1}'
    await store_events(
        natsoc_log,
        *[("1.Placed", data) for data in ("{}", fails, fails, undecodable)],
        *[("2.Placed", data) for data in (undecodable, fails)],
        ("3.Placed", fails),
        ("4.Placed", "{}"),
    )
    ran = await check("orders")
    assert errors(ran) == [
        "shop:orders cannot fold Placed (2 events, first at sequence 2): evolve raises KeyError "
        f"at shop:{line_of(text, '[event.sku]')}",
        "store order cannot decode Placed (2 events, first at sequence 4): it is no Placed "
        "(sku: string_type)",
    ]
    assert "3 of 4 aggregates cannot be loaded" in ran.out and "secret" not in ran.out


async def test_nothing_is_folded_across_a_gap(shop, check, natsoc_log, nc):
    shop(STORE, "orders = Repository(store, initial=int, evolve=lambda state, event: 1 / state)")
    await nc.jetstream().publish("order.1.Paid", b"{}", headers={"Natsoc-Version": "2"})
    await nc.jetstream().publish("order.2.Paid", b"{}", headers={"Natsoc-Version": "x"})
    ran = await check("orders")
    gap, unreadable = errors(ran)
    assert "has a gap" in gap and "not a number" in unreadable
    assert "2 events; 2 of 2" in ran.out and "2 of 2 aggregates cannot be loaded" in ran.out


@pytest.mark.parametrize(
    ("functions", "cause"),
    [
        ("initial=lambda: 1 / 0, evolve=count", "initial raises ZeroDivisionError at shop:"),
        ("initial=lambda: [sys], evolve=count", "initial raises InvalidInput"),
        ("initial=int, evolve=lambda state, event: None", "evolve returns None"),
        ("initial=int, evolve=forgetful", "evolve returns None"),
        ("initial=int, evolve=lambda state, event: sys.exit(0)", "evolve raises SystemExit"),
    ],
)
async def test_a_fold_that_gives_no_state_fails(shop, check, natsoc_log, functions, cause):
    forgetful = "def forgetful(state: int, event) -> int: ...\n"
    shop(STORE, forgetful, f"orders = Repository(store, {functions})")
    await store_events(natsoc_log, ("1.Paid", "{}"), ("1.Paid", "{}"), ("2.Paid", "{}"))
    (error,) = errors(await check("orders"))
    assert f"fold Paid (2 events, first at sequence 1): {cause}" in error


async def test_none_passes_where_it_is_a_state(shop, check, natsoc_log):
    evolve = "def evolve(state, event) -> int | None: ...\n"
    shop(STORE, evolve, "orders = Repository(store, initial=int, evolve=evolve)")
    await store_events(natsoc_log, ("1.Paid", "{}"), ("1.Paid", "{}"))
    assert "0 errors, 0 warnings" in (await check("orders")).ok()


async def test_repositories_on_one_store_share_no_state_event_or_failure(shop, check, natsoc_log):
    shop("""
        class Packed(Event):
            items: list[int]
        def take(state, event):
            assert not state
            state.append(event.items.pop())
            return state
        EMPTY = []
        store = EventStore(log, "order", Packed)
        first, second = (Repository(store, initial=lambda: EMPTY, evolve=take) for _ in "12")
        broken = Repository(store, initial=str, evolve=count)
    """)
    await store_events(natsoc_log, *[(f"{id}.Packed", '{"items":[1]}') for id in "12"])
    await store_events(natsoc_log, ("3.Viewed", "{}"))
    ran = await check("first", "broken", "store", "second", "first")
    assert [error.partition(", first")[0] for error in errors(ran)] == [
        "shop:broken cannot fold Packed (2 events",
        "store order cannot decode Viewed (1 event",
    ]
    assert re.findall(r"shop:(\w+): (\d) of 3", ran.out) == [
        ("first", "1"),
        ("broken", "3"),
        ("second", "1"),
    ]


async def test_all_stored_data_that_a_read_refuses_is_found(shop, check, natsoc_log, nc):
    shop("""
        from decimal import Decimal
        from typing import Any
        class Tagged(Event):
            tag: UUID = Field(default_factory=uuid4)
        class Priced(Event):
            prices: tuple[Decimal, Any]
        store = EventStore(log, "order", Tagged | Paid | Priced)
    """)
    number = "12345678901234567.89"
    for at, data in [
        ("1.Tagged", "{}"),
        ("2.Paid.late", "{}"),
        ("Zoë.Paid", "{}"),
        ("ann@example.com.Paid", "{}"),
        ("3.Priced", f'{{"prices":[{number},{number}]}}'),
    ]:
        await nc.jetstream().publish(f"order.{at}", data.encode())
    ran = await check("store")
    said = ["default_factory", "Paid.late", "not escaped", "com.Paid", "fewer digits"]
    assert [text for text, error in zip(said, errors(ran), strict=True) if text in error] == said
    assert "5 of 5 aggregates cannot be read" in ran.out


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ('EventStore(log, "order", Placed, layout="order.{sku}.{id}")', "before {id}"),
        (
            """
            class Base(Event, revision=2):
                upcast = classmethod(lambda cls, data, revision: data)
            class Sub(Base): ...
            EventStore(log, "order", Sub)
            """,
            "states no revision",
        ),
    ],
)
async def test_a_store_that_cannot_be_made_fails_the_check(shop, check, code, said):
    shop(code)
    assert said in (await check("store", more=NOWHERE)).failure()


NOTED = """
    from pydantic import AliasChoices, model_validator
    class Line(BaseModel):
        count: int = 0
    class Noted(Event, {options}):
        {body}
    store = EventStore(log, "order", Noted)
"""
UPCAST = "cents: int = 0; upcast = classmethod(lambda cls, data, revision: {})"


@pytest.mark.parametrize(
    ("options", "body", "data", "lacks"),
    [
        ("", "cents: int = 0", '{"amount":500}', ["amount"]),
        ("", "cents: int = 0", '{"amount":0,"note":null}', ["amount", "note"]),
        ("", "lines: list[Line]", '{"lines":[{"count":1},{"n":2}]}', ["lines.n"]),
        ("", "lines: dict[str, Line]", '{"lines":{"secret":{"n":2}}}', ["lines.n"]),
        ("", "lines: dict[int, Line]", '{"lines":{"01":{"n":2}}}', ["lines.n"]),
        ("", "cents: int = Field(0, alias='Cents')", '{"cents":500}', ["cents"]),
        ("", "cents: int = Field(0, serialization_alias='sum')", '{"sum":500}', ["sum"]),
        (
            "",
            "line: Line = Field(validation_alias=AliasChoices('line', 'old'))",
            '{"old":{"n":2}}',
            ["old.n"],
        ),
        ("", "rate: float; cents: int = 0", '{"rate":NaN,"amount":500}', ["amount"]),
        ("revision=2", UPCAST.format("data"), '{"euros":5}', ["euros"]),
        ("revision=2", UPCAST.format("{'cent': data['euros']}"), '{"euros":5}', ["cent"]),
        ("dropped=['note']", "cents: int = 0", '{"amount":500,"note":""}', ["amount"]),
        ("dropped=['note', 'lines.n']", "lines: list[Line]", '{"lines":[{"n":2}],"note":""}', []),
        ("revision=2", UPCAST.format("{'cents': data['euros']}"), '{"euros":5}', []),
        ("revision=2", UPCAST.format("data | {'cents': data['euros']}"), '{"euros":5}', []),
        ("extra='allow'", "cents: int = 0", '{"note":""}', []),
        ("", "cents: int = Field(0, validation_alias=AliasChoices('cents', 'c'))", '{"c":0}', []),
        ("", "cents: int = Field(0, exclude=True)", '{"cents":5}', []),
        ("", "cents: int; id: UUID", f'{{"cents":"5","id":"{"A" * 32}"}}', []),
        (
            "",
            "cents: int = 0; old = model_validator(mode='before')(lambda d: {'cents': d['c']})",
            '{"c":5}',
            [],
        ),
    ],
)
async def test_a_stored_field_that_nothing_reads_fails_unless_it_is_listed_as_dropped(
    shop, check, natsoc_log, options, body, data, lacks
):
    shop(NOTED.format(options=options, body=body))
    await store_events(natsoc_log, ("1.Noted", data), ("2.Noted", data))
    ran = await check("store")
    assert re.findall(r"\(2 events, .* it has the field '(.*)', which Noted", ran.out) == lacks
    assert (ran.status, ran.err) == (1 if lacks else 0, "")
    assert "secret" not in ran.out and ("dropped=" in ran.out) == bool(lacks)


@pytest.mark.parametrize(
    ("options", "body"),
    [
        ("revision=2", UPCAST.format("{'cents': uuid4().int}")),
        ("", "id: UUID; fill = model_validator(mode='before')(lambda d: {'id': uuid4()} | d)"),
    ],
)
async def test_an_event_that_differs_at_each_read_fails(shop, check, natsoc_log, options, body):
    shop(NOTED.format(options=options, body=body))
    await store_events(natsoc_log, ("1.Noted", "{}"))
    (error,) = errors(await check("store"))
    assert "another value at each read" in error


async def test_the_audit_goes_by_the_stores_layout_and_guard_filter(shop, check, natsoc_log, nc):
    options = 'layout="order.eu.{id}.{type}", guard_filter="order.eu.{id}.*"'
    shop(f'store = EventStore(log, "order", Paid, {options})')
    for id in "12":
        guard = {"Nats-Expected-Last-Subject-Sequence": "0", "Natsoc-Version": "1"}
        guard["Nats-Expected-Last-Subject-Sequence-Subject"] = f"order.eu.{id}.*"
        await nc.jetstream().publish(f"order.eu.{id}.Paid", b"{}", headers=guard)
    assert "repeats version" in (await check()).out
    assert "0 of 2 aggregates" in (await check("store", more=["--strict"])).ok()


async def test_a_second_pass_for_another_layout_folds_nothing_twice(shop, check, natsoc_log):
    shop(ORDERS)
    await store_events(natsoc_log, ("1.Paid", "{}"))
    stock, _ = repository(natsoc_log, "stock", layout="stock.eu.{id}.{type}")
    await stock.append("1", [Paid()], expect=0)
    assert "Store order: 1 event;" in (await check("orders")).ok()


async def test_stored_names_stay_text_and_make_only_so_many_groups(shop, check, natsoc_log):
    shop('store = EventStore(log, "order", Paid, type_header="Type")')
    names = [f"[red]\u202e\x9b2J{n}" for n in range(60)]
    await store_events(natsoc_log, *[("1.x", "{}", {"Type": name}) for name in names + names[:1]])
    first, *others, rest = errors(await check("store"))
    assert r"decode [red]\u202e\x9b2J0 (2 events" in first
    assert len(others) == 49 and rest == "store order has 10 more failures"


@pytest.mark.long
async def test_memory_does_not_grow_with_the_events(shop, check, natsoc_log):
    async def peak_after_adding(count):
        await natsoc_log.ingest(
            Message(f"order.{n % 10}.Paid", b'{"cents":"%d%s"}' % (n, b"" if n % 10 else b"x"))
            for n in range(count)
        )
        tracemalloc.start()
        try:
            assert len(errors(await check("orders"))) == 1
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    shop(ORDERS)
    await peak_after_adding(10)  # for the imports
    few, many = await peak_after_adding(3_000), await peak_after_adding(22_000)
    # A page that is read ahead can add 250 kB. Keeping a number for each event would add 800.
    assert many - few < 500_000


@pytest.mark.skipif(sys.platform == "win32", reason="It has no pseudo-terminals.")
async def test_a_terminal_is_shown_progress(shop, natsoc_url, natsoc_log):
    shop(ORDERS)
    await store_events(natsoc_log, ("1.Paid", "{}"))
    ours, theirs = os.openpty()
    arguments = ("check", natsoc_log.stream, "--deep", "--with", "shop:orders")
    with open(ours, "rb", buffering=0) as screen, open(theirs, "wb") as terminal:
        async with process(natsoc_url, *arguments, env={"TERM": "xterm"}, stderr=terminal) as child:
            assert b"Checking" in await asyncio.to_thread(screen.readline)
            assert "1 event;" in (await finish(child)).ok()


@pytest.mark.parametrize(
    ("target", "said"),
    [
        ("shop", "takes MODULE:NAME"),
        (".shop:store", "takes MODULE:NAME"),
        ("src/shop.py:store", "takes MODULE:NAME"),
        ("shop.py:store", "no module shop.py in the current directory"),
        ("shops.app:store", "no module shops.app in the current directory"),
        ("shop:stores", "has no attribute 'stores'"),
        ("shop:log", "must be an EventStore or a Repository, not Log"),
        ("shop:elsewhere", "belongs to stream OTHER"),
    ],
)
async def test_a_wrong_target_is_refused_before_connecting(shop, check, target, said):
    shop(STORE, 'elsewhere = EventStore(Log("OTHER"), "order", Paid)')
    assert said in (await check(more=["--with", target, *NOWHERE])).failure(2)


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("import shops", "ModuleNotFoundError: No module named 'shops'"),
        ("log.missing", "AttributeError: 'Log' object"),
        ("raise OSError('two\\nlines')", "OSError: two; lines"),
        ("sys.exit(0)", "SystemExit: 0"),
        ("def (", "SyntaxError: invalid syntax (shop.py, line"),
        ("Paid(cents='hunter2')", "ValidationError: cents: int_parsing\n"),
    ],
)
async def test_a_failing_import_is_one_line_before_connecting(shop, check, code, said):
    shop(code)
    assert f"importing shop raises {said}" in (await check("store", more=NOWHERE)).failure()


async def test_with_needs_deep(natsoc):
    ran = await natsoc("check", "ORDERS", "--with", "shop:store", *NOWHERE)
    assert "--with needs --deep" in ran.failure(2)


async def test_a_store_outside_the_streams_subjects_is_refused(shop, check, natsoc_log):
    shop('store = EventStore(log, "invoice", Paid)')
    ran = await check("store")
    assert "store invoice: filter invoice.*.> is outside stream" in ran.failure() and not ran.out
