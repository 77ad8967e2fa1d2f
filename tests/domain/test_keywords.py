"""An event's constructor refuses a keyword that it would pass over. Reading stays lenient."""

import copy
import inspect
import pickle
from typing import Generic, TypeVar
from uuid import UUID, uuid4

import pytest
from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    Field,
    TypeAdapter,
    ValidationError,
    computed_field,
    model_validator,
)
from pydantic.alias_generators import to_camel

from natsoc import Event, EventStore, InvalidInput

T = TypeVar("T")


class Moved(Event):
    note: str = ""


class Inherits(Moved):
    pass


class Ignoring(Moved, extra="ignore"):
    pass


class Changed(Event, Generic[T]):
    note: T | None = None


class WithInit(Moved):
    def __init__(self, text=None, **keywords):
        super().__init__(**keywords | ({"note": text} if text else {}))


class InheritsInit(WithInit):
    pass


class Texts(BaseModel):
    def __init__(self, text=None, **keywords):
        super().__init__(**keywords | ({"note": text} if text else {}))


class InitBefore(Texts, Moved):
    pass


class InitAfter(Moved, Texts):
    pass


class Stamped(Moved):
    id: UUID

    @model_validator(mode="before")
    @classmethod
    def stamp(cls, data):
        return {"id": uuid4()} | data


WITH_INIT = [WithInit, InheritsInit, InitBefore, InitAfter]
CLASSES = [Moved, Inherits, Ignoring, Changed[str], Stamped, *WITH_INIT]


@pytest.mark.parametrize("cls", CLASSES)
def test_a_misspelt_keyword_is_refused_with_the_right_one(cls):
    for _ in range(2):
        with pytest.raises(InvalidInput, match="takes no 'notes'; did you mean note"):
            cls(notes="rent")
        assert cls(note="rent").note == "rent"
        assert cls.model_validate({"notes": "rent"}).note != "rent"


@pytest.mark.parametrize("cls", CLASSES)
def test_validation_passes_over_unknown_members(cls):
    data = {"note": "rent", "gone": 1}
    assert cls.model_validate(data).note == "rent"
    assert cls.model_validate_json('{"note":"rent","gone":1}').note == "rent"
    assert TypeAdapter(list[cls]).validate_python([data])[0].note == "rent"
    with pytest.raises(InvalidInput):
        cls(**data)


@pytest.mark.parametrize("cls", CLASSES)
async def test_a_stored_member_that_the_class_lacks_is_passed_over(site, log, cls):
    store = EventStore(log, "account", cls)
    await site.foreign(f"account.a.{cls.__event_name__}", {"note": "old", "gone": 1})
    await store.append("a", [cls(note="new")], expect=1)
    assert [each.data.note for each in (await store.read("a")).events] == ["old", "new"]


@pytest.mark.parametrize("cls", WITH_INIT)
def test_a_classes_own_init_gets_its_arguments(cls):
    assert cls("rent") == cls(text="rent") == cls.model_validate({"text": "rent"})
    assert (cls("rent").note, cls(text=None).note) == ("rent", "")


def test_extras_are_kept_or_forbidden_as_the_class_says():
    class Open(Moved, extra="allow"):
        pass

    class Closed(Moved, extra="forbid"):
        pass

    assert Open(notes="rent").notes == "rent"
    with pytest.raises(ValidationError, match="extra_forbidden"):
        Closed(notes="rent")


def test_a_field_is_given_only_by_the_names_that_pydantic_reads():
    class Aliased(Event, alias_generator=to_camel):
        paid_by: str = ""
        cents: int = Field(0, validation_alias=AliasChoices("sum", AliasPath("price", "cents")))

    class ByName(Aliased, populate_by_name=True):
        pass

    assert Aliased(paidBy="ann", sum=1) == Aliased(paidBy="ann", price={"cents": 1})
    assert ByName(paid_by="ann", cents=1) == ByName(paidBy="ann", sum=1)
    for keywords in ({"paid_by": "ann"}, {"cents": 1}):
        with pytest.raises(InvalidInput, match="takes no"):
            Aliased(**keywords)


def test_an_event_can_be_made_from_its_dump():
    class Priced(Event, alias_generator=to_camel, populate_by_name=True):
        net_cents: int

        @computed_field
        def gross_cents(self) -> int:
            return self.net_cents * 2

    event = Priced(net_cents=1)
    assert Priced(**event.model_dump()) == Priced(**event.model_dump(by_alias=True)) == event


def test_a_keyword_that_a_validator_looks_up_is_known_though_it_changes_nothing():
    class Sent(Event):
        priority: int = 0

        @model_validator(mode="before")
        @classmethod
        def from_flag(cls, data):
            return data | {"priority": 1} if data.get("urgent") else data

    assert (Sent(urgent=False).priority, Sent(urgent=True).priority) == (0, 1)
    with pytest.raises(InvalidInput, match="did you mean urgent"):
        Sent(urgnet=True)


def test_a_validator_may_go_through_all_keywords():
    class Shouted(Event):
        cents: int = 0

        @model_validator(mode="before")
        @classmethod
        def lower(cls, data):
            return {name.lower(): value for name, value in data.items()}

    with pytest.raises(ValidationError, match="int_parsing"):
        Shouted(Cents="many")
    assert Shouted(CENTS=1).cents == 1
    with pytest.raises(InvalidInput, match="takes no 'EUROS'"):
        Shouted(EUROS=1)


def test_judging_a_keyword_uses_up_no_argument():
    class Packed(Event):
        skus: list[str]
        last: str

        @model_validator(mode="before")
        @classmethod
        def take(cls, data):
            return data | {"last": data["stack"].pop()}

    event = Packed(skus=iter("ab"), stack=["x", "y"])
    assert (event.skus, event.last) == (["a", "b"], "y")


def test_a_forward_reference_to_a_local_class_is_still_resolved():
    class Packed(Event):
        line: "Line | None" = None

    class Bare(Event):
        line: "Line | None" = None

    class Line(BaseModel):
        count: int

    with pytest.raises(InvalidInput, match="takes no 'lines'"):
        Packed(lines={"count": 1})
    assert Packed(line={"count": 1}).line == Line(count=1)
    assert Bare().line is None


def test_an_event_keeps_its_signature_and_can_be_copied():
    event = Moved(note="rent")
    assert list(inspect.signature(Moved).parameters) == ["note"]
    assert pickle.loads(pickle.dumps(event)) == copy.deepcopy(event) == event


async def test_a_misspelt_update_of_a_copy_is_refused_when_it_is_written(log):
    event = Moved().model_copy(update={"notes": "rent"})
    with pytest.raises(InvalidInput, match=r"Moved\.notes does not come back"):
        await EventStore(log, "account", Moved).append("a", [event], expect=0)
