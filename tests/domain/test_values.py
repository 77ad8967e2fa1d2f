"""What JSON does not carry either survives, or is refused."""

import json
from base64 import b64decode
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass, field, make_dataclass
from datetime import UTC, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from enum import IntEnum, StrEnum
from functools import cached_property, partial
from typing import Annotated, Any, NamedTuple
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import pytest
from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    PlainSerializer,
    PrivateAttr,
    SecretStr,
    create_model,
)

from natsoc import DecodeError, Event, EventStore, InvalidInput, Repository, Snapshots
from natsoc._domain.values import digits, payload
from natsoc._format.buckets import add_checksum
from natsoc.testing import given
from tests.domain.support import Account, deposit
from tests.support import warnings_in

OSLO = ZoneInfo("Europe/Oslo")
TWICE = datetime(2027, 10, 31, 2, 30, tzinfo=OSLO)


class Colour(StrEnum):
    RED = "red"


class Level(IntEnum):
    LOW = 1


class Tags(list):
    pass


class Pair(NamedTuple):
    name: str
    colour: str


@dataclass
class Line:
    count: int = 0


def noted(line):
    line.note = "no field"
    return line


def event_with(annotation, default=...):
    return create_model("Noted", __base__=Event, value=(annotation, default))


async def stored_and_read(log, annotation, value):
    cls = event_with(annotation)
    store = EventStore(log, "account", cls)
    for version in (0, 1):
        await store.append("a", [cls(value=value)], expect=version)
    return (await store.read("a")).events[0].data.value


@pytest.mark.parametrize(
    ("annotation", "value", "kind"),
    [
        (str | Colour, Colour.RED, str),
        (list[int | Level], [Level.LOW], list),
        (Any, OrderedDict(a=1), dict),
        (dict[str, Any], {"a": Tags()}, dict),
        (datetime, TWICE.replace(tzinfo=timezone(timedelta(hours=1), "CET")), datetime),
        (datetime, TWICE.replace(tzinfo=None, fold=1), datetime),
    ],
)
async def test_a_value_that_reads_back_equal_but_for_its_class_is_no_fault(
    log, caplog, annotation, value, kind
):
    caplog.clear()
    read = await stored_and_read(log, annotation, value)
    assert (read, type(read)) == (value, kind)
    assert not warnings_in(caplog)


class Shifting(tzinfo):
    """A zone with rules, and no name."""

    def utcoffset(self, at):
        return at and timedelta(hours=1 + (3 < at.month < 11))

    def dst(self, at):
        return None


@pytest.mark.parametrize(
    ("annotation", "value", "named"),
    [
        (datetime, datetime(2027, 1, 1, tzinfo=Shifting()), "value comes back without its zone"),
        (Line, noted(Line()), "value.note does not come back"),
        (list[Line], [Line(), noted(Line())], r"value\[\].note does not come back"),
    ],
)
async def test_an_event_that_would_lose_a_detail_is_refused(site, log, annotation, value, named):
    with pytest.raises(InvalidInput, match=f"Noted.{named}"):
        await stored_and_read(log, annotation, value)
    assert await site.count() == 0


async def test_a_private_attribute_that_would_be_lost_is_refused(site, log):
    class Noted(Event):
        _by: str = PrivateAttr("")

    store = EventStore(log, "account", Noted)
    await store.append("a", [Noted()], expect=0)
    event = Noted()
    event._by = "ann"
    with pytest.raises(InvalidInput, match=r"Noted\._by comes back changed"):
        await store.append("a", [Noted(), event], expect=1)
    assert await site.count() == 1


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (datetime, datetime.now(UTC)),
        (datetime, datetime.fromisoformat("2027-01-01T00:00-03:30")),
        (datetime, datetime(2027, 1, 1, tzinfo=ZoneInfo("UTC"))),
        (time, time(9)),
        (Colour | None, Colour.RED),
        (str, Colour.RED),
        (Any, {"a": [1, 1.5, None]}),
        (dict[str, int], Counter("aab")),
        (list[Line], [Line()] * 2),
        (Pair, Pair("a", "b")),
        (Decimal, Decimal("1.10")),
    ],
)
async def test_a_value_that_comes_back_as_declared_gives_no_warning(log, caplog, annotation, value):
    caplog.clear()
    assert await stored_and_read(log, annotation, value) == value
    assert not warnings_in(caplog)


