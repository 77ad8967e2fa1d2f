"""Telling whether one piece of parsed JSON may have been copied from another."""

from collections.abc import Iterator, Sequence

_SHORTEST_PART = 3
"""Shorter texts are in almost any value."""


def texts_in(value: object) -> Iterator[str]:
    """The keys and scalars in a value, as case-folded texts."""
    if isinstance(value, dict):
        yield from texts_in(list(value.items()))
    elif isinstance(value, list | tuple):
        for part in value:
            yield from texts_in(part)
    elif value not in (None, ""):
        yield str(value).casefold()


def resembles(value: object, originals: Sequence[str]) -> bool:
    """Whether a text in `value` contains one of the `originals`, or is a part of one."""
    return any(
        original in text or (len(text) >= _SHORTEST_PART and text in original)
        for text in texts_in(value)
        for original in originals
    )
