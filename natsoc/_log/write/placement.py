"""Which message of a commit carries which guard. Each has room for one.

The server honours a guard on the whole stream only on the first message, and a literal guard no
later than the first write to its subject.

A wildcard guard must come no *earlier* than the last write that it covers. A cluster's leader
refuses rivals under that filter until the guard's own message is stored, and from then on compares
them with what is stored. With a write still to come, a stale guard passes (seen on 2.15.1).
"""

from collections.abc import Sequence
from typing import NamedTuple

from natsoc._format.subjects import matches, prefix_filters
from natsoc._log.guard import Guard


class Placement(NamedTuple):
    markers: int
    """How many must go before the messages."""
    carried: Sequence[Guard | None]
    """For those markers and then the messages, in turn, as far as any has one."""
    trailing: Sequence[Guard] = ()
    """Each needs a marker after the messages."""


def place_guards(subjects: Sequence[str], guards: Sequence[Guard], replicated: bool) -> Placement:
    if not guards or len(guards) == len(subjects) == 1:
        return Placement(0, guards)
    if len(guards) == 1 and guards[0].filter.endswith(".>"):  # every command
        return Placement(0, [*[None] * (len(subjects) - 1), *guards])
    first_write = {subject: n for n, subject in reversed(list(enumerate(subjects)))}
    last_covered = _last_covered(subjects, guards)

    # Wildcard guards take the last messages, which leaves the first to those that need them.
    last: list[Guard] = []
    others = [guard for guard in guards if guard not in last_covered]
    trailing: list[Guard] = []
    for guard in sorted(last_covered, key=last_covered.__getitem__, reverse=True):
        if last_covered[guard] < len(subjects) - len(last):
            last.append(guard)
        else:  # One node checks no rival while it stores a batch.
            (trailing if replicated else others).append(guard)

    free = len(subjects) - len(last)

    def latest(guard: Guard) -> int:
        return min(first_write.get(guard.filter, free), free - 1)

    others.sort(key=lambda guard: (guard.filter != ">", latest(guard)))
    markers = max([0, *(n - latest(guard) for n, guard in enumerate(others))])
    unguarded = [None] * (markers + free - len(others))
    return Placement(markers, [*others, *unguarded, *reversed(last)], trailing)


def _last_covered(subjects: Sequence[str], guards: Sequence[Guard]) -> dict[Guard, int]:
    """The wildcard guards that cover a write, each with the last. A unit can have hundreds."""
    last_write = {subject: n for n, subject in enumerate(subjects)}
    under: dict[str, int] = {}
    for subject, n in last_write.items():
        for filter in prefix_filters(subject):
            under[filter] = max(n, under.get(filter, n))
    found = {}
    for guard in guards:
        if "*" in guard.filter and guard.filter not in last_write:
            if covered := [n for s, n in last_write.items() if matches(guard.filter, s)]:
                found[guard] = max(covered)
        elif guard.filter in under:
            found[guard] = under[guard.filter]
    return found
