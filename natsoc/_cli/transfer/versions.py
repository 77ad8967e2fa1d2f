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
        """For each aggregate: the version that a load would reach, and the last one stated."""

    def add(self, place: int, subject: str, stated: int | None, is_removal: bool) -> None:
        if self.fault:
            return
        filter, id = self._aggregate_of(subject)
        counted, last_stated = self._versions.get(filter, (0, 0))
        self._versions[filter] = (stated, stated) if stated else (counted + 1, last_stated)
        if stated is None:  # Another writer's event, or no event at all.
            return
        is_purged = is_removal and not counted  # A purge leaves a history that begins with Removed.
        if stated > counted + 1 and not is_purged:
            step = f"jumps from version {counted} to" if counted else "starts at version"
            cause = f"{filter} {step} {stated}, so it could not be loaded; restore what is missing"
        # `counted` would be too strict here. On a cluster, natsoc can commit without having seen
        # another program's unguarded write, and so state a version that is already counted.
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
        """Whether a fit means much. One history, or only first versions, can fit by chance."""
        return len(self._versions) > 1 and any(stated > 1 for _, stated in self._versions.values())


def check_versions(
    rows: Callable[[], Iterable[VersionRow]], aggregates: Aggregates
) -> tuple[list[Fault], list[str]]:
    """Check every aggregate's versions. `rows` gives the messages anew at each call.

    Returns some of the faults, which include the earliest, and the first tokens of the subjects
    that fit only another layout than the default.

    A copy has lost the guards that show a layout. So where the default is only a guess, a fault
    counts only if no other layout explains it.
    """
    aggregate_of = cache(aggregates.filter_and_id)
    is_guess = cache(aggregates.is_guess)
    known = _Histories(aggregate_of)
    guessed: dict[str, _Histories] = defaultdict(lambda: _Histories(aggregate_of))
    for row in rows():
        subject = row[1]
        histories = guessed[_first(subject)] if is_guess(subject) else known
        histories.add(*row)
    doubts = {first: each.fault for first, each in guessed.items() if each.fault}
    doubted = (row for row in rows() if _first(row[1]) in doubts and is_guess(row[1]))
    explained = _fit_other_layouts(doubted) if doubts else []
    faults = [
        Fault(place, f"{cause}, or give --layout if its layout is not the default")
        for first, (place, cause) in doubts.items()
        if first not in explained
    ]
    if known.fault:
        faults.append(known.fault)
    return faults, explained


def _fit_other_layouts(rows: Iterable[VersionRow]) -> list[str]:
    """The first tokens under which some other layout gives histories with no fault.

    It tries each choice of the tokens that could tell aggregates apart.
    """
    trials: dict[str, list[_Histories]] = {}
    longest: dict[str, int] = {}
    for row in rows:
        subject = row[1]
        first = _first(subject)
        length = subject.count(".") + 1
        if first not in trials:
            places = range(1, min(length, _TOKENS_TRIED))
            choices = (choice for size in places for choice in combinations(places, size))
            trials[first] = [_Histories(partial(_by_tokens, choice)) for choice in choices]
        longest[first] = max(longest.get(first, 0), length)
        for trial in trials[first]:
            trial.add(*row)
    explained = []
    for first, tried in trials.items():
        fitting = [each for each in tried if not each.fault]
        # Subjects of three tokens look like the default layout's, so it takes more to doubt that.
        if longest[first] <= 3:
            fitting = [each for each in fitting if each.is_telling()]
        if fitting:
            explained.append(first)
    return explained


def _by_tokens(places: tuple[int, ...], subject: str) -> tuple[str, str]:
    """The subject's aggregate and id token, if the tokens at `places` tell aggregates apart."""
    tokens = subject.split(".")
    chosen = [tokens[place] for place in (0, *places) if place < len(tokens)]
    return ".".join(chosen), tokens[1] if len(tokens) == 3 else chosen[-1]


def _first(subject: str) -> str:
    return subject.partition(".")[0]
