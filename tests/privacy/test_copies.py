"""Every way in which a class can put a marked value somewhere else, or lose its mark."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Generic, NamedTuple, TypeVar

import pydantic
import pytest
from hypothesis import HealthCheck, find, given, settings
from hypothesis import strategies as st
from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    PrivateAttr,
    computed_field,
    field_serializer,
    model_serializer,
    model_validator,
)
from pydantic.alias_generators import to_camel
from typing_extensions import TypeAliasType

from natsoc import Event, EventStore, InvalidInput, Log
from natsoc.privacy import Erased, Keyring, Personal
from tests.privacy.support import MASTER_KEY, release

VALUE = "Zoe.Quillfeather@private.example"
Secret = Annotated[str, Personal("")]
T = TypeVar("T")
FACTORIES_TAKE_DATA = tuple(map(int, pydantic.VERSION.split(".")[:2])) >= (2, 10)


def store_of(cls):
    log = Log("S")
    return EventStore(
        log,
        "other",
        cls | Erased,
        keyring=Keyring(log, [MASTER_KEY]),
        layout="{store}.{id}.{tag}.{type}" if hasattr(cls, "tag") else "{store}.{id}.{type}",
        headers=lambda event: {"Dump": event.model_dump_json()},
    )


def leaks(stored):
    return "quillfeather" in str(stored).lower()


def stored_bytes(store, event):
    """All of the event's message but the ciphertext."""
    draft = store._codec.encode("1", event, "")
    return draft.subject, draft.lines, draft.data


@dataclass(frozen=True)
class Shape:
    """The choices that an event class is made of."""

    place: str = "own"
    alias: str = "none"
    by_name: bool = False
    extra: str = "ignore"
    computed: str = "none"
    copy: str = "none"
    form: str = "same"
    repeat: str = "none"


ALIASES = {
    "none": ({}, "e_mail"),
    "alias": ({"alias": "mail"}, "mail"),
    "validation": ({"validation_alias": "mail"}, "mail"),
    "serialization": ({"serialization_alias": "mail"}, "e_mail"),
    "choices": ({"validation_alias": AliasChoices("mail", "e_mail")}, "mail"),
    "path": ({"validation_alias": AliasChoices("e_mail", AliasPath("note"))}, "e_mail"),
    "shared": ({"alias": "note"}, "note"),
    "generator": ({}, "eMail"),
}
FORMS = {
    "same": str,
    "lower": str.lower,
    "part": lambda text: text.partition("@")[0],
    "within": lambda text: text and f"To: <{text}>",
}
PLACES = ["own", "base", "mixin", "mixin, again", "text mixin, again", "base, again", "generic"]
PLACES += ["generic mixin", "type alias"]
COPIES = ["before", "if blank", "after", "wrap", "extra", "post init", "init", "field serializer"]
COPIES += ["wrap serializer", "model serializer", "private", "back"]
if FACTORIES_TAKE_DATA:
    COPIES.append("factory")


def mostly(usual, *others):
    return st.one_of(st.just(usual), st.sampled_from(others))


shapes = st.builds(
    Shape,
    place=mostly("own", *PLACES),
    alias=mostly("none", *ALIASES),
    by_name=st.booleans(),
    extra=mostly("ignore", "allow", "forbid"),
    computed=mostly("none", "property", "cached"),
    copy=mostly("none", *COPIES),
    form=st.sampled_from(list(FORMS)),
    repeat=mostly("none", "both names", "dump", "dump by alias"),
)


def make_class(shape):
    form = FORMS[shape.form]
    options, _ = ALIASES[shape.alias]
    config = ConfigDict(extra=shape.extra, populate_by_name=shape.by_name)
    if shape.alias == "generator":
        config["alias_generator"] = to_camel
    bases, annotations = declare(shape.place)
    body = {
        "model_config": config,
        "note": "",
        "tag": property(lambda self: f"_{self.e_mail[4:16]}"),
    }
    if options or "again" in shape.place:
        annotations.setdefault("e_mail", str)
        body["e_mail"] = Field("", **options)
    if shape.computed != "none":
        kind = property if shape.computed == "property" else cached_property
        body["shown"] = computed_field(kind(lambda self: form(self.e_mail)), return_type=str)
    body |= copying(shape.copy, form)
    body |= {"__annotations__": annotations | {"note": str}, "__module__": __name__}
    return type(Event)("Noted", bases, body)


