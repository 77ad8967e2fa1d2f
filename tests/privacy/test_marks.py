"""What can be marked, and what is refused before it could be stored in the clear."""

import subprocess
import sys
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    create_model,
    field_validator,
    model_serializer,
    model_validator,
)
from pydantic.alias_generators import to_camel
from typing_extensions import TypeAliasType, TypedDict

from natsoc import ANY, Event, EventStore, InvalidInput, Log, Repository, Snapshots
from natsoc.privacy import Erased, Keyring, Personal
from natsoc.testing import given
from tests.privacy.support import MASTER_KEY, SUBJECTS, Address, Registered, evolve, live_keys

Secret = Annotated[str, Personal("")]


def store_of(events, log=None, **options):
    log = log or Log("S")
    return EventStore(log, "other", events | Erased, keyring=Keyring(log, [MASTER_KEY]), **options)


def event_with(annotation, default=..., **others):
    return create_model("Noted", __base__=Event, value=(annotation, default), **others)


async def round_trip(shop, event, owner="1", **options):
    """The event as it is read, and as it is read after an erasure."""
    store = EventStore(shop.log, "other", type(event) | Erased, keyring=shop.keyring, **options)
    await store.append("1", [event], expect=0)
    before = (await store.read("1")).events[0].data
    await shop.keyring.erase(owner)
    return before, (await store.read("1")).events[0].data


class Inner(BaseModel):
    name: Secret


@dataclass
class InnerData:
    name: Secret


class InnerDict(TypedDict):
    name: Secret


class Card(BaseModel):
    kind: Literal["card"] = "card"
    holder: str


class Cash(BaseModel):
    kind: Literal["cash"] = "cash"


class Chain(Event):
    name: Secret
    parent: "Chain | None" = None


@pytest.mark.parametrize(
    "event",
    [
        *map(event_with, (Inner, InnerData, InnerDict, list[Secret], dict[str, Secret])),
        event_with(Secret | None),
        event_with(Annotated[Inner, PlainValidator(lambda v: v), PlainSerializer(vars)]),
        event_with(Annotated[Address, Personal(None)] | None, other=(Address, ...)),
        event_with(list[Annotated[Secret, Field(max_length=5)]]),
        event_with(list[Annotated[Secret, PlainValidator(str)]]),
        event_with(
            Annotated[Annotated[Card | Cash, Personal(None)] | None, Field(discriminator="kind")]
        ),
        event_with(TypeAliasType("Email", Secret)),
        event_with(Inner, other=(Inner, ...)),
        event_with(Annotated[Inner | None, Personal(None)]),
        event_with(Annotated[Secret, Personal("x")]),
        event_with(str, Personal("")),
        Chain,
    ],
    ids=lambda event: str(next(iter(event.model_fields.values())).annotation),
)
def test_a_mark_that_would_not_be_honoured_is_refused(event):
    with pytest.raises(InvalidInput, match="mark a whole field"):
        store_of(event)
    with pytest.raises(InvalidInput, match="mark a whole field"):
        EventStore(Log("S"), "other", event)


class Checked(Event):
    email: Secret

    @field_validator("email")
    @classmethod
    def has_at(cls, email):
        assert "@" in email
        return email


class Reshaped(Event):
    email: Secret

    @model_serializer
    def reshape(self):
        return {"contact": self.email}


@pytest.mark.parametrize(
    ("event", "why"),
    [
        (event_with(Annotated[str, Personal(None)]), "does not accept its replacement None"),
        (event_with(Annotated[str, Personal(""), Field(min_length=3)]), "does not accept"),
        (event_with(Annotated[str, Field(min_length=3), Personal("")]), "does not accept"),
        (Checked, "Checked.email does not accept"),
        (event_with(Annotated[str, Personal("", owner="who")]), "no field of that name"),
        (event_with(Annotated[str, Personal("", owner="value")]), "cannot be an owner"),
        (event_with(Annotated[str, Personal("", owner="who")], who=(Secret, ...)), "an owner"),
        (event_with(Annotated[str, Personal(""), Field(exclude=True)]), "exclude"),
        (Reshaped, "model_serializer"),
        (create_model("Again", __base__=Registered, email=(str, "")), "in a base class"),
    ],
)
def test_a_mark_that_cannot_work_is_refused(event, why):
    with pytest.raises(InvalidInput, match=why):
        store_of(event)


