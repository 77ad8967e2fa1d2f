"""A `default_factory` must give an old event the same value at every read."""

import random
import sys
import time as clock
from collections import deque
from contextvars import ContextVar
from dataclasses import dataclass, field, make_dataclass
from datetime import UTC, date, datetime, time
from decimal import Decimal
from functools import partial
from typing import Annotated
from uuid import UUID, uuid4

import pydantic
import pytest
from pydantic import AliasChoices, BaseModel, Field, create_model
from typing_extensions import TypedDict

from natsoc import DecodeError, Event, EventStore

tenant = ContextVar("tenant", default="none")
REFUSAL = "lacks the field (id|day), whose default_factory .* upcast"


class Day(BaseModel):
    day: date = Field(default_factory=date.today)


def founded():
    return datetime(2020, 1, 1, tzinfo=UTC)


def event_with(**fields):
    return create_model("Noted", __base__=Event, **fields)


async def read_old(site, log, cls, data):
    await site.foreign(f"account.old.{cls.__name__}", data)
    return (await EventStore(log, "account", cls).read("old")).events[0].data


VARYING = [
    (UUID, uuid4),
    (str, lambda: uuid4().hex),
    (date, date.today),
    (datetime, partial(datetime.now, UTC)),
    (int, lambda: int(clock.time())),
    (int, lambda: datetime.now(UTC).year),
    (str, lambda: date.today().isoformat()),
    (str, partial(clock.strftime, "%Y")),
    (bool, lambda: random.random() < 1e-9),
    (str, tenant.get),
    (str, lambda: tenant.get().upper()),
    (Day, Day),
]
FIXED = [
    (list[str], list),
    (Decimal, lambda: Decimal("0.5")),
    (int, lambda: 10**12),
    (datetime, lambda: founded()),
    (datetime, partial(datetime, 2020, 1, 1)),
    (date, lambda: datetime.strptime("2020", "%Y").date()),
    (time, lambda: founded().time()),
]


@pytest.mark.parametrize(("annotation", "factory"), VARYING + FIXED)
@pytest.mark.parametrize("holder", ["event", "model", "dataclass", "typed dict"])
async def test_an_old_event_is_refused_a_default_only_if_that_varies(
    site, log, annotation, factory, holder
):
    added = (annotation, Field(default_factory=factory))
    part = {
        "model": create_model("Part", id=added),
        "dataclass": make_dataclass("Part", [("id", annotation, field(default_factory=factory))]),
        "typed dict": TypedDict("Part", {"id": Annotated[added]}),
    }.get(holder)
    cls = event_with(id=(int, 0), parts=(list[part], ...)) if part else event_with(id=added)
    store = EventStore(log, "account", cls)
    new = cls(parts=[{}]) if part else cls()
    await store.append("new", [new], expect=0)

    await site.foreign("account.old.Noted", {"id": 1, "parts": [{}]} if part else {})
    for _ in range(2):
        if (annotation, factory) in VARYING:
            with pytest.raises(DecodeError, match=REFUSAL):
                await store.read("old")
        else:
            assert (await store.read("old")).version == 1
    assert (await store.read("new")).events[0].data == new


class Node(Event):
    id: UUID = Field(default_factory=uuid4)
    children: deque["Node"] = deque()


async def test_an_event_within_its_own_class_is_looked_at_too(site, log):
    with pytest.raises(DecodeError, match=REFUSAL):
        await read_old(site, log, Node, {"id": str(uuid4()), "children": [{}]})


@dataclass
class Line:
    id: UUID = field(default_factory=uuid4)


async def test_a_missing_field_is_not_taken_for_its_namesake_in_a_dataclass(site, log):
    cls = event_with(id=(int, 0), line=(Line, ...))
    id = uuid4()
    assert (await read_old(site, log, cls, {"line": {"id": str(id)}})).line == Line(id)


async def test_a_namesake_does_not_hide_that_a_dataclass_lacks_its_field(site, log):
    cls = event_with(line=(Line, Field(validation_alias=AliasChoices("line", "old"))))
    with pytest.raises(DecodeError, match=REFUSAL):
        await read_old(site, log, cls, {"id": "id", "old": {}})


@pytest.mark.skipif(pydantic.VERSION.startswith("2.9."), reason="Its factories take no data.")
async def test_a_default_may_be_made_from_the_other_fields_and_from_nothing_else(site, log):
    cls = event_with(net=(int, ...), id=(int, Field(default_factory=lambda data: data["net"] * 2)))
    assert (await read_old(site, log, cls, {"net": 2})).id == 4

    cls = event_with(id=(date, Field(default_factory=lambda data: date.today())))
    with pytest.raises(DecodeError, match=REFUSAL):
        await EventStore(await site.log(), "account", cls).read("old")


async def test_an_upcast_that_gives_old_events_a_value_is_the_cure(site, log):
    class Noted(Event, revision=2):
        id: UUID = Field(default_factory=uuid4)

        @classmethod
        def upcast(cls, data, revision):
            return {"id": UUID(int=0)} | data

    assert (await read_old(site, log, Noted, {})).id == UUID(int=0)


@pytest.mark.parametrize("nested", [False, True])
async def test_reading_calls_no_default_factory_for_a_field_that_was_stored(log, nested):
    user = ContextVar("user")
    calls = []

    def current_user():
        calls.append(1)
        return user.get()

    fields = {"by": (str, Field(default_factory=current_user))}
    if nested:
        fields = {"part": (create_model("Part", **fields), ...)}
    cls = event_with(**fields)
    store = EventStore(log, "account", cls)
    token = user.set("clerk")
    event = cls(part={}) if nested else cls()
    await store.append("a", [event], expect=0)
    user.reset(token)
    assert (await store.read("a")).events[0].data == event
    assert len(calls) == 1


async def test_a_default_that_can_be_made_only_once_is_refused(site, log):
    with pytest.raises(DecodeError, match=REFUSAL):
        await read_old(site, log, event_with(id=(int, Field(default_factory=[7].pop))), {})


async def test_judging_a_default_leaves_the_applications_profiler_in_place(site, log):
    def profiler(*_):
        pass

    cls = event_with(id=(datetime, Field(default_factory=founded)))
    before = sys.getprofile()
    sys.setprofile(profiler)
    try:
        await read_old(site, log, cls, {})
        assert sys.getprofile() is profiler
    finally:
        sys.setprofile(before)
