"""One run: servers, proxies and client processes, a schedule of faults, and then the evidence."""

import asyncio
import json
import sqlite3
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, closing, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from time import monotonic

from natsoc import Log
from natsoc.testing import Cluster, FaultProxy, Server
from tests import changes
from tests.faults import copies
from tests.faults.bank import SUBJECTS
from tests.faults.journal import Journal
from tests.faults.process import ClientProcess
from tests.faults.settings import STREAM, Settings
from tests.promises.support import RELEASED, unpack
from tests.support import until

PATIENCE = 90
_SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE applied (sequence INTEGER, account TEXT, amount INTEGER);
CREATE TABLE balances (account TEXT PRIMARY KEY, balance INTEGER);
CREATE TRIGGER total AFTER INSERT ON applied BEGIN
    INSERT INTO balances VALUES (new.account, new.amount)
    ON CONFLICT (account) DO UPDATE SET balance = balance + new.amount;
END;
"""


class Stuck(Exception):
    """The clients made no progress although they could have."""


class World:
    """What a schedule acts on."""

    cluster: Cluster | None = None
    servers: tuple[Server, ...]
    clients: list[ClientProcess]
    purge_proxies: list[FaultProxy]
    """`natsoc purge` reaches each node through one of these."""

    def __init__(self, settings: Settings, folder: Path) -> None:
        self.settings = settings
        self.folder = folder
        self.faults = 0
        self.journal = Journal(folder / "run.jsonl")

    @property
    def commits(self) -> int:
        return sum(client.commits for client in self.clients)

    async def leader(self) -> Server:
        return await self.cluster.leader(STREAM) if self.cluster else self.servers[0]

    def projected(self) -> int:
        if not self.settings.projection:
            return 0
        with closing(sqlite3.connect(self.folder / "model.db", timeout=PATIENCE)) as db:
            return db.execute("SELECT count(*) FROM applied").fetchone()[0]

    async def until(self, what: str, condition: Callable[[], bool], work=lambda: 0) -> None:
        """A slow machine is not stuck: the wait goes on for as long as `work()` changes."""
        deadline, done = monotonic() + PATIENCE, work()
        while not condition():
            if monotonic() > deadline and done != (done := work()):
                deadline = monotonic() + PATIENCE
            if any(client.crashed for client in self.clients):
                raise Stuck(f"a client crashed before {what}")
            if monotonic() > deadline:
                raise Stuck(f"{PATIENCE} s passed without {what}")
            await asyncio.sleep(0.02)

    async def progress(self, commits: int, client: ClientProcess | None = None) -> None:
        source = client or self
        target = source.commits + commits
        await self.until(
            f"{commits} more commits", lambda: source.commits >= target, lambda: source.commits
        )

    @contextmanager
    def fault(self, name: str, target: str, *, isolates: bool = False) -> Iterator[dict]:
        """Record a fault. One that `isolates` a node may leave it answering as a stale leader."""
        fields = {"name": name, "target": target, "start": monotonic(), "isolates": isolates}
        try:
            yield fields
        finally:
            self.faults += 1
            self.journal.write("fault", **fields)


async def run(settings: Settings, folder: Path, schedule: Callable[[World], Awaitable]) -> None:
    """Leave in `folder` all that `evidence.load` needs."""
    (folder / "settings.json").write_text(json.dumps(asdict(settings)))
    if settings.projection:
        with closing(sqlite3.connect(folder / "model.db")) as db:
            db.executescript(_SCHEMA)
    world = World(settings, folder)
    async with AsyncExitStack() as stack:
        stack.callback(world.journal.close)
        await _start_servers(world, stack)
        await _start_clients(world, stack)
        world.purge_proxies = [
            await stack.enter_async_context(FaultProxy(server.url)) for server in world.servers
        ]
        world.journal.write("start", server=world.servers[0].version)
        try:
            for client in world.clients:
                await world.progress(1, client)
            await schedule(world)
            await _finish(world)
        except Stuck as error:
            world.journal.write("stuck", why=str(error))
        for client in world.clients:
            await client.kill()
        if await _note_health(world):
            await copies.save(world.servers, world.cluster, folder)
        else:
            await copies.save_as_they_are(world.servers, folder)


async def _note_health(world: World) -> bool:
    """Whether every node is healthy. One may still be catching up, so they get some time."""

    async def are_healthy() -> bool:
        answers[:] = [await changes.health(server) for server in world.servers]
        return set(answers) == {"ok"} or any(map(changes.is_stopped, answers))

    answers: list[str] = []
    with suppress(TimeoutError):
        await until(are_healthy, copies.REJOIN_SECONDS)
    world.journal.write("health", nodes=answers)
    return set(answers) == {"ok"}


async def _start_servers(world: World, stack: AsyncExitStack) -> None:
    replicas = world.settings.replicas
    if replicas > 1:
        world.cluster = await stack.enter_async_context(Cluster(replicas, partitionable=True))
        world.servers = world.cluster.servers
    else:
        world.servers = (await stack.enter_async_context(Server()),)
    for n, server in enumerate(world.servers):
        keep = (world.folder / f"server-{n}.log").write_bytes
        stack.callback(lambda s=server, keep=keep: keep(s._process._output.read_bytes()))
    log = Log(STREAM, subjects=SUBJECTS, replicas=replicas, timeout=PATIENCE)
    async with log.connect(world.servers[0].url):
        await world.leader()


async def _start_clients(world: World, stack: AsyncExitStack) -> None:
    world.clients, servers = [], world.servers
    release = world.folder / "release"
    if world.settings.released:
        unpack(RELEASED[-1], release, "natsoc")
    for number in range(world.settings.clients):
        is_released = number >= world.settings.clients - world.settings.released
        first = number % len(servers)
        proxies = [
            await stack.enter_async_context(FaultProxy(server.url))
            for server in servers[first:] + servers[:first]
        ]
        client = ClientProcess(world.folder, number, proxies, release if is_released else None)
        world.clients.append(client)
        stack.push_async_callback(client.kill)
        await client.start()


async def _finish(world: World) -> None:
    """With every fault over, all writes must settle, and all workers and readers catch up."""
    clients = world.clients
    for client in clients:
        await world.progress(1, client)
    for client in clients:
        client.tell()
    await world.until("every write settling", lambda: all(client.quiet for client in clients))
    for client in clients:
        client.tell()
    await world.until(
        "the back office catching up",
        lambda: all(client.quiet for client in clients),
        lambda: sum(client.steps for client in clients),
    )
    world.journal.write("quiet", head=await copies.head((await world.leader()).url))
    for client in clients:
        client.tell()
    await world.until(
        "every reader catching up", lambda: all(c.ended for c in clients), world.projected
    )
