"""What JSON does not carry either survives, or is named."""

import json
import time as clock
from base64 import b64decode
from collections import Counter, OrderedDict, defaultdict, deque
from contextvars import ContextVar
from dataclasses import dataclass, field, make_dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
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

from natsoc import Event, EventStore, InvalidInput, Repository, Snapshots
from natsoc._domain.values import digits, payload
from natsoc._format.buckets import add_checksum
from natsoc.testing import given
from tests.domain.support import Account, Deposited, deposit, deposits, store_on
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
    store = EventStore(log, "account", cls := event_with(annotation))
    for version in (0, 1):
        await store.append("a", [cls(value=value)], expect=version)
    return (await store.read("a")).events[0].data.value


@pytest.mark.parametrize("fold", [0, 1])
@pytest.mark.parametrize(
    ("annotation", "wrap"),
    [
        (datetime, lambda at: at),
        (list[datetime], lambda at: [at]),
        (set[datetime], lambda at: {at}),
        (dict[datetime, int], lambda at: {at: 1}),
    ],
)
async def test_a_time_in_an_hour_that_occurs_twice_is_stored_as_its_instant(
    log, annotation, wrap, fold
):
    value = await stored_and_read(log, annotation, wrap(TWICE.replace(fold=fold)))
    assert value == wrap(datetime(2027, 10, 31, fold, 30, tzinfo=UTC))


@pytest.mark.parametrize(
    ("annotation", "value", "named"),
    [
        (str | Colour, Colour.RED, "value has the type Colour, and comes back as str"),
        (list[int | Level], [Level.LOW], "value[] has the type Level"),
        (time, time(9, tzinfo=OSLO), "value comes back without its zone, Europe/Oslo"),
        (datetime, datetime(2027, 1, 1, tzinfo=OSLO), "value comes back without its zone"),
        (datetime, TWICE.replace(tzinfo=timezone(timedelta(hours=1), "CET")), "zone, CET"),
        (datetime, TWICE.replace(tzinfo=None, fold=1), "value comes back changed"),
        (Any, OrderedDict(a=1), "value has the type OrderedDict"),
        (dict[str, Any], {"a": Tags()}, "value[] has the type Tags"),
        (Line, noted(Line()), "value.note does not come back"),
    ],
)
async def test_an_event_that_loses_a_detail_is_stored_with_one_warning(
    log, caplog, annotation, value, named
):
    await stored_and_read(log, annotation, value)
    (warning,) = warnings_in(caplog)
    assert warning.startswith("Noted.value") and named in warning


async def test_an_events_private_attribute_is_named(log, caplog):
    class Noted(Event):
        _by: str = PrivateAttr("")

    (event := Noted())._by = "ann"
    await EventStore(log, "account", Noted).append("a", [Noted(), event], expect=0)
    assert [warning.split(":")[0] for warning in warnings_in(caplog)] == [
        "Noted._by comes back changed"
    ]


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
        tags: list[str] = Field(default_factory=list)

    for module, name in [(payload, "find_losses"), (payload, "_was_filled_in")]:
        monkeypatch.setattr(module, name, lambda *_: pytest.fail("looked"))
    monkeypatch.setattr(digits, "parse_with_digits", lambda *_: pytest.fail("looked"))
    event = Plain(id=uuid4(), colour="red", parts={"a": [Part(price="1.10")]}, weight=0.3)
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


@pytest.mark.parametrize(
    ("annotation", "text"),
    [(tuple[Decimal, Any], f"[{LONG},{LONG}]"), (list[int | Decimal], "[12345678901234567.0]")],
)
async def test_digits_that_cannot_be_restored_are_named(site, log, caplog, annotation, text):
    event = await read_foreign(site, log, event_with(annotation), f'{{"value":{text}}}')
    assert type(event.value[0]) is Decimal
    assert "Noted.value[] was stored as a JSON number" in warnings_in(caplog)[0]


@pytest.mark.parametrize("beside", [0.00001, "was: 1.50, now less"])
@pytest.mark.parametrize(
    ("annotation", "value", "changes"),
    [
        (float | Decimal, Decimal(LONG), False),
        (int | Decimal, Decimal(5), False),
        (bool | Decimal, Decimal(1), False),
        (dict[str, float | Decimal], {"a": Decimal("0.10")}, False),
        (frozenset[float | Decimal], frozenset({Decimal("0.10")}), False),
        (Annotated[Decimal, PlainSerializer(lambda value: float(value))], Decimal(5), True),
    ],
)
async def test_a_decimal_is_the_same_in_the_cache_and_in_a_replay(
    log, caplog, annotation, value, changes, beside
):
    cls = create_model("Noted", __base__=Event, value=(annotation, ...), beside=(Any, ...))
    store = EventStore(log, "account", cls)
    warm, cold = (Repository(store, initial=int, evolve=lambda _, e: e.value) for _ in range(2))
    cached = (await warm.execute("a", lambda _: [cls(value=value, beside=beside)])).state
    assert cached == value
    assert repr((await cold.load("a")).state) == repr(cached)
    assert ["value comes back changed" in text for text in warnings_in(caplog)] == [True] * changes


