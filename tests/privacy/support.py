"""Customers with an e-mail address, and orders with the addresses of one or more of them."""

import json
from base64 import b64decode
from typing import Annotated

from pydantic import BaseModel

from natsoc import Event, EventStore, Projection, Repository
from natsoc.privacy import Erased, Keyring, Personal
from tests.support import PATIENCE, running

MASTER_KEY = bytes(range(32))
NEW_MASTER_KEY = bytes(range(32, 64))
SUBJECTS = ["customer.>", "order.>", "other.>"]


class Address(BaseModel, frozen=True):
    street: str


class Registered(Event):
    email: Annotated[str, Personal("")]
    plan: str = "free"


class Placed(Event):
    customer: str
    address: Annotated[Address | None, Personal(None, owner="customer")]


class Paid(Event):
    pass


def placed(customer, street):
    return Placed(customer=customer, address=Address(street=street))


def value_of(event):
    """What a state keeps of an event: its personal value, or else its name."""
    if isinstance(event, Placed):
        return event.address and event.address.street
    return event.email if isinstance(event, Registered) else type(event).__name__


def evolve(values, event):
    return (*values, value_of(event))


def values(history):
    return tuple(value_of(event.data) for event in history.events)


class Shop:
    def __init__(self, log, masters=(MASTER_KEY,), bucket=None):
        self.log = log
        keyring = Keyring(log, list(masters), bucket=bucket)
        self.keyring = keyring
        customers = EventStore(log, "customer", Registered | Erased, keyring=keyring)
        orders = EventStore(log, "order", Placed | Paid | Erased, keyring=keyring)
        self.customers = Repository(customers, initial=tuple, evolve=evolve)
        self.orders = Repository(orders, initial=tuple, evolve=evolve)

    async def register(self, id, email, **options):
        return await self.customers.execute(id, lambda _: Registered(email=email), **options)

    async def place(self, id, customer, street):
        return await self.orders.execute(id, lambda _: placed(customer, street))

    async def customer(self, id, **options):
        return (await self.customers.load(id, **options)).state

    async def order(self, id, **options):
        return (await self.orders.load(id, **options)).state

    def view(self, hook=None, **options):
        """A projection, and the values that it has handled."""
        seen = []

        async def handle(event, _):
            if hook:
                await hook(event)
            seen.append(value_of(event.data))

        stores = [self.customers.store, self.orders.store]
        return Projection("view", stores, handle, **options), seen

    async def project(self, **options):
        view, seen = self.view(**options)
        async with running(view):
            await view.caught_up(PATIENCE)
        return seen

    async def follow(self, count, id=None):
        async with self.orders.store.follow(id) as feed:
            return [value_of((await anext(feed)).data) for _ in range(count)]


async def release(site, events, name="customer", **options):
    """A store in another process, whose code has these events."""
    log = await site.log(subjects=SUBJECTS)
    return EventStore(log, name, events | Erased, keyring=Keyring(log, [MASTER_KEY]), **options)


async def as_the_release_wrote_it(site):
    """Rewrite the stream and the bucket as an earlier release wrote them.

    That release stored neither the header that lists the marked members, nor the witness.
    """
    messages = [await site.message(n + 1) for n in range(await site.count())]
    await site.api("STREAM.DELETE")
    await site.log(subjects=SUBJECTS)
    for subject, data, headers in messages:
        kept = {name: headers.get(name) for name in ("Natsoc-Revision", "Natsoc-Personal")}
        await site.foreign(subject, data, {name: text for name, text in kept.items() if text})
    await drop_witness(site)


async def drop_witness(site):
    bucket = bucket_of(site)
    await site.api("STREAM.PURGE", {"filter": f"$KV.{bucket}.=.master"}, stream=f"KV_{bucket}")


def errors_in(caplog):
    return [r.getMessage() for r in caplog.records if (r.name, r.levelname) == ("natsoc", "ERROR")]


def bucket_of(site):
    return f"natsoc-keys-{site.stream}"


async def entries(site):
    """The owners' entries, as any NATS client reads them: each wrapped key, or else `None`."""
    stream = f"KV_{bucket_of(site)}"
    found = {}
    info = await site.api("STREAM.INFO", {"subjects_filter": ">"}, stream=stream)
    for subject in info["state"].get("subjects", ()):
        if ".=." in subject:
            continue
        answer = await site.api("STREAM.MSG.GET", {"last_by_subj": subject}, stream=stream)
        name = subject.split(".", 2)[2]
        entry = json.loads(b64decode(answer["message"]["data"]))
        found[name] = entry["wrapped"]
    return found


async def live_keys(site):
    return {name for name, wrapped in (await entries(site)).items() if wrapped}
