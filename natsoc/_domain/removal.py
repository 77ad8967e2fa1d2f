"""Closing an aggregate for good."""

from contextvars import ContextVar

from natsoc._domain.event import Event
from natsoc._errors import AggregateRemoved
from natsoc._format.tenants import own_id, quoted


class Removed(Event):
    """The aggregate was closed for good by `remove`. Projections get it, and `evolve` never does.

    A store that has an event of this name already lists a subclass with another name instead.
    """


in_handler = ContextVar("natsoc handler", default=False)
"""A projection's handler can be given an event long after its aggregate was removed. Its loads
still give the state, or it would fail on that event for ever."""


def removed(store: str, id: str) -> AggregateRemoved:
    return AggregateRemoved(
        f"{store} {quoted(id)} has been removed for good, and takes no more commands; use "
        "another id",
        store=store,
        aggregate_id=own_id(id),
    )


def purged(store: str, id: str) -> AggregateRemoved:
    return AggregateRemoved(
        f"{store} {quoted(id)} has been removed, and its history purged; import the purge's "
        "file into another stream to read it",
        store=store,
        aggregate_id=own_id(id),
    )
