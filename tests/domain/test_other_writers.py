"""Sharing a stream with programs that have their own names, headers and guards."""

import asyncio
import json

import pytest

from natsoc import (
    ANY,
    Conflict,
    DecodeError,
    Event,
    EventStore,
    InvalidInput,
    Log,
    Projection,
    Repository,
    atomically,
)
from tests.domain.support import (
    Deposited,
    amounts,
    deposit,
    deposits,
    on_one_node_and_three,
    on_three_nodes,
    store_on,
)
from tests.support import client, routed, running, warnings_in


class Payment(Event, name="payment"):
    channel: str = "reversed"


class Reversal(Event, name="payment.reversed", aliases=("com.acme.refund",)):
    channel: str = "web"


def names(history):
    return [type(recorded.data).__name__ for recorded in history.events]


@pytest.mark.parametrize(
    ("options", "subject"),
    [
        ({}, "account.1.payment.reversed"),
        ({"layout": "{store}.{id}.{type}.{channel}"}, "account.1.payment.reversed.web"),
        ({"layout": "{store}.{id}", "type_header": "Ce-Type"}, "account.1"),
    ],
)
async def test_names_with_dots_are_stored_and_told_apart(log, options, subject, caplog):
    caplog.clear()
    store = EventStore(log, "account", Payment | Reversal, **options)
    await store.append(1, [Payment(), Reversal()], expect=0)
    history = await store.read(1)
    assert (names(history), history.events[1].subject) == (["Payment", "Reversal"], subject)
    assert [id async for id in store.ids()] == ["1"]
    assert not warnings_in(caplog)


@pytest.mark.parametrize(
    ("layout", "subject"),
    [
        ("{store}.{id}.{type}", "account.1.payment.reversed"),
        ("{store}.{id}.{type}.{channel}", "account.1.payment.reversed.web"),
        ("{store}.{type}.{id}.{channel}", "account.payment.1.web.reversed"),
    ],
)
async def test_a_token_that_the_layout_lacks_is_an_error_unless_it_ends_in_a_wildcard(
    site, log, layout, subject
):
    await site.foreign(subject, {})
    store = EventStore(log, "account", Payment, layout=layout)
    for call in (store.read, Repository(store, initial=int, evolve=lambda n, _: n + 1).load):
        with pytest.raises(DecodeError, match="layout"):
            await call(1)
    lenient = EventStore(await site.log(), "account", Payment, layout=f"{layout}.>")
    await lenient.append(1, [Payment()], expect=1)
    assert names(await lenient.read(1)) == ["Payment"] * 2


async def test_ignoring_a_name_does_not_ignore_a_longer_one(site):
    store = await site.store(ignore=["payment"])
    await site.foreign("account.1.payment.reversed", {})
    with pytest.raises(DecodeError, match=r"'payment\.reversed' is unknown"):
        await store.read(1)


@pytest.mark.parametrize("id", ["Zoë", "50%", "a%40b", "ann@example.com"])
async def test_an_aggregate_whose_id_another_writer_left_unescaped_never_passes_for_new(
    site, log, accounts, id
):
    await site.foreign_deposit(id, 100)
    store = accounts.store
    for other in range(10):  # after which commands take their aggregates to be new
        await accounts.execute(other, deposit(1))

    async def follow():
        async with store.follow(id):
            pass

    calls = [
        lambda: accounts.execute(id, deposit(1)),
        lambda: accounts.execute(id, deposit(1), expect=0, key="k"),
        lambda: accounts.load(id),
        lambda: store.read(id),
        lambda: store.append(id, deposits(1), expect=0),
        lambda: store.append(id, deposits(1), expect=ANY, key="k"),
        lambda: atomically(log, lambda unit: unit.execute(accounts, id, deposit(1))),
        follow,
    ]
    for call in calls:
        with pytest.raises(DecodeError, match="escape those ids"):
            await call()
    assert await site.count() == 11


