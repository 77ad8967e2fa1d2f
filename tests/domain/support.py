"""A small bank, and the means to look at its stream from outside natsoc."""

import asyncio
import json
from base64 import b64decode
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass
from unittest.mock import patch

import pytest

from natsoc import Event, EventStore, Log, Repository
from natsoc._format.keys import generated_key
from natsoc.testing import FaultProxy
from tests.support import ask, routed

on_one_node_and_three = pytest.mark.parametrize("replicas", [1, 3], ids=["R1", "R3"])
on_three_nodes = pytest.mark.parametrize("replicas", [3], ids=["R3"])


class Deposited(Event):
    cents: int


class Withdrawn(Event):
    cents: int


@dataclass(frozen=True)
class Account:
    balance: int = 0


class Overdrawn(Exception):
    pass


def evolve(account, event):
    sign = 1 if isinstance(event, Deposited) else -1
    return Account(account.balance + sign * event.cents)


def deposit(*amounts):
    return lambda account: deposits(*amounts)


def deposits(*amounts):
    return [Deposited(cents=cents) for cents in amounts]


def withdraw(cents):
    def decide(account):
        if account.balance < cents:
            raise Overdrawn
        return [Withdrawn(cents=cents)]

    return decide


def store_on(log, **options):
    return EventStore(log, "account", Deposited | Withdrawn, **options)


def accounts_on(log, **options):
    return Repository(store_on(log), **{"initial": Account, "evolve": evolve, **options})


def amounts(history):
    return [recorded.data.cents for recorded in history.events]


def versions(history):
    return [recorded.version for recorded in history.events]


class Counting:
    """An `evolve` that counts its calls."""

    calls = 0

    def __call__(self, account, event):
        self.calls += 1
        return evolve(account, event)


class Site:
    """One test's stream. Each log that it opens has its own connection, like another process."""

    def __init__(self, urls, stream, replicas, nc):
        self.urls = urls
        self.stream = stream
        self.replicas = replicas
        self.nc = nc
        self.exits = AsyncExitStack()

    async def log(self, url=None, stream=None, **options):
        defaults = {"subjects": ["account.>", "other.>"], "replicas": self.replicas, "timeout": 30}
        log = Log(stream or self.stream, **defaults | options)
        return await self.exits.enter_async_context(log.connect(url or self.urls[0]))

    async def store(self, **options):
        return store_on(await self.log(), **options)

    async def accounts(self, **options):
        return accounts_on(await self.log(), **options)

    async def proxy(self):
        return await self.exits.enter_async_context(FaultProxy(self.urls[0]))

    def another_stream(self, suffix):
        name = f"{self.stream}_{suffix}"
        self.exits.push_async_callback(self.api, "STREAM.DELETE", stream=name, check=False)
        return name

    async def api(self, path, body=None, *, stream=None, check=True):
        answer = await ask(self.nc, f"{path}.{stream or self.stream}", body)
        assert not (check and "error" in answer), answer
        return answer

    async def foreign(self, subject, data, headers=None):
        """Publish as a program that knows nothing of natsoc. Returns the sequence."""
        payload = data if isinstance(data, bytes) else json.dumps(data).encode()
        if self.replicas > 1:
            await routed(self.nc, subject)
        ack = json.loads((await self.nc.request(subject, payload, 30, headers=headers)).data)
        assert "error" not in ack, ack
        return ack["seq"]

    async def foreign_deposit(self, id, cents, headers=None):
        return await self.foreign(f"account.{id}.Deposited", {"cents": cents}, headers)

    async def message(self, sequence):
        """The subject, payload and headers at `sequence`."""
        message = (await self.api("STREAM.MSG.GET", {"seq": sequence}))["message"]
        lines = b64decode(message.get("hdrs", "")).decode().split("\r\n")[1:]
        headers = dict(line.split(": ", 1) for line in lines if line)
        return message["subject"], b64decode(message.get("data", "")), headers

    async def count(self, stream=None):
        return (await self.api("STREAM.INFO", stream=stream))["state"]["messages"]

    async def delete(self, sequence):
        await self.api("STREAM.MSG.DELETE", {"seq": sequence, "no_erase": True})

    async def purge(self, filter, **options):
        await self.api("STREAM.PURGE", {"filter": filter, **options})


@dataclass
class Traffic:
    result: object
    round_trips: int
    requests: list[str]


@contextmanager
def _unanswered(proxy):
    """The reply subjects of the requests that have reached the proxy and got no reply yet."""
    inboxes = set()
    judge = proxy._judge

    def watch(direction, subject, frame):
        if direction == "replies":
            inboxes.discard(subject)
        else:
            after_subject = frame[: frame.index(b"\r\n")].decode().split()[2:]
            inboxes.update(word for word in after_subject if not word.isdigit())
        return judge(direction, subject, frame)

    with patch.object(proxy, "_judge", watch):
        yield inboxes


async def measure(proxy, call):
    """Await `call`, letting its requests through one flight at a time.

    The client and the proxy share this event loop. So a flight is complete when the one before is
    answered and some turns of the loop bring no more requests, however slow the machine is.
    """
    proxy.stall(replies=False)
    task = asyncio.ensure_future(call)
    released = 0
    round_trips = 0
    flight = set()
    with proxy.record() as seen, _unanswered(proxy) as unanswered:
        while not task.done():
            await asyncio.wait([task], timeout=0.001)
            if flight & unanswered:
                continue
            held = released
            while held < len(seen):
                held = len(seen)
                for _ in range(50):
                    await asyncio.sleep(0)
            if held > released:
                released = held
                round_trips += 1
                flight = set(unanswered)
                proxy.resume()
                proxy.stall(replies=False)
    proxy.resume()
    return Traffic(task.result(), round_trips, list(seen))


async def key_of_first_commit(site):
    """The key that `OutcomeUnknown` would give for the first commit, an unkeyed one on `a`."""
    commit_id = (await site.message(1))[2]["Natsoc-Commit"].split()[0]
    return generated_key(commit_id, "account.a.>")
