"""Emptying the read model before a worker builds it from the start."""

from typing import Any

from natsoc._leases.lease import Lease
from natsoc._projections.definition import Definition
from natsoc._projections.state import ProjectionState
from natsoc._telemetry import logger


async def clear_if_due(definition: Definition[Any], state: ProjectionState, lease: Lease) -> None:
    """After a reset; and with a new checkpoint, in case the model has outlived an earlier one."""
    if lease.stored.state != "clearing":
        return
    from_clear: list[Exception] = []
    try:
        step = state.store.step(lease, lambda: {"state": ""})
        async with state.step_lock.shared(), step as target:
            await definition.run_clear(target, from_clear)
    finally:
        if from_clear:
            logger.error(
                "projection %s cannot start until its clear succeeds; that also runs before the "
                "very first event, so make it work on a model that does not exist yet",
                state.name,
            )
