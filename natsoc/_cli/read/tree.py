"""The events of one request, each under the event that caused it."""

from collections.abc import Iterator, Sequence

from natsoc._format.commits import event_id
from natsoc._format.correlation import stored_causation
from natsoc._format.record import Record

_DEEPEST = 8
"""Levels that are drawn. Below them the depth is a number, so that lines stay short."""


def as_tree(records: Sequence[Record]) -> Iterator[tuple[str, Record]]:
    """Each record, after the lines to draw before it. One whose cause is not among them is a root.

    A cause counts only if it comes earlier, so no headers can make a circle.
    """
    roots: list[Record] = []
    effects: dict[Record, list[Record]] = {}
    by_id: dict[str | None, Record] = {}
    for record in records:
        cause = by_id.get(stored_causation(record))
        (effects.setdefault(cause, []) if cause else roots).append(record)
        by_id.setdefault(event_id(record), record)
    waiting = [(root, 0, "", True) for root in reversed(roots)]
    while waiting:
        record, depth, lines, is_last = waiting.pop()
        branch = "" if not depth else "`- " if is_last else "|- "
        yield lines + (f"[{depth}] " if depth > _DEEPEST else branch), record
        if 0 < depth <= _DEEPEST:
            lines += "   " if is_last else "|  "
        own = effects.get(record, [])
        waiting += [(each, depth + 1, lines, each is own[-1]) for each in reversed(own)]
