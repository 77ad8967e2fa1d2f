from enum import Enum
from string import ascii_letters, digits

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from natsoc import DecodeError, Event, EventStore, InvalidInput, Log, Repository, atomically
from natsoc._format import ids
from natsoc._format.layout import Layout
from natsoc._format.subjects import check_filter, check_subject, matches, overlap
from tests.domain.support import Deposited, amounts, deposits, on_one_node_and_three


class Visibility(Enum):
    PUBLIC = "public"
    PRIVATE = "private"


class Noted(Event):
    cents: int
    visibility: Visibility = Visibility.PUBLIC
    region: str = "eu.west"


@on_one_node_and_three
@pytest.mark.parametrize(
    ("layout", "subject", "filter"),
    [
        ("other.x.{id}.{type}.{visibility}", "other.x.42.Noted.private", "other.x.42.>"),
        ("{store}.{id}", "account.42", "account.42"),
        ("{store}.{type}.{id}", "account.Noted.42", "account.*.42"),
        ("{store}.{id}.{type}.>", "account.42.Noted", "account.42.>"),
        ("other.{region}.{id}.{type}.v1", "other.eu%2Ewest.42.Noted.v1", "other.*.42.*.v1"),
    ],
)
async def test_a_layout_places_events_and_guards_them(site, log, layout, subject, filter):
    guard_filter = filter.replace("42", "{id}") if "{region}" in layout else None
    store = EventStore(log, "account", Noted, layout=layout, guard_filter=guard_filter)
    counts = Repository(store, initial=int, evolve=lambda n, _: n + 1)
    private = Noted(cents=1, visibility=Visibility.PRIVATE)
    await store.append(42, [private, Noted(cents=2)], expect=0)
    await store.append(4, [private], expect=0)

    async def work(unit):
        await unit.load(counts, 7)
        for id in (4, 42):
            await unit.execute(counts, id, lambda _: [Noted(cents=3), Noted(cents=4)])

    await atomically(log, work, key="k")
    assert (store.filter(42), (await site.message(1))[0]) == (filter, subject)
    assert amounts(await store.read(42)) == [1, 2, 3, 4]
    assert sorted([id async for id in store.ids()]) == ["4", "42"]


@pytest.mark.parametrize("header", [None, "Event-Type"])
async def test_without_a_type_token_the_type_is_in_a_header(site, header):
    store = await site.store(layout="{store}.{id}", type_header=header)
    await site.foreign("account.a", {"cents": 1}, {header or "Natsoc-Type": "Withdrawn"})
    await store.append("a", deposits(2), expect=1)
    read = [type(recorded.data).__name__ for recorded in (await store.read("a")).events]
    assert read == ["Withdrawn", "Deposited"]
    assert (await site.message(2))[2][header or "Natsoc-Type"] == "Deposited"

    await site.foreign("account.a", {"cents": 3})
    with pytest.raises(DecodeError, match="nothing names its type"):
        await store.read("a")


async def test_names_may_be_members_of_an_enum(site, log):
    names = Enum("Names", {"STORE": "account", "HEADER": "Kind", "EVENT": "opened"}, type=str)

    class Opened(Event, name=names.EVENT):
        pass

    store = EventStore(log, names.STORE, Opened, layout="{store}.{id}", type_header=names.HEADER)
    await store.append("a", [Opened()], expect=0)
    subject, _, headers = await site.message(1)
    assert (subject, headers["Kind"]) == ("account.a", "opened")
    assert f"{(await store.read('a')).events[0].store}" == "account"


async def test_a_type_header_wins_over_the_subject_where_it_is_present(site):
    store = await site.store(type_header="Event-Type")
    await site.foreign("account.a.whatever", {"cents": 1}, {"Event-Type": "Deposited"})
    await site.foreign("account.a.Deposited", {"cents": 2})
    assert amounts(await store.read("a")) == [1, 2]


async def test_a_layout_that_starts_with_a_placeholder_does_not_take_markers_for_events(site, log):
    class Opened(Event):
        side: str

    store = EventStore(log, "account", Opened, layout="{side}.{id}.{type}", guard_filter="*.{id}.>")
    await store.append("a", [Opened(side="account"), Opened(side="other")], expect=0)
    async with log.transaction(key="k") as tx:
        tx.publish("other.b.Opened", b'{"side":"other"}')
    assert sorted([id async for id in store.ids()]) == ["a", "b"]
    with pytest.raises(InvalidInput, match="markers"):
        await store.read(site.stream)


