"""Telling whether one piece of parsed JSON may have been copied from another."""

from collections.abc import Iterator, Sequence

_SHORTEST_PART = 3
"""Shorter texts are in almost any value."""


def texts_in(value: object) -> Iterator[str]:
    """Its keys and its scalars, with no regard to case."""
    if isinstance(value, dict):
        yield from texts_in(list(value.items()))
    elif isinstance(value, list | tuple):
        for part in value:
            yield from texts_in(part)
    elif value not in (None, ""):
        yield str(value).casefold()


def resembles(value: object, originals: Sequence[str]) -> bool:
    """Whether it has one of those texts, or a part of one."""
    return any(
        original in text or (len(text) >= _SHORTEST_PART and text in original)
        for text in texts_in(value)
        for original in originals
    )
