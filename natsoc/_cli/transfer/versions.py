"""Whether the events of a file make histories that natsoc can load."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache, partial
from itertools import combinations
from typing import NamedTuple

from natsoc._cli.shared.aggregates import Aggregates
from natsoc._format import ids

VersionRow = tuple[int, str, int | None, bool]
"""A message's place (a line, or a sequence), its subject, the version that it states, and whether
it marks its aggregate as removed."""

_TOKENS_TRIED = 6


class Fault(NamedTuple):
    place: int
    cause: str


class _Histories:
    """Counts versions as a load does. `aggregate_of` gives a subject's filter and id token."""

    def __init__(self, aggregate_of: Callable[[str], tuple[str, str]]) -> None:
        self.fault: Fault | None = None
        self._aggregate_of = aggregate_of
        self._versions: dict[str, tuple[int, int]] = {}

    def add(self, place: int, subject: str, stated: int | None, is_removal: bool) -> None:
        if self.fault:
            return
        filter, id = self._aggregate_of(subject)
        counted, last_stated = self._versions.get(filter, (0, 0))
        self._versions[filter] = stated or counted + 1, stated or last_stated
        if stated is None:  # Another writer's event, or no event at all.
            return
        if stated > counted + 1 and not (is_removal and not counted):  # as a purge leaves it
            step = f"jumps from version {counted} to" if counted else "starts at version"
            cause = f"{filter} {step} {stated}, so it could not be loaded; restore what is missing"
        # Not `counted`: on a cluster, natsoc's commit can follow an unguarded write unawares.
        elif stated <= last_stated:
            cause = f"{filter} repeats version {stated}; remove or renumber the event"
        elif not last_stated and not ids.is_escaped(id):
            cause = (
                f"no id leads to {subject:.100}; escape its id as docs/format.md shows, within "
                f"{ids.MAX_BYTES} bytes"
            )
        else:
            return
        self.fault = Fault(place, cause)

    def is_telling(self) -> bool:
        """One history alone, or first versions alone, fit some other layout by chance."""
        return len(self._versions) > 1 and any(stated > 1 for _, stated in self._versions.values())


def check_versions(
    rows: Callable[[], Iterable[VersionRow]], aggregates: Aggregates
) -> tuple[list[Fault], list[str]]:
    """Some faults, the earliest among them; and the first tokens that need another layout.

    A copy has lost the guards that show a layout. So where the default is only a guess, a fault
    counts only if no other layout explains it.
    """
    aggregate_of, is_guess = cache(aggregates.filter_and_id), cache(aggregates.is_guess)
    known = _Histories(aggregate_of)
    guessed: dict[str, _Histories] = defaultdict(lambda: _Histories(aggregate_of))
    for row in rows():
        (guessed[_first(row[1])] if is_guess(row[1]) else known).add(*row)
    doubts = {first: each.fault for first, each in guessed.items() if each.fault}
    doubted = (row for row in rows() if _first(row[1]) in doubts and is_guess(row[1]))
    explained = _fit_other_layouts(doubted) if doubts else []
    faults = [
        Fault(place, f"{cause}, or give --layout if its layout is not the default")
        for first, (place, cause) in doubts.items()
        if first not in explained
    ]
    return [*faults, known.fault] if known.fault else faults, explained


def _fit_other_layouts(rows: Iterable[VersionRow]) -> list[str]:
    """Try each choice of the tokens that tell aggregates apart."""
    trials: dict[str, list[_Histories]] = {}
    longest: dict[str, int] = {}
    for row in rows:
        if (first := _first(row[1])) not in trials:
            places = range(1, min(row[1].count(".") + 1, _TOKENS_TRIED))
            choices = (choice for size in places for choice in combinations(places, size))
            trials[first] = [_Histories(partial(_by_tokens, choice)) for choice in choices]
        longest[first] = max(longest.get(first, 0), row[1].count(".") + 1)
        for trial in trials[first]:
            trial.add(*row)
    # Subjects of three tokens look like the default's, so it takes more to doubt that.
    return [
        first
        for first, tried in trials.items()
        if any(not each.fault and (longest[first] > 3 or each.is_telling()) for each in tried)
    ]


def _by_tokens(places: tuple[int, ...], subject: str) -> tuple[str, str]:
    tokens = subject.split(".")
    chosen = [tokens[place] for place in (0, *places) if place < len(tokens)]
    return ".".join(chosen), tokens[1] if len(tokens) == 3 else chosen[-1]


def _first(subject: str) -> str:
    return subject.partition(".")[0]
