"""Which message of a commit carries which guard. Each has room for one.

The server honours a guard on the whole stream only on the first message, and a literal guard no
later than the first write to its subject.

A wildcard guard must come no *earlier* than the last write that it covers. A cluster's leader
refuses rivals under that filter until the guard's own message is stored, and from then on compares
them with what is stored. With a write still to come, a stale guard passes (seen on 2.15.1).
"""

from collections.abc import Collection, Sequence

from natsoc._format.record import Frame
from natsoc._format.subjects import MARKERS, matches, prefix_filters

Placement = tuple[int, dict[int, str], int]
"""How many markers must go before the messages; the filter of the guard on each message or marker
that has one, by index; and how many markers must go after the messages."""


def place_guards(
    messages: Sequence[Frame], filters: Collection[str], replicated: bool
) -> Placement:
    if not filters:
        return 0, {}, 0
    if len(filters) == 1:
        (only,) = filters
        if len(messages) == 1 or only.endswith(".>"):  # as for every command
            return 0, {len(messages) - 1: only}, 0
    subjects = [subject for subject, _, _ in messages]
    if len(filters) == len(subjects) and (own := _one_each(subjects, filters)):
        return 0, own, 0
    first_write = {subject: n for n, subject in reversed(list(enumerate(subjects)))}
    last_covered = _last_covered(subjects, filters)

    # Wildcard guards take the last messages, which leaves the first to those that need them.
    last: list[str] = []
    others = [filter for filter in filters if filter not in last_covered]
    trailing: list[str] = []
    for filter in sorted(last_covered, key=last_covered.__getitem__, reverse=True):
        if last_covered[filter] < len(subjects) - len(last):
            last.append(filter)
        else:  # One node checks no rival while it stores a batch.
            (trailing if replicated else others).append(filter)

    free = len(subjects) - len(last)

    def latest(filter: str) -> int:
        return min(first_write.get(filter, free), free - 1)

    others.sort(key=lambda filter: (filter != ">", latest(filter)))
    markers = max([0, *(n - latest(filter) for n, filter in enumerate(others))])
    carried = dict(enumerate(others)) | dict(enumerate(reversed(last), markers + free))
    carried |= dict(enumerate(trailing, markers + len(subjects)))
    return markers, carried, len(trailing)


def place_on_own_writes(subjects: Sequence[str], filters: Sequence[str | None]) -> dict[int, str]:
    """For messages that each name the filter that guards them, or `None`. It needs no markers."""
    places: dict[str, int] = {}
    for n, (subject, filter) in enumerate(zip(subjects, filters, strict=True)):
        if filter and (filter != subject or filter not in places):
            places[filter] = n
    return {n: filter for filter, n in places.items()}


def _one_each(subjects: Sequence[str], filters: Collection[str]) -> dict[int, str] | None:
    """For the usual unit, whose aggregates and key each have one message, under no other filter."""
    own = [s if s.startswith(MARKERS) else f"{s.rpartition('.')[0]}.>" for s in subjects]
    depths = {filter.count(".") for filter in own if filter[-1] == ">"}
    return dict(enumerate(own)) if len(depths) == 1 and set(own) == set(filters) else None


def _last_covered(subjects: Sequence[str], filters: Collection[str]) -> dict[str, int]:
    """The wildcard filters that cover a write, each with the last. A unit can have hundreds."""
    last_write = {subject: n for n, subject in enumerate(subjects)}
    under: dict[str, int] = {}
    for subject, n in last_write.items():
        for filter in prefix_filters(subject):
            under[filter] = max(n, under.get(filter, n))
    found = {}
    for filter in filters:
        if "*" in filter and filter not in last_write:
            if covered := [n for subject, n in last_write.items() if matches(filter, subject)]:
                found[filter] = max(covered)
        elif filter in under:
            found[filter] = under[filter]
    return found
