"""Putting a projection back to its start.

The new epoch deposes any worker, which then takes the free row and starts again.
"""

from collections.abc import Awaitable, Callable
from typing import Any

from natsoc._errors import NatsocError, Unavailable
from natsoc._log.session import Session
from natsoc._projections.checkpoint import Deposed, Ledger, Row, TransactionalLedger
from natsoc._projections.lease import Lease
from natsoc._projections.plan import Plan
from natsoc._projections.watch import Watch
from natsoc._tasks import clean_up

_Clear = Callable[[Any], Awaitable[None]]


async def reset(plan: Plan[Any], session: Session, ledger: Ledger[Any], watch: Watch) -> None:
    from_clear: Exception | None = None

    async def clear(target: Any) -> None:
        nonlocal from_clear
        try:
            await plan.run_clear(target)
        except Exception as error:
            from_clear = error
            raise

    first = await plan.first_row(session)
    try:
        if isinstance(ledger, TransactionalLedger):
            watch.observe(await _in_one_transaction(ledger, first, clear))
        else:
            await _under_a_mark(plan.name, ledger, first, clear, watch)
    except Exception as error:
        if error is from_clear or isinstance(error, NatsocError):
            raise
        raise Unavailable(
            f"projection {plan.name} cannot reach its checkpoint: {error!r}; reset it again"
        ) from error


async def _in_one_transaction(ledger: TransactionalLedger[Any], first: Row, clear: _Clear) -> Row:
    if await ledger.load() is None:
        try:
            await ledger.swap(None, first._replace(state="clearing"))
        except Deposed:
            pass
    async with ledger.step(None) as step:
        await clear(step.target)
        step.row = first._replace(epoch=step.row.epoch + 1)
    return step.row


async def _under_a_mark(
    name: str, ledger: Ledger[Any], first: Row, clear: _Clear, watch: Watch
) -> None:
    """If `clear` does not finish, the next worker finds the mark and runs it again."""
    old = await ledger.load()
    mark = first._replace(epoch=old.epoch + 1 if old else 1, owner="reset", state="clearing")
    lease = Lease(ledger, await ledger.seize(mark), watch.observe)
    try:
        async with lease.kept(name):
            await clear(None)
    except BaseException:
        await clean_up(lease.write(owner=""))
        raise
    try:
        await lease.write(owner="", state="")
    except Deposed:
        return  # Whoever has the row now has found the mark, or made its own.