def declare(place):
    """The bases, and the class's own annotation of the marked field."""
    if place in ("own", "type alias"):
        return (Event,), {"e_mail": Secret if place == "own" else TypeAliasType("Mail", Secret)}

    class Base(Event):
        e_mail: Secret

    class Mixin:
        e_mail: Secret

    class TextMixin:
        e_mail: "Secret"

    class GenericBase(Event, Generic[T]):
        e_mail: T

    class GenericMixin(Generic[T]):
        e_mail: T

    class FilledMixin(GenericMixin[Secret]):
        pass

    bases = {
        "base": (Base,),
        "mixin": (Mixin, Event),
        "text mixin": (Event, TextMixin),
        "generic": (GenericBase[Secret],),
        "generic mixin": (Event, FilledMixin),
    }
    return bases[place.removesuffix(", again")], {}


def copying(how, form):
    """The members of a class that copy the marked value in that way."""

    def given_in(data):
        return form(next((data[key] for key in ("e_mail", "mail", "eMail") if key in data), ""))

    def fill(self, *_):
        vars(self)["note"] = form(self.e_mail)
        return self

    def init(self, **data):
        BaseModel.__init__(self, **data)
        fill(self)

    def keep(self, _):
        self._kept = self.e_mail

    def before(change):
        return {"copying": model_validator(mode="before")(classmethod(lambda _, d: change(d)))}

    def wrap(cls, data, handler):
        return fill(handler(data))

    def serialize(self, value):
        return form(self.e_mail)

    def serialize_round(self, value, handler):
        return handler(value) or form(self.e_mail)

    ways = {
        "none": dict,
        "before": lambda: before(lambda data: {"note": given_in(data)} | data),
        "if blank": lambda: before(lambda d: d | {"note": d.get("note") or given_in(d)}),
        "extra": lambda: before(lambda data: {"added": given_in(data)} | data),
        "back": lambda: before(lambda d: d | {"e_mail": d.get("note") or given_in(d)}),
        "after": lambda: {"copying": model_validator(mode="after")(lambda self: fill(self))},
        "wrap": lambda: {"copying": model_validator(mode="wrap")(classmethod(wrap))},
        "post init": lambda: {"model_post_init": fill},
        "init": lambda: {"__init__": init},
        "factory": lambda: {"note": Field(default_factory=lambda data: form(data["e_mail"]))},
        "field serializer": lambda: {"copying": field_serializer("note")(serialize)},
        "wrap serializer": lambda: {
            "copying": field_serializer("note", mode="wrap")(serialize_round)
        },
        "model serializer": lambda: {
            "copying": model_serializer(lambda self: {"e_mail": self.e_mail, "x": self.e_mail})
        },
        "private": lambda: {
            "_kept": PrivateAttr(""),
            "model_post_init": keep,
            "copying": field_serializer("e_mail")(lambda self, value: self._kept),
        },
    }
    return ways[how]()


def make_event(cls, shape):
    """An event that is given the value only as that of its marked field."""
    data = {ALIASES[shape.alias][1]: VALUE}
    if shape.repeat == "both names":
        data["e_mail"] = VALUE
    event = cls.model_validate(data)
    if shape.repeat.startswith("dump"):
        event = cls.model_validate(event.model_dump(by_alias="alias" in shape.repeat))
    return event


def outcome(shape):
    try:
        cls = make_class(shape)
        event = make_event(cls, shape)
    except (pydantic.PydanticUserError, ValueError, KeyError):
        return "impossible"
    if not leaks(event.e_mail):
        return "impossible"
    try:
        store = store_of(cls)
    except InvalidInput:
        return "store refused"
    try:
        return "leaked" if leaks(stored_bytes(store, event)) else "encrypted"
    except InvalidInput:
        return "write refused"


thoroughly = settings(max_examples=600, deadline=None, suppress_health_check=list(HealthCheck))


@thoroughly
@given(shapes)
def test_a_class_is_refused_or_its_marked_value_is_in_no_stored_byte(shape):
    assert outcome(shape) != "leaked"


@pytest.mark.parametrize("wanted", ["encrypted", "store refused", "write refused"])
def test_the_generated_classes_reach_every_outcome(wanted):
    find(shapes, lambda s: s.alias != "none" and outcome(s) == wanted, settings=thoroughly)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("copy", COPIES)