def test_a_store_that_could_not_erase_is_refused():
    log = Log("S")
    keyring = Keyring(log, [MASTER_KEY])
    with pytest.raises(InvalidInput, match="Registered.email is Personal.*needs keyring"):
        EventStore(log, "customer", Registered | Erased)
    with pytest.raises(InvalidInput, match="must include natsoc.privacy.Erased"):
        EventStore(log, "customer", Registered, keyring=keyring)
    with pytest.raises(InvalidInput, match="out of the layout"):
        store_of(Registered, layout="{store}.{id}.{email}.{type}")
    for wrong in (Keyring(Log("S"), [MASTER_KEY]), MASTER_KEY):
        with pytest.raises(InvalidInput, match="own Log"):
            EventStore(log, "customer", Registered | Erased, keyring=wrong)
    store = EventStore(log, "customer", Registered | Erased, keyring=keyring)
    with pytest.raises(InvalidInput, match="snapshot would keep"):
        Repository(store, initial=tuple, evolve=evolve, snapshots=Snapshots(tuple))


async def test_a_mark_behind_a_forward_reference_is_refused_at_the_first_write(shop):
    class Late(Event):
        value: "Annotated[Later | None, Personal(None)]"

    store = EventStore(shop.log, "other", Late)

    class Later(BaseModel):
        pass

    Late.model_rebuild()
    with pytest.raises(InvalidInput, match="needs keyring"):
        await store.append("1", [Late(value=Later())], expect=0)


@pytest.mark.parametrize(
    "keys", [[], MASTER_KEY, None, [b"s3cret" * 3], ["s3cret" * 5 + "ab"], [MASTER_KEY, 7]]
)
def test_a_master_key_is_32_bytes_and_is_never_quoted(keys):
    with pytest.raises(InvalidInput, match="master.key") as refusal:
        Keyring(Log("S"), keys)
    assert "s3cret" not in str(refusal.value)


def test_without_the_extra_the_import_says_how_to_install_it_and_the_core_works():
    program = "import sys; sys.modules['cryptography'] = None; import natsoc; natsoc.EventStore"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
    program += "; import natsoc.privacy"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert 'pip install "natsoc[privacy]"' in done.stderr


@pytest.mark.parametrize(
    ("annotation", "value", "replacement"),
    [
        (Secret, 'Zoë "}, \n\U0001f600', ""),
        (Annotated[Address | None, Personal(None)], Address(street="a"), None),
        (Annotated[Address, Personal({"street": ""})], Address(street="a"), Address(street="")),
        (Annotated[list[Address], Personal([])], [Address(street="a")], []),
        (Annotated[Decimal, Personal(0)], Decimal("12345678901234567.890"), 0),
        (Annotated[int, Personal(0)], 10**30, 0),
        (Annotated[float, Personal(0.0)], 0.1 + 0.2, 0),
        (Annotated[date | None, Personal(None)], date(1990, 2, 3), None),
        (Annotated[datetime | None, Personal(None)], datetime(1990, 2, 3, tzinfo=UTC), None),
        (Annotated[bytes, Personal(b"")], b"raw", b""),
        (Annotated[str, Personal("-"), Field(max_length=5)], "abc", "-"),
        (Annotated[str | None, Personal(None), Field(max_length=5)], "abc", None),
        (Annotated[str, Personal("-"), PlainValidator(str)], "abc", "-"),
        (
            Annotated[Card | Cash, Personal(Cash()), Field(discriminator="kind")],
            Card(holder="a"),
            Cash(),
        ),
    ],
)
async def test_a_value_of_any_type_comes_back_until_it_is_erased(
    shop, annotation, value, replacement
):
    before, after = await round_trip(shop, event_with(annotation)(value=value))
    assert (before.value, str(before.value), after.value) == (value, str(value), replacement)


async def test_aliases_and_strictness_are_kept(shop, site):
    class Named(Event):
        model_config = ConfigDict(alias_generator=to_camel, extra="forbid", strict=True)
        full_name: Secret
        born_on: Annotated[date | None, Personal(None)]

    event = Named(fullName="Zoë", bornOn=date(1990, 2, 3))
    assert await round_trip(shop, event) == (event, Named(fullName="", bornOn=None))
    assert (await site.message(1))[1] == b'{"fullName":"","bornOn":null}'


