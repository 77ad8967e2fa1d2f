"""A time keeps its named zone, in events and in snapshots."""

import json
from collections import OrderedDict, deque
from dataclasses import dataclass
from datetime import UTC, datetime, time, timedelta, timezone
from typing import NamedTuple
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given as for_all
from hypothesis import strategies as st
from pydantic import BaseModel, Field, PrivateAttr, RootModel, create_model
from typing_extensions import TypedDict

from natsoc import DecodeError, Event, EventStore, Projection, Repository, Snapshots, atomically
from natsoc._domain.values.zones import name_zones, with_zones
from natsoc.testing import given, recorded
from tests.support import running, warnings_in

OSLO = ZoneInfo("Europe/Oslo")
BERLIN = ZoneInfo("Europe/Berlin")
LONDON = ZoneInfo("Europe/London")
NINE = datetime(2027, 3, 1, 9, tzinfo=OSLO)
TWICE = datetime(2027, 10, 31, 2, 30, tzinfo=OSLO)
NEVER = datetime(2027, 3, 28, 2, 30, tzinfo=OSLO)


class Booked(Event):
    at: datetime


class Slot(BaseModel, frozen=True):
    at: datetime


@dataclass(frozen=True, slots=True)
class Visit:
    at: datetime


class Stop(NamedTuple):
    name: str
    at: datetime


class Entry(TypedDict):
    at: datetime


class Extras(BaseModel, extra="allow"):
    __pydantic_extra__: dict[str, datetime]


class Derived(BaseModel):
    at: datetime
    _start: datetime = PrivateAttr()

    def model_post_init(self, _):
        self._start = self.at


def event_with(**fields):
    return create_model("Booked", __base__=Event, **fields)


def exactly(at):
    return at.isoformat(), getattr(at.tzinfo, "key", None)


def latest(_, event):
    return event.at


async def first(store):
    return (await store.read("a")).events[0].data


async def test_thirty_days_after_nine_in_oslo_it_is_nine_by_every_way_to_read(site, log):
    store = EventStore(log, "account", Booked)
    warm, cold = (Repository(store, initial=lambda: None, evolve=latest) for _ in range(2))
    event = Booked(at=NINE)
    done = await warm.execute("a", lambda _: [event], key="k")
    repeat = await cold.execute("a", lambda _: [event], key="k")
    in_unit = await atomically(log, lambda unit: unit.execute(warm, "b", lambda _: [event]))
    times = [done.state, done.events[0].at, repeat.state, repeat.events[0].at, in_unit.value.state]
    times += [(await each.load(id)).state for each in (warm, cold) for id in "ab"]
    times.append((await first(store)).at)
    for id in ("a", None):
        async with store.follow(id) as feed:
            times.append((await anext(feed)).data.at)

    async def handle(event, _):
        times.append(event.data.at)

    view = Projection("view", [store], handle)
    async with running(view):
        await view.caught_up()
    times.append(recorded(event).data.at)
    times.append(given(event, initial=lambda: None, evolve=latest).when(lambda _: None).then())
    later = [(at + timedelta(days=30)).isoformat() for at in times]
    assert later == ["2027-03-31T09:00:00+02:00"] * 16


async def test_a_zone_is_in_a_header_and_the_payload_stays_plain(site, log):
    store = EventStore(log, "account", Booked)
    fixed = [NINE.astimezone(UTC), NINE.astimezone(timezone(timedelta(hours=1))), datetime.min]
    await store.append("a", [Booked(at=at) for at in (NINE, *fixed)], expect=0)
    _, data, headers = await site.message(1)
    assert data == b'{"at":"2027-03-01T09:00:00+01:00"}'
    assert headers["Natsoc-Zones"] == '{"+0100":"Europe/Oslo"}'
    for sequence in (2, 3, 4):
        assert "Natsoc-Zones" not in (await site.message(sequence))[2]


