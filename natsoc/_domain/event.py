"""The base class of events."""

from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict

from natsoc._checks import check_count
from natsoc._errors import InvalidInput
from natsoc._format.headers import plain
from natsoc._format.subjects import is_token


class Event(BaseModel):
    """A fact, stored as its plain JSON under the class's name.

    Class arguments: `name` to store it under another, `aliases` for names that it had before, and
    `revision`, raised whenever `upcast` is needed to read older data.
    """

    model_config = ConfigDict(frozen=True)

    __event_name__: ClassVar[str] = "Event"
    __event_revision__: ClassVar[int] = 1
    __event_aliases__: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(
        cls,
        *,
        name: str | None = None,
        revision: int = 1,
        aliases: Sequence[str] = (),
        **options: Any,
    ) -> None:
        super().__init_subclass__(**options)
        if "[" in cls.__name__:  # pydantic's subclass for Changed[int] is the same event.
            return
        if isinstance(aliases, str) or not isinstance(aliases, Iterable):
            raise InvalidInput(f"aliases is a tuple of names; write aliases=({aliases!r},)")
        cls.__event_name__ = cls.__name__ if name is None else name
        cls.__event_revision__ = check_count("revision", revision, least=1)
        cls.__event_aliases__ = tuple(aliases)
        for text in (cls.__event_name__, *cls.__event_aliases__):
            if not is_token(text):
                raise InvalidInput(
                    f"event name {text!r} is malformed; use no dots, wildcards or white space"
                )
        cls.__event_name__ = plain(cls.__event_name__)

    @classmethod
    def upcast(cls, data: dict[str, Any], revision: int) -> dict[str, Any]:
        """Turn data stored at an older `revision` into today's, in one step.

        An event from another writer counts as revision 1, so its data may already be today's.
        """
        return data


E = TypeVar("E", bound=Event)


def as_list(events: Iterable[E] | E | None) -> list[E]:
    """What a decision returned. A model is itself iterable, so it is told apart first."""
    if type(events) is list:
        return events.copy()
    if events is None:
        return []
    if isinstance(events, Event):
        return [events]
    if not isinstance(events, Iterable) or isinstance(
        events, str | bytes | Mapping | Set | BaseModel
    ):
        found = f"{events.__name__} itself; call it" if hasattr(events, "__name__") else None
        raise InvalidInput(f"expected a list of events, not {found or type(events).__name__}")
    return list(events)