def test_a_copy_of_a_marked_value_is_not_stored(copy, form):
    found = outcome(Shape(copy=copy, form=form, extra="allow"))
    assert found.endswith("refused") or (copy, found) == ("back", "encrypted")


@pytest.mark.parametrize(
    "shape",
    [
        Shape(extra="allow", computed="property", repeat="dump"),
        Shape(extra="allow", alias="alias", by_name=True, repeat="both names"),
        Shape(extra="allow", alias="generator", repeat="both names"),
        Shape(alias="shared"),
        *(Shape(place=place) for place in PLACES if "again" in place),
        Shape(place="generic mixin"),
    ],
    ids=repr,
)
def test_a_class_that_would_leak_is_refused_when_its_store_is_made(shape):
    assert outcome(shape) == "store refused"


@pytest.mark.parametrize(
    "shape",
    [
        Shape(place="mixin"),
        Shape(place="base", computed="cached", repeat="dump"),
        Shape(extra="allow"),
        Shape(alias="generator", by_name=True, repeat="both names"),
        Shape(alias="choices", extra="forbid"),
    ],
    ids=repr,
)
async def test_a_harmless_class_is_stored_and_its_message_lacks_the_value(site, shape):
    cls = make_class(shape)
    store = await release(site, cls, headers=lambda event: {"Dump": event.model_dump_json()})
    await store.append("1", [make_event(cls, shape)], expect=0)
    assert (await store.read("1")).events[0].data.e_mail == VALUE
    assert not leaks(await site.message(1))


def test_a_copy_deep_in_a_field_is_refused():
    class Sent(Event):
        email: Secret
        envelope: dict[str, str]

        @model_validator(mode="after")
        def address(self):
            self.envelope.setdefault("to", self.email)
            return self

    with pytest.raises(InvalidInput, match="copies a Personal field into envelope"):
        stored_bytes(store_of(Sent), Sent(email=VALUE, envelope={"from": "shop"}))


def test_a_marked_field_that_is_filled_from_a_clear_one_is_refused():
    cls = make_class(Shape(copy="back"))
    with pytest.raises(InvalidInput, match="brings its value back"):
        stored_bytes(store_of(cls), cls(e_mail="", note=VALUE))


def test_a_field_that_only_happens_to_have_the_value_is_stored():
    class Moved(Event):
        name: Annotated[str, Personal("unknown"), BeforeValidator(str.strip)]
        city: str = ""

    for name in ("Paris", "know"):
        assert b"Paris" in stored_bytes(store_of(Moved), Moved(name=name, city="Paris"))[2]


def test_a_value_that_resembles_a_replacement_with_a_serializer_of_its_own_is_stored():
    @dataclass(frozen=True)
    class Pay:
        euros: int

    def parse(value):
        return value if isinstance(value, Pay) else Pay(int(value.removesuffix(" EUR")))

    write = PlainSerializer(lambda pay: f"{pay.euros} EUR")

    class Hired(Event):
        pay: Annotated[Pay, PlainValidator(parse), write, Personal(Pay(0))]

    for euros in (0, 10):
        assert stored_bytes(store_of(Hired), Hired(pay=Pay(euros)))[2] == b'{"pay":"0 EUR"}'


@dataclass
class Holder:
    name: Secret


class Pair(NamedTuple):
    name: Secret


@pytest.mark.parametrize(
    "inner",
    [Holder, Pair, TypeAliasType("Marked", Annotated[T, Personal("")], type_params=(T,))[str]],
)
def test_a_mark_under_a_plain_validator_is_refused(inner):
    class Noted(Event):
        value: Annotated[inner, PlainSerializer(str), PlainValidator(lambda value: value)]

    with pytest.raises(InvalidInput, match="mark a whole field"):
        store_of(Noted)


def test_a_mark_in_a_value_whose_class_no_annotation_names_is_refused():
    class Card(BaseModel):
        holder: Secret

    class Paid(Event):
        means: list[Annotated[Any, BeforeValidator(Card.model_validate)]]

    with pytest.raises(InvalidInput, match="Personal inside its Card"):
        stored_bytes(store_of(Paid), Paid(means=[Card(holder=VALUE)]))


def test_a_mark_with_no_replacement_is_an_error():
    with pytest.raises((InvalidInput, TypeError), match="no replacement|positional argument"):

        class Noted(Event):
            value: Annotated[str, Personal]

        store_of(Noted)