async def test_an_id_that_looks_like_the_escaped_form_of_another_is_its_own(store):
    for id in ("Zoë", "Zo%C3%AB", "ann", "ann.b", "ann.Deposited", "a b", "a..b", "*", "a.>"):
        await store.append(id, deposits(1), expect=0)
        assert amounts(await store.read(id)) == [1]


async def test_an_id_with_a_dot_is_not_taken_for_a_shorter_id_and_the_start_of_a_name(log):
    store = EventStore(log, "account", Reversal)
    for id in ("acme", "acme.payment"):
        assert (await store.append(id, [Reversal()], expect=0)).version == 1


async def test_where_further_tokens_are_allowed_the_longest_known_name_wins(site, log, caplog):
    options = {"layout": "{store}.{id}.{type}.>", "ignore": ["payment.seen"]}
    store = EventStore(log, "account", Payment | Reversal, **options)
    caplog.clear()
    for name in ("com.acme.refund", "payment.seen", "payment.reversed.v2", "payment.v3"):
        await site.foreign(f"account.1.{name}", {})
    assert names(await store.read(1)) == ["Reversal", "Reversal", "Payment"]
    assert not warnings_in(caplog)

    await site.foreign("account.1.com.acme.other", {})
    with pytest.raises(DecodeError, match=r"'com\.acme\.other' is unknown"):
        await store.read(1)


@pytest.mark.parametrize("layout", ["{store}.{type}.{id}", "{store}.{id}.{type}.v1"])
def test_a_name_with_dots_is_refused_where_it_would_shift_other_tokens(layout):
    with pytest.raises(InvalidInput, match=r"payment\.reversed has dots.*type_header"):
        EventStore(Log("S"), "account", Reversal, layout=layout)


async def test_the_type_header_is_read_in_any_case_and_an_exact_match_wins(site):
    store = await site.store(layout="{store}.{id}", type_header="ce-type")
    await site.foreign("account.a", {"cents": 1}, {"Ce-Type": "Withdrawn"})
    await site.foreign("account.a", {"cents": 1}, {"CE-TYPE": "Withdrawn", "ce-type": "Deposited"})
    assert names(await store.read("a")) == ["Withdrawn", "Deposited"]


def test_two_uses_of_one_name_are_refused_with_both_and_the_cure():
    class Twin(Event, name="Deposited"):
        pass

    with pytest.raises(InvalidInput, match=r'\.Twin, and tests.domain.support.Deposited.*name="'):
        EventStore(Log("S"), "account", Deposited | Twin)
    with pytest.raises(InvalidInput, match="take it out of ignore"):
        EventStore(Log("S"), "account", Deposited, ignore=["Deposited"])


@on_three_nodes
@pytest.mark.parametrize("events", [1, 3])
async def test_with_its_guard_filter_a_race_against_another_program_has_one_winner(site, events):
    store = await site.store(guard_filter="account.{id}.*")

    async def ours(id):
        try:
            await store.append(id, deposits(*[1] * events), expect=0)
        except Conflict:
            return False
        return True

    async def theirs(id, turns):
        guard = {
            "Nats-Expected-Last-Subject-Sequence": "0",
            "Nats-Expected-Last-Subject-Sequence-Subject": f"account.{id}.*",
        }
        await asyncio.sleep(turns / 10_000)  # which varies who is first
        reply = await nc.request(f"account.{id}.Withdrawn", b'{"cents":1}', 30, headers=guard)
        return "error" not in json.loads(reply.data)

    async with client(site.urls[1]) as nc:
        await routed(nc, "account.x.Withdrawn")
        for id in range(150):
            assert sum(await asyncio.gather(ours(id), theirs(id, id % 15))) == 1


