"""Which key each owner's next value goes under, as an aggregate's history tells it."""

from collections.abc import Mapping
from typing import NamedTuple


class Generation(NamedTuple):
    number: int = 0
    is_used: bool = False
    """Whether an event names its key, and no `Erased` has followed."""


Generations = Mapping[str, Generation]
"""By owner. It is shared between states, and so never changed."""

FIRST = Generation()


def after_erasure(generation: Generation) -> Generation:
    return Generation(generation.number + generation.is_used, is_used=False)
