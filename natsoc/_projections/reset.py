"""Putting a projection back to its start."""

from typing import Any

from natsoc._errors import Unavailable
from natsoc._log.session import Session
from natsoc._projections.checkpoint import Deposed, Ledger, Row, TransactionalLedger
from natsoc._projections.watch import Watch
from natsoc._projections.worker import Plan


async def reset(plan: Plan[Any], session: Session, ledger: Ledger[Any], watch: Watch) -> Row:
    """The new epoch deposes any worker, which then takes the free row and starts again."""
    deadline = session.deadline()
    first = await plan.first_row(session)
    while not deadline.passed:
        try:
            old = await ledger.load() or await ledger.swap(None, first)
            new = first._replace(epoch=old.epoch + 1)
            if isinstance(ledger, TransactionalLedger):
                async with ledger.step(None) as step:
                    if plan.clear:
                        await plan.clear(step.target)
                    step.row = first._replace(epoch=step.row.epoch + 1)
                return step.row
            # If this process dies in `clear`, the next worker finds the mark and runs it again.
            marked = await ledger.swap(old, new._replace(owner="reset", state="clearing"))
        except Deposed:
            continue
        watch.observe(marked)
        if plan.clear:
            await plan.clear(None)
        try:
            return await ledger.swap(marked, new)
        except Deposed:
            return marked
    raise Unavailable(f"the checkpoint of projection {plan.name} kept moving; stop it, then reset")