async def test_the_layout_and_the_headers_see_only_replacements(shop, site):
    class Joined(Event):
        region: str
        email: Annotated[str, Personal("nobody@gone")]

        @property
        def domain(self):
            return self.email.partition("@")[2]

    await round_trip(
        shop,
        Joined(region="eu", email="zoe@private"),
        layout="{store}.{id}.{region}.{domain}.{type}",
        headers=lambda event: {"To": getattr(event, "email", "all")},
    )
    subject, _, headers = await site.message(1)
    erased, _, _ = await site.message(2)
    assert (subject, headers["To"]) == ("other.1.eu.gone.Joined", "nobody@gone")
    assert erased == "other.1.eu.gone.Erased"


@pytest.mark.parametrize("owner", ["a.b >*", "Zoë,=41 x", "é" * 128, 7], ids=lambda o: str(o)[:8])
async def test_any_id_can_be_an_owner_and_reaches_no_other(shop, owner):
    kind = event_with(Annotated[str, Personal("", owner="who")], who=(str | int, ...))
    await shop.register("a", "stays")
    before, after = await round_trip(shop, kind(value="v", who=owner), owner)
    assert (before.value, after.value, await shop.customer("a")) == ("v", "", ("stays",))


async def test_erased_goes_to_a_subject_that_the_stream_takes(site):
    class Moved(Event, name="was.moved"):
        region: str
        floor: int
        street: Secret

    log = await site.log(subjects=["shop.eu.>", "shop.us.>"])
    keyring = Keyring(log, [MASTER_KEY])
    layout = "shop.{region}.{id}.{type}.{floor}"
    store = EventStore(
        log, "shop", Moved | Erased, layout=layout, guard_filter="shop.*.{id}.>", keyring=keyring
    )
    await store.append("1", [Moved(region="us", floor=3, street="Elm St")], expect=0)
    await keyring.erase("1")
    first, erased = (await store.read("1")).events
    assert (first.data.street, erased.subject) == ("", "shop.us.1.Erased.3")


async def test_a_value_needs_an_owner(shop):
    marked = Annotated[str | None, Personal(None, owner="who")]
    kind = event_with(marked, who=(str | None, None))
    store = EventStore(shop.log, "other", kind | Erased, keyring=shop.keyring)
    with pytest.raises(InvalidInput, match="Noted.who, the owner of value, must be text"):
        await store.append("1", [kind(value="v")], expect=0)
    await store.append("1", [kind(value=None)], expect=0)
    assert (await store.read("1")).events[0].data == kind(value=None)


async def test_an_event_that_would_be_unreadable_once_erased_is_not_stored(shop, site):
    class Gift(Event):
        giver: str
        taker: str
        sender: Annotated[str, Personal("", owner="giver")]
        receiver: Annotated[str, Personal("", owner="taker")]

        @model_validator(mode="after")
        def both_or_neither(self):
            assert bool(self.sender) == bool(self.receiver)
            return self

    store = EventStore(shop.log, "other", Gift | Erased, keyring=shop.keyring)
    with pytest.raises(InvalidInput, match="with the replacement of sender"):
        await store.append("1", [Gift(giver="a", taker="b", sender="A", receiver="B")], expect=0)
    assert await site.count() == 0


async def test_marked_values_have_a_stated_limit(shop, site):
    await shop.register("fits", "x" * 44_000)
    with pytest.raises(InvalidInput, match="60,000 fit"):
        await shop.register("large", "x" * 45_000)
    assert await live_keys(site) == {"fits.customer.fits.0"}


async def test_a_command_cannot_decide_on_erased(shop):
    with pytest.raises(InvalidInput, match="call keyring.erase"):
        await shop.customers.execute("c9", lambda _: Erased(owner="c9"))


async def test_an_upcast_sees_the_value_and_then_the_replacement(shop, open_shop, site, caplog):
    class Renamed(Event, name="Registered", revision=2):
        contact: Secret

        @classmethod
        def upcast(cls, data, revision):
            return {"contact": data["email"].upper()}

    await shop.register("c9", "zoe")
    log = await site.log(subjects=SUBJECTS)
    store = EventStore(log, "customer", Renamed | Erased, keyring=Keyring(log, [MASTER_KEY]))
    caplog.clear()  # Connecting to an older server warns.
    await store.append("c9", [Renamed(contact="new")], expect=ANY)
    assert [event.data.contact for event in (await store.read("c9")).events] == ["ZOE", "new"]
    await shop.keyring.erase("c9")
    assert [event.data.contact for event in (await store.read("c9", until=2)).events] == ["", ""]
    assert not caplog.records


def test_given_needs_no_keyring():
    event = Registered(email="zoe")
    assert given(initial=tuple, evolve=evolve).when(lambda _: event).then(event) == ("zoe",)