@on_one_node_and_three
async def test_a_guard_filter_is_the_one_that_every_write_carries(site):
    store = await site.store(guard_filter="{store}.{id}.*")
    await store.append("a", deposits(1), expect=0)
    await store.append("a", deposits(2, 3), expect=1)
    for sequence in (1, 3):
        headers = (await site.message(sequence))[2]
        assert headers["Nats-Expected-Last-Subject-Sequence-Subject"] == "account.a.*"
    assert (store.filter("a"), amounts(await store.read("a"))) == ("account.a.*", [1, 2, 3])

    seen = []

    async def handle(event, _):
        seen.append(event.version)

    view = Projection("view", [store], handle)
    async with running(view):
        await view.caught_up()
    assert seen == [1, 2, 3]


async def test_a_key_is_still_known_after_the_store_gets_a_guard_filter(site):
    await (await site.store()).append("a", deposits(1), expect=0, key="k")
    store = await site.store(guard_filter="account.{id}.*")
    assert (await store.append("a", deposits(1), expect=0, key="k")).duplicate


async def test_what_a_wider_guard_filter_covers_is_not_taken_for_an_event(site):
    store = await site.store(layout="{store}.{id}.events.{type}", guard_filter="account.{id}.>")
    await store.append("a", deposits(1), expect=0)
    assert amounts(await store.read("a")) == [1]
    await site.foreign("account.a.commands.Deposited", {"cents": 5})
    with pytest.raises(DecodeError, match="nothing names its type"):
        await store.read("a")


@pytest.mark.parametrize(
    ("guard_filter", "why"),
    [
        *[(f, "does not cover") for f in ("account.{id}", "account.{id}.Deposited", "x.{id}.>")],
        *[(f, "other aggregates") for f in ("account.>", "account.*.*", "*.{id}.*", ">")],
        *[(f, "where the layout has it") for f in ("account.*.{id}", "account.{id}.{id}")],
        *[(f, "malformed") for f in ("account.{id}.{type}", "account.>.{id}", "a b", "", 5)],
    ],
)
def test_a_guard_filter_must_cover_one_aggregate_exactly(guard_filter, why):
    with pytest.raises(InvalidInput, match=rf"{why}.*such as 'account\.{{id}}\.\*'"):
        store_on(Log("S"), guard_filter=guard_filter)


def test_a_guard_filter_must_cover_names_with_dots_and_no_other_store():
    with pytest.raises(InvalidInput, match=r"does not cover the event payment\.reversed"):
        EventStore(Log("S"), "account", Reversal, guard_filter="account.{id}.*")
    log = Log("S")
    store_on(log, layout="a.{id}.money.{type}", guard_filter="a.{id}.>")
    with pytest.raises(InvalidInput, match="overlaps store account"):
        EventStore(log, "notes", Payment, layout="a.{id}.notes.{type}")


async def test_a_stores_own_headers_are_on_each_event(site):
    store = await site.store(headers=lambda event: {"Ce-Source": "bank", "Sum": str(event.cents)})
    await store.append("a", deposits(1, 2), expect=0)
    stored = [recorded.headers for recorded in (await store.read("a")).events]
    assert stored == [{"Ce-Source": "bank", "Sum": "1"}, {"Ce-Source": "bank", "Sum": "2"}]


@pytest.mark.parametrize(
    "given",
    [
        {"Nats-Msg-Id": "1"},
        {"natsoc-version": "9"},
        {"A": "b\r\nC: d"},
        {"A": 1},
        ["A"],
        {"KIND": "Withdrawn"},
        {"A": "x" * 70_000},
    ],
    ids=lambda given: str(given)[:30],
)
async def test_bad_headers_store_nothing(site, given):
    store = await site.store(type_header="Kind", headers=lambda e: given if e.cents == 2 else {})
    with pytest.raises(InvalidInput, match="header"):
        await store.append("a", deposits(1, 2), expect=0)
    assert await site.count() == 0


def test_headers_must_be_a_plain_function():
    async def later(event):
        return {}

    for headers in ({"A": "b"}, later):
        with pytest.raises(InvalidInput, match="plain function"):
            store_on(Log("S"), headers=headers)
