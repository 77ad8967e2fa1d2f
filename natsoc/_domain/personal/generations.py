"""Which key each owner's next value goes under, as an aggregate's history tells it.

An owner's keys in an aggregate are numbered. An erasure ends the key in use, and any later value
goes under the next one.
"""

from collections.abc import Mapping
from typing import NamedTuple


class Generation(NamedTuple):
    number: int = 0
    is_used: bool = False
    """Whether an event names this generation's key, and no `Erased` has followed."""


Generations = Mapping[str, Generation]
"""Each owner's generation. The mapping is shared between states, and so never changed."""

FIRST = Generation()


def after_erasure(generation: Generation) -> Generation:
    if generation.is_used:
        return Generation(generation.number + 1)
    return generation
