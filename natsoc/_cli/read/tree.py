"""The events of one request, each under the event that caused it.

rich's `Tree` is not used, since it indents without bound, and drops the events of a long chain of
causes once there is no width left for them.
"""

from collections.abc import Iterator, Sequence

from natsoc._format.commits import event_id
from natsoc._format.correlation import stored_causation
from natsoc._format.record import Record

_DEEPEST = 8
"""The deepest level that is indented. Below it the depth is a number, so that lines stay short."""


def as_tree(records: Sequence[Record]) -> Iterator[tuple[str, Record]]:
    """Each record in the tree's order, with the branch to draw before it."""
    roots, effects = _link(records)
    # A stack in place of recursion, since a chain of causes can be very long.
    waiting = [(root, 0, "", True) for root in reversed(roots)]
    while waiting:
        record, depth, indent, is_last = waiting.pop()
        if depth == 0:
            yield "", record
        elif depth > _DEEPEST:
            yield f"{indent}[{depth}] ", record
        elif is_last:
            yield f"{indent}`- ", record
            indent += "   "
        else:
            yield f"{indent}|- ", record
            indent += "|  "
        children = effects.get(record, [])
        for child in reversed(children):
            waiting.append((child, depth + 1, indent, child is children[-1]))


def _link(records: Sequence[Record]) -> tuple[list[Record], dict[Record, list[Record]]]:
    """The records whose cause is not among `records`, and the effects of each cause.

    A cause counts only if it comes earlier, so no headers can make a circle.
    """
    roots: list[Record] = []
    effects: dict[Record, list[Record]] = {}
    by_id: dict[str | None, Record] = {}
    for record in records:
        if cause := by_id.get(stored_causation(record)):
            effects.setdefault(cause, []).append(record)
        else:
            roots.append(record)
        by_id.setdefault(event_id(record), record)
    return roots, effects
