"""Putting a projection back to its start.

The new epoch deposes any worker, which then takes the free row and starts again.
"""

from typing import Any

from natsoc._log.session import Session
from natsoc._projections.checkpoint import Deposed, Ledger, Row, TransactionalLedger
from natsoc._projections.lease import Lease
from natsoc._projections.plan import Plan
from natsoc._projections.watch import Watch
from natsoc._wire.clock import clean_up


async def reset(plan: Plan[Any], session: Session, ledger: Ledger[Any], watch: Watch) -> None:
    first, old = await plan.first_row(session), await ledger.load()
    if isinstance(ledger, TransactionalLedger):
        watch.observe(await _in_one_transaction(plan, ledger, first, exists=old is not None))
        return
    # If `clear` does not finish, the next worker finds the mark and runs it again.
    mark = first._replace(epoch=old.epoch + 1 if old else 1, owner="reset", state="clearing")
    lease = Lease(ledger, await ledger.seize(mark), watch.observe)
    try:
        async with lease.kept(plan.name):
            if plan.clear:
                await plan.clear(None)
    except BaseException:
        await clean_up(lease.write(owner=""))
        raise
    try:
        await lease.write(owner="", state="")
    except Deposed:
        return  # Whoever has the row now has found the mark, or made its own.


async def _in_one_transaction(
    plan: Plan[Any], ledger: TransactionalLedger[Any], first: Row, *, exists: bool
) -> Row:
    if not exists:
        try:
            await ledger.swap(None, first._replace(state="clearing"))
        except Deposed:
            pass
    async with ledger.step(None) as step:
        if plan.clear:
            await plan.clear(step.target)
        step.row = first._replace(epoch=step.row.epoch + 1)
    return step.row
