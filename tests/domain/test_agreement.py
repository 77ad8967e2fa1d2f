"""For generated types, every way to a state gives the same one, down to what `==` passes over."""

import asyncio
from collections import Counter, OrderedDict, defaultdict, deque
from copy import deepcopy
from dataclasses import make_dataclass
from datetime import UTC, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import StrEnum
from itertools import count
from typing import Any
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given as for_all
from hypothesis import settings
from hypothesis import strategies as st
from pydantic import BaseModel, create_model

from natsoc import Event, EventStore, InvalidInput, Log, Repository, Snapshots
from natsoc.testing import given

OSLO = ZoneInfo("Europe/Oslo")


class Colour(StrEnum):
    RED = "red"


class Tags(list):
    pass


zones = st.sampled_from([None, UTC, OSLO, timezone(timedelta(hours=2))])
moments = st.sampled_from([(2027, 10, 31, 2, 30), (2027, 3, 28, 2, 30), (2027, 10, 30, 12)])
datetimes = st.builds(
    lambda at, zone, fold: datetime(*at, tzinfo=zone, fold=fold), moments, zones, st.integers(0, 1)
)
words = st.sampled_from(["a", "red", Colour.RED])

# A kind is an annotation, and the values that a program might keep under it.
scalars = st.sampled_from(
    [
        (int, st.integers() | st.booleans()),
        (float, st.floats(allow_nan=False, allow_infinity=False) | st.integers(0, 3)),
        (Decimal, st.decimals(allow_nan=False, allow_infinity=False)),
        (str, words),
        (str | Colour, words),
        (datetime, datetimes),
        (time, st.builds(time, st.just(9), tzinfo=zones)),
        (Any, st.sampled_from([None, 1, "a", Colour.RED, [1.5], (1,), OrderedDict(a=1)])),
    ]
)


def containers(kind):
    inner, values = kind
    lists = st.lists(values, max_size=3)
    dicts = st.dictionaries(words, values, max_size=2)
    plain = make_dataclass("Part", [("item", inner)])
    model = create_model("Part", item=(inner, ...))

    def with_note(item):
        part = plain(item)
        part.note = 1
        return part

    return st.sampled_from(
        [
            (list[inner], lists | lists.map(Tags) | values.map(lambda one: [one, one])),
            (tuple[inner, ...], lists.map(tuple)),
            (deque[inner], st.builds(deque, lists, st.sampled_from([None, 3]))),
            (dict[str, inner], dicts | dicts.map(OrderedDict)),
            (dict[str, int], st.sampled_from([dict, Counter, lambda: defaultdict(int)]).map(call)),
            (inner | None, values | st.none()),
            (plain, values.map(plain) | values.map(with_note)),
            (model, values.map(lambda item: model.model_construct(item=item))),
        ]
    )


def call(function):
    return function()


kinds = st.recursive(scalars, lambda inner: inner.flatmap(containers), max_leaves=3)


def stirred(value):
    """What an `evolve` may do to a value, which brings out any difference in it."""
    if isinstance(value, datetime):
        return value + timedelta(hours=13)
    if isinstance(value, list | deque) and value:
        value[0] = stirred(value[0])
        value.append(deepcopy(value[-1]))
    elif isinstance(value, dict):
        value.update({key: stirred(item) for key, item in value.items()})
    elif hasattr(value, "item"):
        value.item = stirred(value.item)
    return value


def described(value):
    """A form that shows every difference. It shares no code with natsoc's own comparison."""
    if isinstance(value, datetime | time):
        rules = value.tzinfo is OSLO
        return value.isoformat(), rules, value.fold if rules or not value.tzinfo else 0
    if isinstance(value, dict):
        parts = [getattr(value, "default_factory", None), *map(described, value.items())]
    elif isinstance(value, list | tuple | deque):
        parts = [getattr(value, "maxlen", None), *map(described, value)]
    elif hasattr(value, "item") or hasattr(value, "held"):
        parts = described(vars(value))
    else:
        parts = repr(value)
    return type(value).__name__, parts


@pytest.mark.long
def test_a_snapshot_the_cache_a_replay_and_given_agree(natsoc_url, natsoc_stream, site):
    log = Log(natsoc_stream, subjects=["s.>"], timeout=30)
    numbers = count()
    outcomes = Counter()

    async def check(state_type, held, event_type, events):
        name = f"n{next(numbers)}"
        folded = []
        store = EventStore(log, name, event_type, layout="s.{store}.{id}")

        def initial():
            make = state_type.model_construct if issubclass(state_type, BaseModel) else state_type
            return make(held=deepcopy(held), last=None)

        def evolve(state, event):
            folded.append(event)
            state.held = stirred(state.held)
            state.last = event.value
            return state

        def repository(**options):
            return Repository(store, initial=initial, evolve=evolve, **options)

        snapshots = Snapshots(state_type, every=2)
        stored = []
        cached = repository(snapshots=snapshots)
        for event in events:
            try:
                executed = await cached.execute("a", lambda _, event=event: event)
            except InvalidInput:
                with pytest.raises(InvalidInput):
                    given(event, initial=initial, evolve=evolve)
                outcomes["refused"] += 1
                continue
            before = given(*stored, initial=initial, evolve=evolve)
            states = [executed.state, before.when(lambda _, event=event: event).then(event)]
            states += [(await each.load("a")).state for each in (cached, repository())]
            stored.append(event)
            folded.clear()
            states.append((await repository(snapshots=snapshots).load("a")).state)
            assert [described(state) for state in states] == [described(states[0])] * 5
            if len(stored) > 2:
                outcomes["replayed" if len(folded) == len(stored) else "from a snapshot"] += 1

    @settings(max_examples=150)
    @for_all(kinds, kinds, st.booleans(), st.data())
    def agree(state_kind, event_kind, as_model, data):
        fields = {"held": state_kind[0], "last": event_kind[0] | None}
        state_type = make_dataclass("State", fields.items())
        if as_model:
            state_type = create_model("State", **{n: (kind, ...) for n, kind in fields.items()})
        event_type = create_model("Noted", __base__=Event, value=(event_kind[0], ...))
        values = data.draw(st.lists(event_kind[1], min_size=4, max_size=4))
        events = [event_type(value=value) for value in values]
        runner.run(check(state_type, data.draw(state_kind[1]), event_type, events))

    with asyncio.Runner() as runner:
        connection = log.connect(natsoc_url)
        runner.run(connection.__aenter__())
        try:
            agree()
        finally:
            runner.run(connection.__aexit__(None, None, None))
    assert outcomes.keys() == {"refused", "replayed", "from a snapshot"}, outcomes