async def test_events_of_plain_types_get_no_closer_look(log, monkeypatch):
    class Part(BaseModel):
        price: Decimal

    class Plain(Event):
        id: UUID
        colour: Colour | None
        parts: dict[str, list[Part]]
        weight: float
        at: datetime
        tags: list[str] = Field(default_factory=list)

    for name in ("find_losses", "name_zones", "with_zones"):
        monkeypatch.setattr(payload, name, lambda *_: pytest.fail("looked"))
    monkeypatch.setattr(payload.FactoryDefault, "filled_in", lambda *_: pytest.fail("looked"))
    monkeypatch.setattr(digits, "parse_with_digits", lambda *_: pytest.fail("looked"))
    parts = {"a": [Part(price="1.10")]}
    event = Plain(id=uuid4(), colour="red", parts=parts, weight=0.3, at=datetime.now(UTC))
    store = EventStore(log, "account", Plain)
    await store.append("a", [event], expect=0)
    assert (await store.read("a")).events[0].data == event


LONG = "12345678901234567.89"


class Priced(BaseModel):
    price: Decimal = Field(alias="Price")
    weight: float = 0


async def read_foreign(site, log, cls, text):
    await site.foreign(f"account.a.{cls.__name__}", text.encode())
    return (await EventStore(log, "account", cls).read("a")).events[0].data


@pytest.mark.parametrize("number", [LONG, "1.10", "5.0", "-1.000000000000000000001", "1E+30"])
@pytest.mark.parametrize(
    ("annotation", "text", "take"),
    [
        (Decimal, "%s", lambda value: value),
        (Decimal | None, " %s ", lambda value: value),
        (Decimal | str, "%s", lambda value: value),
        (Annotated[Decimal, Field(strict=True)], "%s", lambda value: value),
        (tuple[int, Decimal], "[1,%s]", lambda value: value[1]),
        (frozenset[Decimal], "[%s]", min),
        (dict[str, Priced], '{"a": {"weight": 1.50, "Price": %s}}', lambda v: v["a"].price),
    ],
)
async def test_another_writers_number_is_read_with_every_digit(
    site, log, caplog, annotation, text, take, number
):
    caplog.clear()
    event = await read_foreign(site, log, event_with(annotation), f'{{"value":{text % number}}}')
    assert repr(take(event.value)) == repr(Decimal(number))
    assert not warnings_in(caplog)


async def test_digits_pass_through_an_upcast_and_other_fields_are_read_as_ever(site, log):
    class Charged(Event, revision=2):
        price: Annotated[Decimal, Field(le=Decimal(LONG))]
        tax: Decimal

        @classmethod
        def upcast(cls, data, revision):
            return {"price": data["amount"], "tax": data["amount"] * 0.0}

    class Mixed(Event):
        price: Decimal
        loose: Any
        when: datetime | str

    event = await read_foreign(site, log, Charged, f'{{"amount":{LONG}}}')
    assert (event.price, event.tax) == (Decimal(LONG), 0)

    text = f'{{"price":{LONG},"loose":[{LONG}],"when":"2027-01-01T00:00:00Z"}}'
    await site.foreign("other.a.Mixed", text.encode())
    event = (await EventStore(log, "other", Mixed).read("a")).events[0].data
    assert repr(event) == repr(
        Mixed.model_validate_json(text).model_copy(update={"price": Decimal(LONG)})
    )


async def test_digits_that_cannot_be_restored_are_a_decode_error(site, log):
    cls = event_with(tuple[Decimal, Any])
    with pytest.raises(DecodeError, match=r"value\[\] was stored as a JSON number.*upcast"):
        await read_foreign(site, log, cls, f'{{"value":[{LONG},{LONG}]}}')


async def test_a_number_that_loses_only_a_trailing_zero_is_read(site, log):
    cls = event_with(tuple[Decimal, Any])
    event = await read_foreign(site, log, cls, '{"value":[1.10,1.10]}')
    assert event.value == (Decimal("1.1"), 1.1)


async def test_a_whole_number_in_a_union_is_never_read_rounded(site, log):
    cls = event_with(list[int | Decimal])
    with pytest.raises(DecodeError, match="fewer digits"):
        await read_foreign(site, log, cls, '{"value":[12345678901234567.0]}')


@pytest.mark.parametrize("beside", [0.00001, "was: 1.50, now less"])
@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (float | Decimal, Decimal(LONG)),
        (int | Decimal, Decimal(5)),
        (bool | Decimal, Decimal(1)),
        (dict[str, float | Decimal], {"a": Decimal("0.10")}),
        (frozenset[float | Decimal], frozenset({Decimal("0.10")})),
        (Annotated[Decimal, PlainSerializer(lambda value: float(value))], Decimal(5)),
    ],
)
async def test_a_decimal_is_the_same_in_the_cache_and_in_a_replay(
    log, caplog, annotation, value, beside
):
    caplog.clear()
    cls = create_model("Noted", __base__=Event, value=(annotation, ...), beside=(Any, ...))
    store = EventStore(log, "account", cls)
    warm, cold = (Repository(store, initial=int, evolve=lambda _, e: e.value) for _ in range(2))
    cached = (await warm.execute("a", lambda _: [cls(value=value, beside=beside)])).state
    assert cached == value
    assert repr((await cold.load("a")).state) == repr(cached)
    assert not warnings_in(caplog)


