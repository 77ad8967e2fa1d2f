"""The application that wrote stream-v1.json, and the means to save and restore such a file."""

import asyncio
from base64 import b64decode
from dataclasses import dataclass

from natsoc import (
    Event,
    EventStore,
    Guard,
    KvCheckpoint,
    Projection,
    Repository,
    Snapshots,
    atomically,
)

STREAM = "FORMAT_V1"
STREAMS = [STREAM, f"KV_natsoc-snapshots-{STREAM}", f"KV_natsoc-checkpoints-{STREAM}"]
SUBJECTS = ["order.>", "stock.>", "audit.>"]
ODD_ID = "Zoë 1.a@b"


class Placed(Event):
    sku: str


class Paid(Event, name="paid", revision=2, aliases=("charged",)):
    cents: int

    @classmethod
    def upcast(cls, data, revision):
        return {"cents": data["euros"] * 100}


class Reserved(Event):
    count: int


@dataclass(frozen=True)
class Order:
    sku: str = ""
    cents: int = 0


class Shop:
    def __init__(self, log):
        self.log = log
        self.folded = 0
        self.handled = []
        self.orders = Repository(
            EventStore(log, "order", Placed | Paid),
            initial=Order,
            evolve=self.evolve,
            snapshots=Snapshots(Order, every=22),
        )
        self.stock = Repository(
            EventStore(log, "stock", Reserved, layout="{store}.{id}"),
            initial=int,
            evolve=lambda total, event: total + event.count,
        )

    def evolve(self, order, event):
        self.folded += 1
        if isinstance(event, Placed):
            return Order(event.sku, order.cents)
        return Order(order.sku, order.cents + event.cents)

    async def project(self):
        async def handle(recorded, _):
            self.handled.append((recorded.aggregate_id, recorded.version, recorded.data))

        view = Projection("e-mails", [self.orders.store], handle, checkpoint=KvCheckpoint())
        running = asyncio.create_task(view.run())
        waiting = asyncio.create_task(view.caught_up())
        await asyncio.wait([running, waiting], return_when=asyncio.FIRST_COMPLETED)
        waiting.cancel()
        await view.stop()
        await running

    async def checkout(self, unit):
        for id in ("1", "2", "3"):
            await unit.load(self.orders, id)
        await unit.execute(self.orders, ODD_ID, lambda _: Placed(sku="7"))
        await unit.execute(self.stock, "7", lambda _: Reserved(count=2))

    async def write_history(self, site):
        log = self.log
        orders = self.orders
        first = [Placed(sku="7"), Paid(cents=1)]
        await orders.store.append("1", first, expect=0, key="place-1", metadata={"by": "Zoë"})
        await site.foreign("order.1.charged", {"euros": 2, "note": "by another program"})
        await atomically(log, self.checkout, key="checkout-1")
        await log.publish("audit.login", b"ann", expect=Guard.stream(9), headers={"Via": "web"})
        for n in range(21):
            await orders.execute("1", lambda _: Paid(cents=10), key="pay-1" if n == 0 else None)
        await self.project()
        await orders.execute("1", lambda _: Paid(cents=5))
        (copied,) = [record async for record in log.replay("order.1.charged")]
        copied.subject = "order.2.charged"
        await log.ingest([copied])


async def save(site):
    saved = []
    for name in STREAMS:
        info = await site.api("STREAM.INFO", stream=name)
        messages = []
        for sequence in range(info["state"]["first_seq"], info["state"]["last_seq"] + 1):
            stored = (await site.api("STREAM.MSG.GET", {"seq": sequence}, stream=name))["message"]
            lines = b64decode(stored.get("hdrs", "")).decode().split("\r\n")[1:]
            messages.append(
                {
                    "sequence": sequence,
                    "time": stored["time"],
                    "subject": stored["subject"],
                    "headers": dict(line.split(": ", 1) for line in lines if line),
                    "data": b64decode(stored.get("data", "")).decode(),
                }
            )
        kept = ("name", "subjects", "discard", "allow_atomic", "allow_direct")
        config = {field: info["config"][field] for field in kept if field in info["config"]}
        if name == STREAM:
            incarnation = info["config"]["metadata"]["natsoc.incarnation"]
            config["metadata"] = {"natsoc.incarnation": incarnation}
        else:
            config["max_msgs_per_subject"] = 1
        saved.append({"config": config, "messages": messages})
    return saved


async def restore(site, saved):
    """Send each message as it was sent, guards and batches included. Only its time is new."""
    for stream in saved:
        name = stream["config"]["name"]
        await site.api("STREAM.CREATE", stream["config"], stream=name)
        for message in stream["messages"]:
            subject = message["subject"]
            data = message["data"].encode()
            headers = message["headers"] if name == STREAM else {}
            if "Nats-Batch-Id" in headers and "Nats-Batch-Commit" not in headers:
                await site.nc.publish(subject, data, headers=headers)
            else:
                await site.foreign(subject, data, headers or None)