@pytest.mark.parametrize("token", ["50%", "Zoë", "%41", "x" * 300], ids=lambda token: token[:5])
async def test_ids_gives_all_that_it_can_and_then_raises_for_a_subject_that_no_id_leads_to(
    site, store, token
):
    for each in (token, "a@b:c=d"):
        await site.foreign_deposit(each, 1)
    found = []
    with pytest.raises(DecodeError, match="escape those ids"):
        async for id in store.ids():
            found.append(id)
    assert found == ["a@b:c=d"]
    assert amounts(await store.read("a@b:c=d")) == [1]


@pytest.mark.parametrize(
    ("layout", "cure"),
    [
        ("acc.{region}.{id}.{type}", "acc.*.{id}.>"),
        ("{region}.{type}.{id}", "*.*.{id}"),
        ("{store}.{visibility}.{region}.{id}", "account.*.*.{id}"),
    ],
)
def test_an_attribute_before_the_id_is_refused_unless_a_guard_filter_passes_over_it(layout, cure):
    with pytest.raises(InvalidInput, match="before {id}") as caught:
        EventStore(Log("S"), "account", Noted, layout=layout)
    assert f"guard_filter={cure!r}" in str(caught.value)
    store = EventStore(Log("S"), "account", Noted, layout=layout, guard_filter=cure)
    assert store.filter(7) == cure.format(id=7)


@pytest.mark.parametrize("layout", [">", "a.{id}.>", "a.{id}.{type}.v1.>", "a.{id}.>.{type}"])
def test_further_tokens_can_only_follow_a_placeholder_after_the_id(layout):
    with pytest.raises(InvalidInput, match="malformed"):
        EventStore(Log("S"), "account", Noted, layout=layout)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("account", "{store}.{id}.{type}"),
        ("account", "elsewhere.{id}"),
        ("twin", "account.{id}.{type}"),
        ("part", "account.archive.{id}"),
        ("wide", "{type}.{id}.x"),
    ],
)
def test_two_stores_that_overlap_on_one_log_are_refused(name, layout):
    log = Log("BANK")
    EventStore(log, "account", Deposited)
    with pytest.raises(InvalidInput, match="overlaps store account"):
        EventStore(log, name, Deposited, layout=layout)
    EventStore(log, "accounts", Deposited)
    EventStore(Log("BANK"), name, Deposited, layout=layout)


any_id = st.text(min_size=1, max_size=64) | st.text("%2E.*> a", min_size=1, max_size=4)


@given(any_id)
def test_any_id_becomes_one_ascii_token_and_comes_back(id):
    token = ids.escape(id)
    assert check_subject(token).isascii() and "." not in token
    assert ids.unescape(token) == id


@given(st.text(f"{ascii_letters}{digits}_-", min_size=1, max_size=256))
def test_a_plain_id_appears_as_it_is(id):
    assert ids.escape(ids.id_text(id)) == id


def test_an_enum_member_is_the_id_of_its_value():
    text = Enum("Text", {"A": "a"}, type=str)
    number = Enum("Number", {"A": 1}, type=int)
    assert (ids.id_text(text.A), ids.id_text(number.A)) == ("a", "1")


@st.composite
def templates(draw):
    tokens = draw(st.lists(st.sampled_from(["x", "{store}", "{region}"]), max_size=4))
    tokens += ["{id}", *draw(st.sampled_from([[], ["{type}"]]))]
    return ".".join(draw(st.permutations(tokens)))


@given(templates(), any_id, any_id, any_id)
def test_in_any_layout_an_aggregates_filter_matches_its_events_and_no_others(
    template, id, other, region
):
    assume(id != other and {id, other}.isdisjoint(["_natsoc", "BANK", "guard", "key"]))
    layout = Layout(template, "account", "BANK")
    subject = check_subject(layout.subject(id, "Noted", Noted(cents=1, region=region)))
    assert matches(check_filter(layout.filter(id)), subject)
    assert not overlap(layout.filter(id), layout.filter(other))
    assert layout.matches(subject) and layout.can_reach(subject)
    assert layout.id_in(subject) == id
    assert layout.type_in(subject, ()) == ("Noted" if "{type}" in template else None)