SHAPES = {
    "bare": (datetime | None, lambda at: at, lambda value: value),
    "list": (list[datetime], lambda at: [at, at], lambda value: value[1]),
    "deque": (deque[datetime], lambda at: deque([at]), min),
    "set": (set[datetime], lambda at: {at}, min),
    "key": (dict[datetime, int], lambda at: {at: 1}, min),
    "ordered": (OrderedDict[str, datetime], lambda at: OrderedDict(a=at), lambda v: v["a"]),
    "model": (dict[str, list[Slot]], lambda at: {"a": [Slot(at=at)]}, lambda v: v["a"][0].at),
    "root": (RootModel[datetime], RootModel[datetime], lambda value: value.root),
    "dataclass": (Visit, Visit, lambda value: value.at),
    "tuple": (Stop, lambda at: Stop("a", at), lambda value: value.at),
    "tuples": (frozenset[Stop], lambda at: frozenset([Stop("a", at)]), lambda v: min(v).at),
    "models": (frozenset[Slot], lambda at: frozenset([Slot(at=at)]), lambda v: min(v).at),
    "typed": (Entry, lambda at: {"at": at}, lambda value: value["at"]),
    "extra": (Extras, lambda at: Extras(at=at), lambda value: value.at),
    "private": (Derived, lambda at: Derived(at=at), lambda value: value._start),
}
TIMES = [
    NINE,
    TWICE,
    TWICE.replace(fold=1),
    NEVER,
    NEVER.replace(fold=1),
    NINE.astimezone(ZoneInfo("UTC")),
    NINE.astimezone(ZoneInfo("Etc/GMT+3")),
    NINE.replace(tzinfo=ZoneInfo.no_cache("Europe/Oslo")),
    datetime.max.replace(tzinfo=ZoneInfo("America/New_York")),
]


@pytest.mark.parametrize("shape", SHAPES)
async def test_a_zone_survives_wherever_an_event_holds_its_time(log, shape):
    annotation, wrap, take = SHAPES[shape]
    cls = event_with(value=(annotation, ...))
    store = EventStore(log, "account", cls)
    await store.append("a", [cls(value=wrap(at)) for at in TIMES], expect=0)
    read = [take(each.data.value) for each in (await store.read("a")).events]
    assert list(map(exactly, read)) == list(map(exactly, TIMES))


@pytest.mark.parametrize("shape", SHAPES)
async def test_a_zone_survives_wherever_a_snapshot_holds_its_time(site, caplog, shape):
    annotation, wrap, take = SHAPES[shape]
    folded = []

    def evolve(_, event):
        folded.append(event)
        return wrap(event.at)

    async def repository():
        store = EventStore(await site.log(), "account", Booked)
        snapshots = Snapshots(annotation, every=1, digest=False)
        return Repository(store, initial=int, evolve=evolve, snapshots=snapshots)

    writer = await repository()
    reader = await repository()
    caplog.clear()
    for id, at in enumerate(TIMES):
        await writer.execute(id, lambda _, at=at: [Booked(at=at)])
        folded.clear()
        assert exactly(take((await reader.load(id)).state)) == exactly(at)
        assert not folded
    assert not warnings_in(caplog)


async def test_an_events_own_extras_keep_their_zones(log):
    class Open(Event, extra="allow"):
        __pydantic_extra__: dict[str, datetime]

    store = EventStore(log, "account", Open)
    await store.append("a", [Open(at=TWICE)], expect=0)
    assert exactly((await first(store)).at) == exactly(TWICE)


async def test_a_time_of_day_keeps_its_zone_or_its_lack_of_one(log):
    times = [time(9, tzinfo=zone) for zone in (OSLO, None, BERLIN, UTC, ZoneInfo("UTC"))]
    cls = event_with(times=(list[time], ...))
    store = EventStore(log, "account", cls)
    await store.append("a", [cls(times=times)], expect=0)
    assert list(map(exactly, (await first(store)).times)) == list(map(exactly, times))


Times = event_with(
    one=(datetime, ...), many=(list[datetime], ...), stops=(frozenset[tuple[int, datetime]], ...)
)
any_time = st.builds(
    lambda at, zone, fold: at.replace(tzinfo=zone, fold=fold),
    st.sampled_from([NINE, TWICE, NEVER, NINE - timedelta(hours=1)]),
    st.sampled_from([OSLO, BERLIN, LONDON, UTC, None, timezone(timedelta(hours=1))]),
    st.integers(0, 1),
)


@for_all(any_time, st.lists(any_time), st.lists(any_time))
def test_any_mix_of_zones_comes_back(one, many, stops):
    read = recorded(Times(one=one, many=many, stops=frozenset(enumerate(stops)))).data
    times = [read.one, *read.many, *(at for _, at in sorted(read.stops))]
    assert list(map(exactly, times)) == list(map(exactly, [one, *many, *stops]))


