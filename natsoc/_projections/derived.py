"""What a `StateTable` and a `Timer` have in common: a value for each aggregate, from its state.

`Folding` computes the values, and a subclass of `Deriving` stores them. The checkpoint has a digest
of the code. When that changes, a `Refresh` goes over every aggregate again.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

from natsoc._checks import check_count
from natsoc._domain.digest.folds import FoldDigest
from natsoc._domain.repository import Repository
from natsoc._errors import InvalidInput, Unavailable
from natsoc._projections.folding import Derived, Folding
from natsoc._projections.handlers import Handler
from natsoc._projections.jobs import Item, Job, wanted_in
from natsoc._projections.refresh import Refresh
from natsoc._projections.sink import T
from natsoc._projections.term import Term


def digest_of(
    title: str,
    repository: Repository[Any, Any],
    derive: Callable[..., object],
    revision: int,
    digest: bool,
) -> Callable[[], str]:
    """Return a function that gives the checkpoint's `digest` for the code that derives values."""
    check_count("revision", revision, least=1)
    if not isinstance(digest, bool):
        raise InvalidInput(f"digest takes True or False, not {digest!r:.60}")
    if not digest:
        return lambda: str(revision)
    states = repository._states
    code = FoldDigest(
        [states.fold.initial, states.fold.evolve, derive],
        states.codec.classes,
        Any,
        f"{title} is refreshed by each process that takes it over",
    )
    states.digests.append(code)
    return lambda: f"{revision}.{code.read()}"


class Deriving(Handler[T]):
    """A handler that stores a value for each aggregate, and refreshes them after new code."""

    def __init__(
        self, term: Term, repository: Repository[Any, Any], folding: Folding[Any, Any]
    ) -> None:
        self._folding = folding
        self._refresh: Refresh | None = None
        self._written: set[str] = set()
        """The ids whose values the present job has stored."""
        stale_from = term.lease.stored.stale_from
        if stale_from is not None:
            self._refresh = Refresh(
                term, repository.store, folding, self.replace, self.stored_ids, stale_from
            )
            term.chores.append(self._refresh)
            term.recorder.details = self._refresh.details

    @abstractmethod
    async def write(self, items: list[Item], target: T) -> list[Derived]:
        """Store and return the values after these events. A value that failed has its `error`."""

    @abstractmethod
    async def replace(self, values: list[Derived], target: T, is_last: bool) -> list[Derived]:
        """For a refresh: store as many values as possible, in any order, and return the others.

        Unless `is_last`, other aggregates are still to come, so a value may also be put off and
        returned without an error.
        """

    async def stored_ids(self) -> list[str]:
        """The ids that have a stored value, so that a refresh can drop those with no aggregate.

        The list may be empty if such a left-over value does no harm.
        """
        return []

    async def handle(self, job: Job, rounds: Iterator[list[Item]], target: T) -> None:
        self._written.clear()
        for items in rounds:
            wanted = wanted_in(items)
            job.given += wanted
            values = await self.write(items, target)
            for value in values:
                if isinstance(value.error, Unavailable):  # A history could not be read.
                    job.given = []  # No event is to blame.
                    raise value.error
                if value.error is not None:
                    job.in_hand = [
                        item for item in wanted if item.record.sequence == value.sequence
                    ]
                    raise value.error
            if self._refresh:
                self._written.update(value.id for value in values)

    def note_done(self, job: Job) -> None:
        if self._refresh:
            self._refresh.note_fresh(self._written)
