"""What the tests of every layer share: waiting on conditions, and plain clients of a server."""

import asyncio
import contextvars
import inspect
import json
import resource
import time
from contextlib import asynccontextmanager, contextmanager, suppress

import nats
import pytest

PATIENCE = 30
"""An upper bound on anything that should happen, in seconds, wide enough for a busy machine."""


async def until(condition, seconds=PATIENCE):
    """The first true result of `condition`, which may be async."""
    async with asyncio.timeout(seconds):
        while True:
            found = condition()
            if found := await found if inspect.isawaitable(found) else found:
                return found
            await asyncio.sleep(0.005)


async def eventually(attempt, failure=AssertionError):
    """Repeat `attempt` until it stops raising `failure`."""
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            return await attempt()
        except failure:
            if time.monotonic() > deadline:
                raise
        await asyncio.sleep(0.01)


async def soon(awaitable):
    async with asyncio.timeout(PATIENCE):
        return await awaitable


async def never_cancelled(call):
    """Await `call`, and fail if it cancels its own task, as `asyncio.timeout` does."""
    cancellations = []

    class Watched(asyncio.Task):
        def cancel(self, msg=None):
            cancellations.append(msg)
            return super().cancel(msg)

    try:
        return await soon(Watched(call))
    finally:
        assert cancellations == []


def as_rival(call):
    """Starts a call from inside a `decide` or `work`, as if another request had made it."""
    return asyncio.create_task(call, context=contextvars.Context())


async def cancel(task):
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await soon(task)


@asynccontextmanager
async def running(view):
    """Yields the task of `view.run`, which a test that expects it to fail must await."""
    task = asyncio.create_task(view.run())
    try:
        yield task
    finally:
        task.cancel()
        await asyncio.wait([task])
        if not task.cancelled():
            task.exception()


async def in_state(view, state):
    async def check():
        status = await view.status()
        return status.state == state and status

    return await until(check)


@asynccontextmanager
async def client(url, **options):
    """A plain nats-py client that reconnects at once, and logs nothing."""

    async def ignore(error):
        pass

    defaults = {"error_cb": ignore, "reconnect_time_wait": 0.01, "connect_timeout": PATIENCE}
    nc = await nats.connect(url, **defaults | options)
    try:
        yield nc
    finally:
        with suppress(OSError):  # It flushes, even into a link that was cut.
            await nc.close()


async def ask(nc, path, body=None, *, prefix="$JS.API", seconds=PATIENCE):
    """The answer of the JetStream API, which may be an error."""
    request = b"" if body is None else json.dumps(body).encode()
    return json.loads((await nc.request(f"{prefix}.{path}", request, seconds)).data)


async def api(nc, path, body=None, prefix="$JS.API"):
    answer = await ask(nc, path, body, prefix=prefix)
    assert "error" not in answer, answer
    return answer


async def keep_folder(url, replicas=1):
    """Give the account a stream that stays, so that a test may delete its own and create another.

    After an account's last stream, the server removes its folder in the background, even from
    under a new stream, which then fails with 10049. natsoc copes with that; a plain client cannot.
    """
    async with client(url) as nc:
        await api(nc, "STREAM.CREATE.KEEPER", {"name": "KEEPER", "num_replicas": replicas})


async def routed(nc, subject):
    """Wait until the stream that takes `subject` hears `nc`, by a write that it must refuse.

    A cluster's node can pass on the news that a stream was created before it has heard of the
    stream's subscriptions, or that those of a deleted one are gone.
    """
    impossible = {"Nats-Expected-Last-Sequence": str(2**62)}
    unheard = (TimeoutError, nats.errors.NoRespondersError)
    await eventually(lambda: nc.request(subject, b"", 1, headers=impossible), unheard)


def routes_of(cluster, server):
    """The relay of each of a node's routes, with the direction that leads to that node."""
    index = cluster.servers.index(server)
    return [
        (relay, "requests" if ends[1] == index else "replies")
        for ends, relay in cluster._relays.items()
        if index in ends
    ]


def hold_routes(cluster, server):
    """A partition that closes no link, and delivers what it held at `cluster.heal()`."""
    for relay, _ in routes_of(cluster, server):
        relay.stalled.update(("requests", "replies"))
    cluster._cut_off.add(server)


@contextmanager
def out_of_descriptors(*servers):
    """The servers keep their open files and sockets, and can open no more."""
    pids = [server._process._child.pid for server in servers]
    limits = {pid: resource.prlimit(pid, resource.RLIMIT_NOFILE) for pid in pids}
    for pid, (_, hard) in limits.items():
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, hard))
    try:
        yield
    finally:
        for pid, limit in limits.items():
            resource.prlimit(pid, resource.RLIMIT_NOFILE, limit)


def warnings_in(caplog):
    """The texts that natsoc has logged as warnings."""
    return [
        r.getMessage() for r in caplog.records if (r.name, r.levelname) == ("natsoc", "WARNING")
    ]
