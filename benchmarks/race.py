"""Measuring in interleaved rounds, so that a change in the machine's mood hits all alike."""

import gc
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from statistics import median

Contender = Callable[[], Awaitable[float]]
"""Does one round's work, checks the result, and returns its cost: less is better."""

NATSOC = "natsoc"
BASELINE = "nats-py"
LIMIT = "the limit"
"""In place of a baseline, for a figure that is only held against a fixed target."""


@dataclass(frozen=True)
class Result:
    """One row: natsoc's costs come first, then its baseline's, then any others."""

    work: str
    costs: Mapping[str, list[float]]
    unit: str = "rate"
    """How a cost is shown: `rate`, `ms` or `µs`; `MiB` or `bytes`; or `% of a core`."""
    at_least: float | None = None
    """The target for how many times cheaper natsoc is than the baseline."""
    at_most: float | None = None
    """The target for natsoc's cost as a multiple of the baseline's."""
    is_aim: bool = False

    @property
    def names(self) -> list[str]:
        return list(self.costs)

    def cost(self, name: str) -> float:
        return median(self.costs[name])

    def ratios(self, name: str) -> list[float]:
        pairs = zip(self.costs[self.names[0]], self.costs[name], strict=True)
        return [ours / theirs if self.at_most else theirs / ours for ours, theirs in pairs]

    def ratio(self, name: str | None = None) -> float:
        return median(self.ratios(name or self.names[1]))

    @property
    def met(self) -> bool:
        if self.at_most:
            return self.ratio() <= self.at_most
        return self.at_least is None or self.ratio() >= self.at_least


async def race(
    contenders: Mapping[str, Contender], rounds: int, *, warm_up: bool = True
) -> dict[str, list[float]]:
    names = list(contenders)
    costs: dict[str, list[float]] = {name: [] for name in names}
    for round in range(-warm_up, rounds):
        first = round % len(names)
        for name in names[first:] + names[:first]:
            gc.collect()
            cost = await contenders[name]()
            if round >= 0:
                costs[name].append(cost)
    return costs


def check(found: object, expected: object) -> None:
    """Fast and wrong is no result."""
    if found != expected:
        raise RuntimeError(f"the work was not done: found {found}, expected {expected}")