@pytest.mark.parametrize(
    ("annotation", "factory", "varies"),
    [
        (UUID, uuid4, True),
        (str, lambda: uuid4().hex, True),
        (date, date.today, True),
        (int, lambda: int(clock.time()), True),
        (list[str], list, False),
        (Decimal, lambda: Decimal("0.5"), False),
        (Line, Line, False),
    ],
)
@pytest.mark.parametrize("nested", [None, "model", "dataclass"])
async def test_a_default_that_varies_is_named_when_an_old_event_gets_it(
    site, log, caplog, annotation, factory, varies, nested
):
    added = {"id": (annotation, Field(default_factory=factory))}
    if nested == "model":
        added = {"id": (int, 0), "parts": (list[create_model("Part", **added)], ...)}
    elif nested:
        part = make_dataclass("Part", [("id", annotation, field(default_factory=factory))])
        added = {"id": (int, 0), "parts": (list[part], ...)}
    store = EventStore(log, "account", cls := create_model("Noted", __base__=Event, **added))
    await store.append("new", [cls(parts=[{}]), cls(parts=[])], expect=0)
    await store.read("new")
    assert not warnings_in(caplog)

    await site.foreign("account.old.Noted", {"id": 1, "parts": [{}]} if nested else {})
    for _ in range(2):
        await store.read("old")
    named = ["lacks the field id" in text and "upcast" in text for text in warnings_in(caplog)]
    assert named == [True] * varies


@pytest.mark.parametrize("nested", [False, True])
async def test_reading_calls_no_default_factory_for_a_field_that_was_stored(log, nested):
    user, calls = ContextVar("user"), []

    def current_user():
        calls.append(1)
        return user.get()

    fields = {"by": (str, Field(default_factory=current_user))}
    if nested:
        fields = {"part": (create_model("Part", **fields), ...)}
    store = EventStore(log, "account", cls := create_model("Noted", __base__=Event, **fields))
    token = user.set("clerk")
    await store.append("a", [event := cls(part={}) if nested else cls()], expect=0)
    user.reset(token)
    assert (await store.read("a")).events[0].data == event
    assert len(calls) == 1


async def test_a_default_that_can_be_made_only_once_is_read_and_named(site, log, caplog):
    cls = event_with(int, Field(default_factory=[7].pop))
    assert (await read_foreign(site, log, cls, "{}")).value == 7
    assert "lacks the field value" in warnings_in(caplog)[0]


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
        (datetime, lambda: datetime(2027, 1, 1, tzinfo=OSLO), "held comes back without its zone"),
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


def forgets(account: Account, event: Deposited) -> Account:
    if event.cents:
        return account


def mutates(account: Account, event: Deposited) -> None:
    pass


def closes(account: Account | None, event: Deposited) -> "Account | None":
    return None


@pytest.mark.parametrize("evolve", [forgets, mutates, partial(forgets)])
async def test_an_evolve_that_returns_no_state_is_an_error(site, store, evolve):
    accounts = Repository(store, initial=Account, evolve=evolve)
    text = "evolve returned None for Deposited, which is not a state"
    with pytest.raises(InvalidInput, match=text):
        await accounts.execute("a", deposit(0))
    await store.append("a", deposits(0), expect=0)
    with pytest.raises(InvalidInput, match=f"(?s){text}.*at sequence 1"):
        await accounts.load("a")
    with pytest.raises(InvalidInput, match=text):
        given(*deposits(0), initial=Account, evolve=evolve)


@pytest.mark.parametrize(
    ("initial", "evolve", "warnings"),
    [(Account, closes, 0), (lambda: None, forgets, 0), (Account, lambda *_: None, 1)],
)
async def test_none_may_be_a_state_and_warns_once_where_that_cannot_be_told(
    log, caplog, initial, evolve, warnings
):
    accounts = Repository(store_on(log), initial=initial, evolve=evolve, cache=0)
    assert (await accounts.execute("a", deposit(0, 0))).state is None
    assert (await accounts.load("a")).state is None
    assert ["returned None" in text for text in warnings_in(caplog)] == [True] * warnings


def test_given_refuses_and_changes_what_a_store_would(caplog):
    options = {"initial": lambda: "", "evolve": lambda _, event: event.value}
    secret, coloured = event_with(SecretStr)(value="a"), event_with(str | Colour)(value=Colour.RED)
    when = given(**options).when(lambda _: secret)
    for case in (lambda: given(secret, **options), lambda: when.then(secret)):
        with pytest.raises(InvalidInput, match="JSON changes value"):
            case()
    when.then_raises(InvalidInput, match="JSON changes value")
    with pytest.raises(AssertionError):
        when.then_raises(ValueError)

    assert type(given(**options).when(lambda _: coloured).then(coloured)) is str
    assert type(given(coloured, **options).when(lambda _: None).then()) is str
    assert "Noted.value has the type Colour" in caplog.text
