from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from typing import Annotated, Generic, TypeVar, Union
from uuid import UUID, uuid4

import pytest
from pydantic import ConfigDict, Field, ValidationError
from typing_extensions import TypeAliasType

from natsoc import DecodeError, Event, EventStore, InvalidInput, Log, Repository
from tests.domain.support import Deposited, Withdrawn, amounts, deposits, versions


class Paid(Event, name="paid", revision=3, aliases=("charged",)):
    cents: int
    revision_seen: int = 0

    @classmethod
    def upcast(cls, data, revision):
        cents = data["euros"] * 100 if "euros" in data else data["cents"]
        return {"cents": cents, "revision_seen": revision}


def test_an_event_is_frozen():
    with pytest.raises(ValidationError, match="frozen"):
        Deposited(cents=1).cents = 2


async def test_an_event_is_stored_as_its_plain_json_under_its_name(site, log):
    store = EventStore(log, "account", Deposited | Paid)
    await store.append("a", [Deposited(cents=1), Paid(cents=2)], expect=0)
    subject, data, headers = await site.message(1)
    assert (subject, data) == ("account.a.Deposited", b'{"cents":1}')
    assert "Natsoc-Revision" not in headers
    subject, _, headers = await site.message(2)
    assert (subject, headers["Natsoc-Revision"]) == ("account.a.paid", "3")


async def test_older_revisions_and_names_are_upcast_and_the_present_one_is_not(site, log):
    class Charged(Event, name="charged"):
        euros: int

    class PaidBefore(Event, name="paid", revision=2):
        cents: int

    old = EventStore(await site.log(), "account", Charged | PaidBefore)
    await old.append("a", [Charged(euros=1), PaidBefore(cents=2)], expect=0)
    await site.foreign("account.a.paid", {"cents": 3})
    store = EventStore(log, "account", Paid)
    await store.append("a", [Paid(cents=4)], expect=3)

    read = [(r.data.cents, r.data.revision_seen) for r in (await store.read("a")).events]
    assert read == [(100, 1), (2, 2), (3, 1), (4, 0)]
    with pytest.raises(DecodeError, match="revision 3 .* deploy the newer code"):
        await old.read("a")


@pytest.mark.parametrize(
    ("name", "data", "why"),
    [
        ("Closed", b"{}", "'Closed' is unknown"),
        ("Deposited", b"\xff", "is no Deposited"),
        ("Deposited", b"", "is no Deposited"),
        ("Deposited", b'{"cents":"many"}', "is no Deposited"),
        ("Deposited", b"[" * 100_000, "is no Deposited"),
        ("charged", b"[1]", "is no Paid"),
    ],
    ids=["unknown", "not JSON", "empty", "wrong type", "deep", "upcast raises"],
)
async def test_an_unreadable_event_is_a_decode_error_that_says_where(site, log, name, data, why):
    store = EventStore(log, "account", Deposited | Paid)
    await store.append("a", deposits(1), expect=0)
    await site.foreign(f"account.a.{name}", data)
    for call in (store.read, Repository(store, initial=int, evolve=lambda n, _: n + 1).load):
        with pytest.raises(DecodeError, match=why) as caught:
            await call("a")
        assert (caught.value.subject, caught.value.sequence) == (f"account.a.{name}", 2)


async def test_an_ignored_event_is_passed_over_and_counts_as_a_version(site):
    store = await site.store(ignore=["Viewed"])
    counts = Repository(store, initial=int, evolve=lambda n, _: n + 1)
    await site.foreign("account.a.Viewed", b"not even JSON")
    await store.append("a", deposits(2), expect=1)
    await site.foreign("account.a.Viewed", b"")
    history = await store.read("a")
    loaded = await counts.load("a")
    assert (amounts(history), versions(history), history.version) == ([2], [2], 3)
    assert (loaded.state, loaded.version) == (1, 3)


async def test_an_empty_payload_is_an_event_with_no_fields(site, log):
    class Closed(Event):
        pass

    await site.foreign("account.a.Closed", b"")
    assert (await EventStore(log, "account", Closed).read("a")).events[0].data == Closed()


async def test_rich_fields_and_field_aliases_come_back_equal(site, log):
    class Colour(Enum):
        RED = "red"

    class Rich(Event):
        model_config = ConfigDict(strict=True)
        order_id: UUID = Field(alias="orderId")
        at: datetime
        price: Decimal
        lines: tuple[Deposited, ...]
        colours: frozenset[Colour]

    event = Rich(
        orderId=uuid4(),
        at=datetime.now(UTC),
        price=Decimal("0.10"),
        lines=(Deposited(cents=10**30),),
        colours=frozenset(Colour),
    )
    store = EventStore(log, "account", Rich)
    await store.append("a", [event], expect=0)
    assert (await store.read("a")).events[0].data == event
    assert (await site.message(1))[1].startswith(b'{"orderId":')


async def test_a_subclass_has_a_name_of_its_own_and_a_generic_event_keeps_its(site, log):
    T = TypeVar("T")

    class Changed(Event, Generic[T], name="changed", revision=2):
        value: T

    class PaidLate(Paid, revision=1):
        pass

    store = EventStore(log, "account", Changed[int] | PaidLate | Paid)
    await store.append("a", [Changed[int](value=1), PaidLate(cents=1)], expect=0)
    subject, _, headers = await site.message(1)
    assert (subject, headers["Natsoc-Revision"]) == ("account.a.changed", "2")
    assert (await site.message(2))[0] == "account.a.PaidLate"


def test_an_upcast_that_would_never_be_called_is_refused_when_the_store_is_made():
    class Upcasting:
        @classmethod
        def upcast(cls, data, revision):
            return data

    class Inherits(Paid):
        pass

    class InheritsFromAfar(Inherits, name="paid"):
        pass

    class Mixed(Upcasting, Event):
        pass

    class Own(Event):
        upcast = classmethod(lambda cls, data, revision: data)

    for cls in (Inherits, InheritsFromAfar, Mixed, Own):
        with pytest.raises(InvalidInput, match=rf"class {cls.__name__}\(\.\.\., revision=N\)"):
            EventStore(Log("S"), "account", Deposited | cls)


async def test_a_subclass_that_states_its_revision_uses_the_upcast_that_it_inherits(site, log):
    class PaidLate(Paid, revision=3):
        pass

    await site.foreign("account.a.PaidLate", {"euros": 3})
    assert amounts(await EventStore(log, "account", PaidLate).read("a")) == [300]


@pytest.mark.parametrize("dropped", ["note", 5, [5]])
def test_dropped_takes_only_a_sequence_of_names(dropped):
    with pytest.raises(InvalidInput, match="dropped"):

        class Noted(Event, dropped=dropped):
            pass


async def test_events_may_be_any_spelling_of_a_union(site):
    for id, events in enumerate(
        [
            Union[Deposited, Withdrawn],  # noqa: UP007
            Annotated[Deposited | Withdrawn, "note"],
            TypeAliasType("AccountEvent", Deposited | Withdrawn),
        ]
    ):
        log = Log(site.stream, subjects=["account.>"])
        store = EventStore(log, "account", events)
        async with log.connect(site.nc):
            await store.append(id, [Deposited(cents=1), Withdrawn(cents=2)], expect=0)
            assert amounts(await store.read(id)) == [1, 2]
