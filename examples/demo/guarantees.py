"""Act one: what the log guarantees. Each scene asserts what it claims."""

import asyncio

from natsoc import Conflict, Guard, Log, Position
from natsoc.testing import FaultProxy

from .stage import scene, show


async def play(url: str) -> None:
    async with (
        FaultProxy(url) as network,
        Log("SHOP", subjects=["order.>", "stock.>"]).connect(network.url) as log,
        Log("SHOP").connect(url) as rival,
    ):
        await race(log, rival)
        await split_order(log)
        await refused_transaction(log, rival)
        await lost_acknowledgement(log, network)
        await replay_then_write(log)


async def race(log: Log, rival: Log) -> None:
    scene(
        "1. Two writers race on one order",
        "Both have seen the order placed. On separate connections, one pays while the other "
        "cancels. Each write carries a guard, 'nothing has happened to this order since I looked', "
        "and the server lets only one through.",
    )
    placed = await log.publish("order.1.placed", b"1 lamp", expect=Guard("order.1.>", 0))
    seen = Guard("order.1.>", placed.sequence)
    show("both hold", seen)

    async def write(writer: Log, subject: str) -> Position | None:
        try:
            position = await writer.publish(subject, b"", expect=seen)
        except Conflict as conflict:
            show(subject, f"Conflict: {conflict}", refused=True)
            return None
        show(subject, f"stored at sequence {position.sequence}")
        return position

    results = await asyncio.gather(write(log, "order.1.paid"), write(rival, "order.1.cancelled"))
    assert results.count(None) == 1


async def split_order(log: Log) -> None:
    scene(
        "2. A split order is stored atomically",
        "Five lamps come from two warehouses. The order and both reservations are one "
        "transaction, with a guard on each. No reader ever sees a part of it.",
    )
    before = await log.head()
    async with log.transaction() as tx:
        tx.expect(Guard("order.2.>", 0))
        tx.expect(await log.guard("stock.berlin.>"))
        tx.expect(await log.guard("stock.lyon.>"))
        tx.publish("order.2.placed", b"5 lamps")
        tx.publish("stock.berlin.reserved", b"3 lamps")
        tx.publish("stock.lyon.reserved", b"2 lamps")

    stored = [record async for record in log.replay(after=before)]
    for record in stored:
        show(record.subject, f"{record.data.decode()}, at sequence {record.sequence}")
    assert len(stored) == 3 and stored[-1].position == tx.position


async def refused_transaction(log: Log, rival: Log) -> None:
    scene(
        "3. A refused transaction leaves nothing",
        "Another order counts on Lyon's stock, but a rival reserves there first. One stale guard "
        "refuses the whole transaction, so there is no order without its stock.",
    )
    lyon = await log.guard("stock.lyon.>")
    before = await rival.publish("stock.lyon.reserved", b"the last lamp", expect=lyon)
    show("the rival reserves", f"stored at sequence {before.sequence}")
    try:
        async with log.transaction() as tx:
            tx.expect(Guard("order.3.>", 0))
            tx.expect(lyon)
            tx.publish("order.3.placed", b"1 lamp")
            tx.publish("stock.lyon.reserved", b"the last lamp")
    except Conflict as conflict:
        show("the transaction", f"Conflict: {conflict}", refused=True)

    after = await log.head()
    show("the stream still ends", f"at sequence {after.sequence}")
    assert after == before


async def lost_acknowledgement(log: Log, network: FaultProxy) -> None:
    scene(
        "4. A lost acknowledgement is settled",
        "The server stores a payment, but the network loses the answer and drops the connection. "
        "A blind retry would charge twice, or take its own first attempt for a conflict. natsoc "
        "reconnects, finds out what happened, and returns as if nothing had.",
    )
    guard = await log.guard("order.2.>")
    lost = network.drop_reply(b'"seq"', cut=True)
    position = await log.publish("order.2.paid", b"95 euros", expect=guard)
    assert lost.done()
    show("the network", "lost the answer and cut the link", refused=True)
    show("order.2.paid", f"stored at sequence {position.sequence}")

    payments = [record async for record in log.replay("order.2.paid")]
    show("payments in the stream", len(payments))
    assert len(payments) == 1


async def replay_then_write(log: Log) -> None:
    scene(
        "5. A replay's guard makes the next write",
        "To decide whether order 2 may ship, read its history. The replay stops at the newest "
        "record and hands over the guard, so the write holds only if the decision still does.",
    )
    replay = log.replay("order.2.>")
    async for record in replay:
        show(record.subject, f"{record.data.decode()}, at sequence {record.sequence}")
    show("replay.guard", replay.guard)

    position = await log.publish("order.2.shipped", b"2 parcels", expect=replay.guard)
    show("order.2.shipped", f"stored at sequence {position.sequence}")
    assert await log.guard("order.2.>") == Guard("order.2.>", position.sequence)
