"""Emptying the read model before a worker builds it from the start."""

from itertools import count
from typing import Any

from natsoc._leases.lease import Lease
from natsoc._projections.definition import Definition
from natsoc._projections.state import ProjectionState
from natsoc._telemetry import logger
from natsoc._time import AFTER_HANDLER_FAILURE

_ATTEMPTS = 4


async def clear_if_due(definition: Definition[Any], state: ProjectionState, lease: Lease) -> None:
    """After a reset, `clear` has to succeed. With a new checkpoint it is only a precaution, in
    case the model has outlived an earlier one, and may be unable to work before the first event."""
    from_clear: list[Exception] = []
    for attempt in count(1):
        if lease.stored.state not in ("clearing", "new"):
            return
        try:
            step = state.store.step(lease, lambda: {"state": ""})
            async with state.step_lock.shared(), step as target:
                await definition.run_clear(target, from_clear)
        except Exception as error:
            is_optional = lease.stored.state == "new" and not state.store.is_own_failure(error)
            if not (is_optional and error in from_clear):
                raise
            if attempt < _ATTEMPTS:
                await AFTER_HANDLER_FAILURE.pause(attempt)
                continue
            await lease.write(state="")
            logger.warning(
                "projection %s has no checkpoint, and starts without clearing its model, since "
                "clear raises %r; if the model was not empty, repair clear and reset it",
                state.name,
                error,
            )
