"""Closing an aggregate for good."""

from contextvars import ContextVar

from natsoc._domain.event import Event
from natsoc._errors import AggregateRemoved
from natsoc._format.tenants import own_id, quoted


class Removed(Event):
    """The event by which `remove` closes an aggregate for good.

    Projections get it, and `evolve` never does. If a store already has an event named `Removed`,
    list a subclass with another name in place of this class.
    """


in_handler = ContextVar("natsoc handler", default=False)
"""True while a projection's handler runs.

A handler can be given an event long after its aggregate was removed. A load there still gives the
state, or the handler would fail on that event for ever.
"""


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