def holder(annotation, make):
    """A repository's options for a state with one field, which `make` gives."""
    state = make_dataclass("State", [("held", annotation)])
    return {
        "initial": lambda: state(None),
        "evolve": lambda *_: state(make()),
        "snapshots": Snapshots(state, every=1),
    }


@pytest.mark.parametrize(
    ("annotation", "make", "named"),
    [
        (deque[int], lambda: deque([1], maxlen=3), "held comes back without its maxlen"),
        (dict[str, int], lambda: defaultdict(int), "held has the type defaultdict"),
        (dict[str, int], lambda: Counter("a"), "held has the type Counter"),
        (defaultdict[str, int], lambda: defaultdict(lambda: 7), "held has a part or a setting"),
        (list[str], Tags, "held has the type Tags"),
        (set[str], lambda: {Colour.RED}, "held[] has the type Colour"),
        (dict[str, int], lambda: {Colour.RED: 1}, "held[] has the type Colour"),
        (Pair, lambda: Pair("a", Colour.RED), "held has a part or a setting that has the type C"),
        (float, lambda: 1, "held has the type int"),
        (datetime, lambda: TWICE.replace(tzinfo=Shifting()), "held comes back without its zone"),
        (Line, lambda: noted(Line()), "held.note does not come back"),
        (list[Line], lambda: [Line()] * 2, "held[] is also held elsewhere"),
        (SecretStr, lambda: SecretStr("hush"), "held has a part"),
    ],
)
async def test_a_state_that_json_would_alter_is_not_saved(site, caplog, annotation, make, named):
    accounts = await site.accounts(**holder(annotation, make))
    caplog.clear()  # Connecting warns of some server releases.
    for id in "ab":
        await accounts.execute(id, deposit(1))
    (warning,) = warnings_in(caplog)
    assert f"State.{named}" in warning and "hush" not in warning
    bucket = f"KV_natsoc-snapshots-{site.stream}"
    assert "error" in await site.api("STREAM.INFO", stream=bucket, check=False)


@dataclass
class Recent:
    amounts: deque[int] = field(default_factory=partial(deque, maxlen=3))


@dataclass
class Restored:
    amounts: Annotated[deque[int], AfterValidator(lambda items: deque(items, maxlen=3))] = field(
        default_factory=partial(deque, maxlen=3)
    )

    @cached_property
    def limit(self):
        return self.amounts.maxlen


@pytest.mark.parametrize(("state", "folded"), [(Recent, 8), (Restored, 3)])
async def test_a_snapshot_never_changes_an_answer(site, state, folded):
    calls = []

    def evolve(recent, event):
        calls.append(getattr(recent, "limit", None))
        recent.amounts.append(event.cents)
        return recent

    options = {"initial": state, "evolve": evolve, "snapshots": Snapshots(state, every=5)}
    accounts = await site.accounts(**options)
    for cents in range(8):
        await accounts.execute("a", deposit(cents))
    calls.clear()
    assert list((await (await site.accounts(**options)).load("a")).state.amounts) == [5, 6, 7]
    assert len(calls) == folded


async def test_a_snapshot_that_was_only_checked_for_equality_is_ignored_and_replaced(site):
    calls = []
    options = {
        "initial": Account,
        "evolve": lambda same, event: calls.append(event) or same,
        "snapshots": Snapshots(Account, every=1),
    }
    await (await site.accounts(**options)).execute("a", deposit(1))
    bucket = f"KV_natsoc-snapshots-{site.stream}"
    message = (await site.api("STREAM.MSG.GET", {"seq": 1}, stream=bucket))["message"]
    older = {**json.loads(b64decode(message["data"]))}
    del older["crc"], older["exact"]
    await site.foreign(message["subject"], add_checksum(json.dumps(older).encode()[1:]))

    for folded in (1, 0):
        calls.clear()
        await (await site.accounts(**options)).load("a")
        assert len(calls) == folded


def test_given_refuses_and_changes_what_a_store_would():
    options = {"initial": lambda: "", "evolve": lambda _, event: event.value}
    secret = event_with(SecretStr)(value="a")
    coloured = event_with(str | Colour)(value=Colour.RED)
    when = given(**options).when(lambda _: secret)
    for case in (lambda: given(secret, **options), lambda: when.then(secret)):
        with pytest.raises(InvalidInput, match="JSON changes value"):
            case()
    when.then_raises(InvalidInput, match="JSON changes value")
    with pytest.raises(AssertionError):
        when.then_raises(ValueError)

    assert type(given(**options).when(lambda _: coloured).then(coloured)) is str
    assert type(given(coloured, **options).when(lambda _: None).then()) is str
