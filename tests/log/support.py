"""Where a test runs, and ways to look at a stream that do not pass through natsoc."""

import asyncio
from base64 import b64decode
from contextlib import AsyncExitStack
from typing import NamedTuple
from uuid import uuid4

import nats
import pytest

from natsoc import Log, Position, Unavailable
from natsoc.testing import FaultProxy, Server
from tests.support import PATIENCE, ask, client, eventually, routed

SUBJECTS = ["order.>", "stock.>"]
BRIEF = {"duplicate_window": 100_000_000}
ACK = b'{"stream":"'
"""In the acknowledgement of every stored write, and in no answer to a read."""


def on(*shapes):
    """By default a test runs on one node, through the private hook and through the public API."""
    return pytest.mark.parametrize("site", shapes, indirect=True)


everywhere = on("hook", "public", "three")
one_and_three = on("hook", "three")
once = on("hook")


class Stored(NamedTuple):
    sequence: int
    subject: str
    data: bytes
    headers: dict[str, str]


class Site:
    """A server or a cluster, and a stream name. What a test opens here is closed after it."""

    def __init__(self, url, stream, cluster=None):
        self.url = url
        self.stream = stream
        self.cluster = cluster
        self.replicas = 3 if cluster else 1
        self.urls = cluster.urls if cluster else [url] * 3
        self._stack = AsyncExitStack()

    async def __aenter__(self):
        self.nc = await self.client()
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    def enter(self, manager):
        return self._stack.enter_async_context(manager)

    def new_log(self, **options):
        defaults = {"subjects": SUBJECTS, "replicas": self.replicas, "timeout": PATIENCE}
        return Log(options.pop("stream", self.stream), **defaults | options)

    async def log(self, target=None, **options):
        """A connected log, with a connection of its own unless `target` is a client."""
        target = target or self.url
        dialling = {"reconnect_time_wait": 0.01} if isinstance(target, str) else {}
        return await self.enter(self.new_log(**options).connect(target, **dialling))

    async def hasty_log(self, target=None, timeout=0.4, **options):
        """A log whose calls soon time out. On a busy machine so may its first tries to connect."""
        return await eventually(lambda: self.log(target, timeout=timeout, **options), Unavailable)

    async def client(self, url=None, **options):
        return await self.enter(client(url or self.url, **{"max_reconnect_attempts": -1} | options))

    async def proxy(self, url=None):
        return await self.enter(FaultProxy(url or self.url))

    async def elsewhere(self, **options):
        """A server of the test's own, and a site on it."""
        server = await self.enter(Server(**options))
        site = await self.enter(Site(server.url, self.stream))
        site.server = server
        return site

    def other_stream(self, suffix="_OTHER"):
        name = self.stream + suffix
        self._stack.push_async_callback(self.ask, f"STREAM.DELETE.{name}")
        return name

    async def ask(self, path, body=None):
        async def request():
            answer = await ask(self.nc, path, body, seconds=5)
            if answer.get("error", {}).get("err_code") == 10008:
                raise TimeoutError("no leader")
            return answer

        return await eventually(request, (TimeoutError, nats.errors.NoRespondersError))

    async def api(self, path, body=None):
        answer = await self.ask(path, body)
        assert "error" not in answer, answer
        return answer

    async def create(self, **settings):
        """A stream that somebody else made: fit for use, but with no subject for markers."""
        config = {
            "name": self.stream,
            "subjects": SUBJECTS,
            "num_replicas": self.replicas,
            "allow_atomic": True,
            "allow_direct": True,
        } | settings
        await self.api(f"STREAM.CREATE.{config['name']}", config)
        await self.routed()

    async def routed(self):
        """Wait until plain clients of every node can write to the site's new stream."""
        for url in self.cluster.urls if self.cluster else ():
            async with client(url) as nc:
                await routed(nc, "order.0")

    async def update(self, **settings):
        config = (await self.info())["config"]
        await self.api(f"STREAM.UPDATE.{self.stream}", config | settings)

    async def info(self, stream=None):
        return await self.api(f"STREAM.INFO.{stream or self.stream}")

    async def exists(self):
        return "error" not in await self.ask(f"STREAM.INFO.{self.stream}")

    async def count(self, stream=None):
        return (await self.info(stream))["state"]["messages"]

    async def consumers(self, count):
        """The names of the stream's consumers, once there are `count`.

        A cluster's metadata leader lists them, and may hear of a change after it was acknowledged.
        """

        async def names():
            found = (await self.api(f"CONSUMER.NAMES.{self.stream}"))["consumers"] or []
            assert len(found) == count, found
            return found

        return await eventually(names)

    async def erase(self, sequence):
        await self.api(f"STREAM.MSG.DELETE.{self.stream}", {"seq": sequence, "no_erase": True})

    async def stored(self, stream=None):
        """Every message, markers included, as the stream's leader has it."""
        found, path = [], f"STREAM.MSG.GET.{stream or self.stream}"
        while True:
            query = {"seq": found[-1].sequence + 1 if found else 1, "next_by_subj": ">"}
            answer = await self.ask(path, query)
            if "error" in answer:
                assert answer["error"]["err_code"] == 10037, answer
                return found
            message = answer["message"]
            lines = b64decode(message.get("hdrs", "")).decode().split("\r\n")[1:]
            headers = dict(line.split(": ", 1) for line in lines if line)
            data = b64decode(message.get("data", ""))
            found.append(Stored(message["seq"], message["subject"], data, headers))

    async def payloads(self):
        return [m.data for m in await self.stored() if not m.subject.startswith("_natsoc.")]

    async def holds(self, count, stream=None):
        async def check():
            assert await self.count(stream) == count

        await eventually(check)


async def put(log, *subjects):
    """Publish to each subject in turn, with no guard."""
    return [await log.publish(subject, subject.encode(), expect=None) for subject in subjects]


async def commit(log, *subjects, guards=(), key=None, data=b""):
    async with log.transaction(key=key) as tx:
        for guard in guards:
            tx.expect(guard)
        for subject in subjects:
            tx.publish(subject, data)
    return tx


async def write(log, size, guard, *, key=None, data=b"mine"):
    """Write under `order.1`: one message by `publish`, or more in a transaction."""
    if size == 1:
        return await log.publish("order.1.placed", data, expect=guard, key=key)
    guards = [guard] if guard else []
    return (
        await commit(log, *["order.1.placed"] * size, guards=guards, key=key, data=data)
    ).position


async def read(replay):
    return [record async for record in replay]


async def sequences(replay):
    return [record.sequence async for record in replay]


async def take(feed, count):
    async with asyncio.timeout(PATIENCE):
        return [await anext(feed) for _ in range(count)]


def moved(position, sequence):
    """The position of another sequence in the same stream, whether or not it is there yet."""
    stream, _, incarnation = str(position).split("-")
    return Position.parse(f"{stream}-{sequence:016x}-{incarnation}")


def writes(subjects):
    """Of the subjects that a proxy recorded, those that go to the stream."""
    return [subject for subject in subjects if not subject.startswith("$JS.")]


async def outlast_the_duplicate_window(site, subject="stock.clock"):
    """Ids leave the window in order, so once a new one has left, all before it have."""

    async def publish():
        ack = await site.nc.jetstream().publish(subject, headers={"Nats-Msg-Id": token})
        assert not ack.duplicate

    token = uuid4().hex
    await publish()
    await eventually(publish)
