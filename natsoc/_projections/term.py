"""What a runner works with for as long as it holds the lease."""

import asyncio
from collections.abc import Callable, Coroutine
from time import monotonic
from typing import Any, Protocol

from natsoc._leases.lease import Lease
from natsoc._projections.crashes import Probation
from natsoc._projections.health import Health
from natsoc._projections.landmarks import Landmarks
from natsoc._projections.recorder import Recorder
from natsoc._projections.schedule import Schedule
from natsoc._projections.state import ProjectionState
from natsoc._projections.stores import Leg
from natsoc._projections.strategies import Strategy


class Chores(Protocol):
    """Work that no event asks for: a timer's firings, or a refresh."""

    @property
    def seconds_to_next(self) -> float: ...

    def take(self) -> Callable[[], Coroutine[Any, Any, None]] | None:
        """Return a chore to start now, if there is one.

        The chore must cause effects only under the step lock, and only if the term `may_work`.
        """


class Term:
    """The parts that work together from the taking of the lease until its loss or hand-over."""

    def __init__(
        self,
        state: ProjectionState,
        health: Health,
        lease: Lease,
        leg: Leg,
        strategy: type[Strategy],
        head: int,
    ) -> None:
        """`head` is the stream's head as the term begins."""
        self.state = state
        self.session = state.session
        self.definition = state.definition
        self.health = health
        self.lease = lease
        self.leg = leg
        self.head = head
        rules = self.definition.rules(self.session, state.store)
        landmarks = Landmarks(lease.stored)
        self.schedule = Schedule(rules, leg.start, on_cure=health.clear, on_park=landmarks.note)
        self.probation = Probation(self.schedule, lease.stored, head, monotonic())
        self.recorder = Recorder(
            state, health, lease, self.schedule, leg, self.probation, landmarks
        )
        self.strategy = strategy(self.recorder)
        self.chores: list[Chores] = []
        self.changed = asyncio.Event()
        """Set it to have the runner look at the schedule again."""

    @property
    def may_work(self) -> bool:
        return self.health.is_working and not self.health.is_stopping
