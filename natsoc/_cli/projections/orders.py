"""`natsoc reset` and `natsoc relocate`, which send an order to a projection's running workers."""

import asyncio
import os

from natsoc._checks import check_seconds
from natsoc._cli.projections.options import ProjectionName
from natsoc._cli.shared.connection import ServerOptions
from natsoc._cli.shared.options import JsonOption, StreamName, WaitOption, Yes
from natsoc._cli.shared.terminal import confirm, print_json, say
from natsoc._errors import NatsocError, Unavailable
from natsoc._format.subjects import check_name
from natsoc._log.session import Session
from natsoc._projections.live import give_order, survey
from natsoc._projections.orders import Order, OrderKind

_POLL_SECONDS = 0.05


async def reset(
    options: ServerOptions,
    stream: StreamName,
    name: ProjectionName,
    yes: Yes = False,
    wait: WaitOption = 1.0,
    json: JsonOption = False,
) -> None:
    """Have a projection's worker clear its model, and handle every event again."""
    workers = await _find_workers(options, stream, name, wait, "reset")
    if not yes:
        question = f"Projection {name} will be cleared, and repeat every event's effects. Reset it?"
        confirm(question, "nothing was reset")
    await _give_orders(options, stream, name, workers, "reset")
    _report(name, workers, json, f"Projection {name} is reset.")


async def relocate(
    options: ServerOptions,
    stream: StreamName,
    name: ProjectionName,
    wait: WaitOption = 1.0,
    json: JsonOption = False,
) -> None:
    """Have a projection's worker go on after its last event, in an imported copy of its stream."""
    workers = await _find_workers(options, stream, name, wait, "relocate")
    await _give_orders(options, stream, name, workers, "relocate")
    _report(name, workers, json, f"Projection {name} goes on after its last event in {stream}.")


async def _find_workers(
    options: ServerOptions, stream: str, name: str, wait: float, action: OrderKind
) -> list[str]:
    """The workers that must get the order.

    Workers with a durable checkpoint share it, so one is enough, and not a standby if there is a
    choice. A worker whose checkpoint is in memory has a model of its own, so each of those gets it.
    """
    check_name("projection", name)
    check_seconds("--wait", wait)
    async with options.open_stream(stream) as session:
        reports = [report for report in await survey(session, wait) if report.name == name]
    reports.sort(key=lambda report: report.state == "standby")
    chosen = [report for report in reports if not report.is_durable]
    chosen += [report for report in reports if report.is_durable][:1]
    if not chosen:
        raise Unavailable(
            f"no worker of projection {name} answers; check the name with `natsoc projections`, "
            f"start one with natsoc.running, or call its {action}() in your own code"
        )
    return [report.worker for report in chosen if report.worker]


async def _give_orders(
    options: ServerOptions, stream: str, name: str, workers: list[str], action: OrderKind
) -> None:
    async with options.open_stream(stream) as session:
        for worker in workers:
            await _see_through(session, name, action, Order(id=os.urandom(8).hex(), worker=worker))


async def _see_through(session: Session, name: str, action: OrderKind, order: Order) -> None:
    """Repeat the order until the worker has done it. Each answer renews the deadline."""
    deadline = session.deadline()
    while not deadline.passed:
        if answer := await give_order(session, name, action, order):
            if answer.error is not None:
                raise NatsocError(f"projection {name} could not {action}: {answer.error}")
            if answer.is_done:
                return
            deadline = session.deadline()
        await asyncio.sleep(_POLL_SECONDS)
    raise Unavailable(
        f"worker {order.worker} of projection {name} does not answer, or runs an earlier natsoc; "
        f"see with `natsoc projections` whether the {action} was done"
    )


def _report(name: str, workers: list[str], json: bool, text: str) -> None:
    if json:
        print_json({"name": name, "workers": workers})
    else:
        say(text)