def test_equal_times_in_a_set_keep_their_own_zones_in_whatever_order_it_is():
    class Reversed(frozenset):
        def __iter__(self):
            return reversed(list(super().__iter__()))

    stops = frozenset([("oslo", NINE), ("berlin", NINE.astimezone(BERLIN))])
    plain = frozenset((name, datetime.fromisoformat(at.isoformat())) for name, at in stops)
    read = dict(with_zones(Reversed(plain), name_zones(stops, plain)))
    assert (read["oslo"].tzinfo, read["berlin"].tzinfo) == (OSLO, BERLIN)


@pytest.mark.parametrize("fields", [["arrives", "leaves"], ["arrives"]])
async def test_equal_times_keep_their_own_zones_when_fields_are_moved_or_removed(site, log, fields):
    old = event_with(leaves=(datetime, ...), arrives=(datetime, ...))
    event = old(leaves=NINE, arrives=NINE.astimezone(BERLIN))
    await EventStore(log, "account", old).append("a", [event], expect=0)
    new = event_with(**dict.fromkeys(fields, (datetime, ...)))
    read = await first(EventStore(await site.log(), "account", new))
    assert [getattr(read, name).tzinfo for name in fields] == [BERLIN, OSLO][: len(fields)]


async def test_zones_follow_their_times_through_an_upcast(site, log):
    class Moved(Event, name="Booked", revision=2):
        slots: list[Slot]

        @classmethod
        def upcast(cls, data, revision):
            return {"slots": [{"at": data[name]} for name in ("leaves", "arrives", "back")]}

    times = {"leaves": NINE, "arrives": NINE.astimezone(BERLIN), "back": NINE.astimezone(LONDON)}
    old = event_with(**dict.fromkeys(times, (datetime, ...)))
    await EventStore(log, "account", old).append("a", [old(**times)], expect=0)
    read = await first(EventStore(await site.log(), "account", Moved))
    assert [slot.at.tzinfo for slot in read.slots] == [OSLO, BERLIN, LONDON]


async def test_the_default_of_a_later_field_takes_no_stored_zone(site, log):
    event = Booked(at=NINE.astimezone(LONDON))
    await EventStore(log, "account", Booked).append("a", [event], expect=0)
    since = datetime(2020, 1, 1, tzinfo=UTC)
    new = event_with(
        at=(datetime, ...), since=(datetime, since), slot=(Slot, Field(Slot(at=since)))
    )
    read = await first(EventStore(await site.log(), "account", new))
    assert [read.at.tzinfo, read.since.tzinfo, read.slot.at.tzinfo] == [LONDON, UTC, UTC]


async def test_many_times_of_one_zone_take_no_more_room_than_two(site, log):
    cls = event_with(times=(list[datetime], ...))
    times = [NINE + timedelta(days=n) for n in range(5000)]
    store = EventStore(log, "account", cls)
    await store.append("a", [cls(times=times)], expect=0)
    assert len((await site.message(1))[2]["Natsoc-Zones"]) < 50
    assert list(map(exactly, (await first(store)).times)) == list(map(exactly, times))


async def stored_with(site, log, at, header):
    await site.foreign("account.a.Booked", {"at": at}, {"Natsoc-Zones": header})
    return (await first(EventStore(log, "account", Booked))).at


@pytest.mark.parametrize("name", ["Mars/Olympus", "Europe", "", "../zone", "x" * 300, "a\0"])
async def test_an_unknown_zone_reads_as_its_offset(site, log, name):
    at = await stored_with(site, log, NINE.isoformat(), json.dumps({"+0100": name}))
    assert exactly(at) == (NINE.isoformat(), None)


async def test_the_stored_instant_wins_when_a_zones_rules_have_changed(site, log):
    at = await stored_with(site, log, "2027-03-01T09:00:00+03:00", '{"+0300":"Europe/Oslo"}')
    assert exactly(at) == ("2027-03-01T07:00:00+01:00", "Europe/Oslo")


@pytest.mark.parametrize("header", ["{", "[]", '{"+0100":5}'])
async def test_a_damaged_header_is_a_decode_error(site, log, header):
    with pytest.raises(DecodeError):
        await stored_with(site, log, NINE.isoformat(), header)


async def test_a_zone_survives_ingest_into_another_stream(site, log):
    await EventStore(log, "account", Booked).append("a", [Booked(at=TWICE)], expect=0)
    records = [record async for record in log.replay()]
    await site.api("STREAM.DELETE")
    copy = await site.log(stream=site.another_stream("copy"))
    await copy.ingest(records)
    assert exactly((await first(EventStore(copy, "account", Booked))).at) == exactly(TWICE)
