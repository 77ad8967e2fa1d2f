"""The faults. Each one ends by undoing itself, and counts only if it took effect."""

import asyncio
import signal
from contextlib import asynccontextmanager, closing, suppress
from itertools import chain
from random import Random
from time import monotonic
from unittest.mock import patch
from urllib.parse import urlparse

from tests import changes, support
from tests.faults import copies
from tests.faults.harness import Stuck, World
from tests.faults.purges import Purger
from tests.faults.settings import STREAM
from tests.faults.writes import pick_hot
from tests.support import client as plain_client
from tests.support import hold_routes, out_of_descriptors

ACK = f'{{"stream":"{STREAM}","seq":'
WRITE = "Natsoc-Commit"
TURNS = f"_natsoc-live.{STREAM}.turns"
EDITS = [
    ({"allow_atomic": False}, {"allow_atomic": True}),
    ({"max_age": 10**15}, {"max_age": 0}),
    ({"max_bytes": 2**33, "discard": "old"}, {"max_bytes": -1, "discard": "new"}),
]
"""Each makes the stream unfit without losing a message, and comes with its cure."""


class Nemesis:
    """A fault lasts up to `longest` seconds. An election takes the servers 4 to 9."""

    def __init__(self, world: World, lane: str, longest: float) -> None:
        self.world = world
        self.random = Random(f"{world.settings.seed} {lane}")
        self.longest = longest

    async def strike(self, name: str) -> None:
        """`name` is a method and its target, such as "kill leader" or "stall link"."""
        action, role = name.split(" ", 1)
        world, dice = self.world, Random(self.random.random())
        if name in CLIENT_FAULTS:
            client = dice.choice(world.clients)
            with world.fault(name, f"client {client.number}"):
                await getattr(self, name.replace(" ", "_"))(client, dice)
            return await world.progress(1, client)
        leader = await world.leader()
        followers = [server for server in world.servers if server is not leader]
        dice.shuffle(followers)
        nodes = {"follower": followers[:1], "all": [leader, *followers]}.get(role, [leader])
        target = " ".join(f"node {world.servers.index(node)}" for node in nodes)
        isolates = bool(world.cluster) and action in ("pause", "partition", "delay")
        with world.fault(name, target, isolates=isolates) as fault:
            await getattr(self, action)(nodes, dice)
            if action in ("partition", "delay") and not world.settings.released:
                fault["stale_from"] = monotonic() - 0.01  # Until it heals, the lease holds.
            await world.leader()

    async def hold(self, dice: Random, longest: float | None = None) -> None:
        await asyncio.sleep(dice.uniform(0.1, 1) * min(self.longest, longest or self.longest))

    async def outlast(self, dice: Random) -> None:
        """Briefly; or until the other nodes have a leader, so that there are two; or for long."""
        length = dice.choice(["brief", "election", "election", "long"])
        if length == "long" and self.world.cluster:
            await self.hold(dice)
        elif length == "election" and self.world.cluster:
            await self.world.leader()
        await self.hold(dice, 2)

    async def kill(self, nodes, dice: Random) -> None:
        await asyncio.gather(*(node.kill() for node in nodes))
        await self.hold(dice, 3)
        await asyncio.gather(*(node.restart() for node in nodes))

    async def depose(self, nodes, dice: Random) -> None:
        await self.world.cluster.step_down(STREAM)

    async def pause(self, nodes, dice: Random) -> None:
        nodes[0].pause()
        await self.outlast(dice)
        nodes[0].resume()

    async def partition(self, nodes, dice: Random) -> None:
        self.world.cluster.partition(nodes[0])
        await self.outlast(dice)
        self.world.cluster.heal()

    async def delay(self, nodes, dice: Random) -> None:
        hold_routes(self.world.cluster, nodes[0])
        await self.outlast(dice)
        self.world.cluster.heal()

    async def scale(self, nodes, dice: Random) -> None:
        """Down to one replica, and up again."""
        async with self.operator() as nc:
            await self.scale_down(nc, dice)
            await changes.change(nc, STREAM, num_replicas=len(self.world.servers))

    async def move(self, nodes, dice: Random) -> None:
        """Only a stream of one replica has another node to go to."""
        async with self.operator() as nc:
            await self.scale_down(nc, dice)
            await changes.move(nc, STREAM, self.world.cluster)
            await changes.change(nc, STREAM, placement=None)
            await changes.change(nc, STREAM, num_replicas=len(self.world.servers))

    async def scale_down(self, nc, dice: Random) -> None:
        """The last step is taken as docs/operations.md says, and lasts longer than a look."""
        await changes.change(nc, STREAM, num_replicas=2)
        await self.hold(dice, 2)
        for step in ({"allow_atomic": False}, {"num_replicas": 1}, {"allow_atomic": True}):
            await changes.change(nc, STREAM, **step)
        await asyncio.sleep(1)
        await self.hold(dice, 3)

    async def edit(self, nodes, dice: Random) -> None:
        """For longer than a look lasts, so that every client meets it."""
        unfit, cured = dice.choice(EDITS)
        async with self.operator() as nc:
            await changes.change(nc, STREAM, **unfit)
            await asyncio.sleep(dice.uniform(1, 2))
            await changes.change(nc, STREAM, **cured)

    @asynccontextmanager
    async def operator(self):
        """A new replica has to copy the whole stream, so the patience grows with that."""
        patience = support.PATIENCE * (1 + self.world.commits // 50_000)
        async with plain_client(self.world.servers[0].url) as nc:
            try:
                with patch.object(support, "PATIENCE", patience):
                    yield nc
            except changes.NO_ANSWER as error:
                raise Stuck(f"a change of the stream was not carried out: {error!r}") from None

    async def starve(self, nodes, dice: Random) -> None:
        async with self.starved(nodes):
            await asyncio.sleep(self.world.settings.timeout * dice.uniform(1, 1.5))

    @asynccontextmanager
    async def starved(self, nodes):
        """The leader has the history on disk alone, and is out of file descriptors."""
        world = self.world
        await copies.begin_new_file(nodes[0].url)
        proxies = [proxy for client in world.clients for proxy in client.proxies]
        proxies += world.purge_proxies
        # One read that got through after the restart would bring the history back into memory.
        gates = [proxy.drop_request(count=10**9) for proxy in proxies]
        await asyncio.gather(*(node.stop() for node in nodes))
        # A starved server admits nobody. Only a request on a new link shows that a client is in.
        for proxy in proxies:
            proxy.cut()
        asked = [[p.wait_for_request() for p in c.proxies] for c in world.clients]
        await asyncio.gather(*(node.restart() for node in nodes))
        await world.leader()
        # A leader that is starved with a write still to store gives way to one that is not starved.
        await copies.wait_until_applied(nodes[0].url)
        leader = await world.leader()
        await world.until("every client", lambda: all(any(r.done() for r in c) for c in asked))
        with out_of_descriptors(leader):
            for rule in chain(gates, *asked):
                rule.cancel()
            yield
        await leader.restart()  # A stream whose file could not be written stays stopped.

    async def drop_acks(self, client, dice: Random) -> None:
        await self._drop(client, dice, "drop_reply", ACK)

    async def drop_replies(self, client, dice: Random) -> None:
        await self._drop(client, dice, "drop_reply", "")

    async def drop_writes(self, client, dice: Random) -> None:
        await self._drop(client, dice, "drop_request", WRITE)

    async def _drop(self, client, dice: Random, method: str, containing: str) -> None:
        cut = dice.random() < 0.3
        count = 1 if cut else dice.randint(1, 6)
        rules = [getattr(p, method)(containing, count=count, cut=cut) for p in client.proxies]
        try:
            await self.world.until("a message to drop", lambda: any(r.done() for r in rules))
        finally:
            for rule in rules:
                rule.cancel()

    async def drop_turns(self, client, dice: Random) -> None:
        """Its announcements get nowhere, as with no permission; or it hears none."""
        method = dice.choice(["drop_request", "drop_reply"])
        rules = [getattr(proxy, method)(TURNS, count=10**9) for proxy in client.proxies]
        await self.hold(dice, 3)
        for rule in rules:
            rule.cancel()

    async def forge_turns(self, client, dice: Random) -> None:
        """A stranger takes and gives up tickets for busy aggregates, and then falls silent."""
        for _ in range(dice.randint(1, 10)):
            for id in pick_hot(dice, self.world.settings.width, client.number), "old":
                await forge_ticket(self.world, id, dice.choice(["0", "0", "-", "9" * 20]))
            await asyncio.sleep(0.1)

    async def cut_link(self, client, dice: Random) -> None:
        for proxy in client.proxies:
            proxy.refuse()
        await self.hold(dice, dice.choice([0.1, 3]))
        for proxy in client.proxies:
            proxy.resume()

    async def stall_link(self, client, dice: Random) -> None:
        """What was held is then delivered late, or lost."""
        requests, replies = dice.choice([(True, True), (True, False), (False, True)])
        for proxy in client.proxies:
            proxy.stall(requests=requests, replies=replies)
        await asyncio.sleep(self.world.settings.timeout * dice.uniform(0.6, 1.8))
        lose = dice.random() < 0.3
        for proxy in client.proxies:
            if lose:
                proxy.cut()
            proxy.resume()

    async def kill_client(self, client, dice: Random) -> None:
        await client.kill()
        await client.start()

    async def pause_client(self, client, dice: Random) -> None:
        client.signal(signal.SIGSTOP)
        await self.hold(dice, 4)
        client.signal(signal.SIGCONT)


async def forge_ticket(world: World, id: str, sequence: str = "0") -> None:
    """Through every node that is up."""
    ticket = f"{'f' * 16} {sequence} account.{id}.>"
    for server in world.servers:
        address = urlparse(server.url)
        with suppress(OSError, TimeoutError):
            async with asyncio.timeout(0.2):
                reader, writer = await asyncio.open_connection(address.hostname, address.port)
                with closing(writer):
                    publish = f"PUB {TURNS} {len(ticket)}\r\n{ticket}\r\n"
                    writer.write(f'CONNECT {{"verbose":false}}\r\n{publish}PING\r\n'.encode())
                    while await reader.readline() not in (b"PONG\r\n", b""):
                        pass


CLIENT_FAULTS = [
    "drop turns",
    "forge turns",
    "drop acks",
    "drop replies",
    "drop writes",
    "cut link",
    "stall link",
    "kill client",
    "pause client",
]
CHANGES = ["scale stream", "move stream", "edit stream"]
SINGLE_FAULTS = ["kill server", "kill server", "pause server", "starve server", "edit stream"]
CLUSTER_FAULTS = [
    *(
        f"{action} {role}"
        for action in ("kill", "pause", "partition", "delay")
        for role in ("leader", "follower")
    ),
    "depose leader",
    "depose leader",
    "kill all",
    "starve all",
    *CHANGES,
]


async def storm(world: World, *, longest: float, calm: int, enough=None, servers=None) -> None:
    """Server faults and client faults side by side, in rounds that have every kind.

    It ends after one round, or else once `enough()`. The clients must make `calm` commits between
    two server faults. If there are tabs, purges run meanwhile, and a complete one follows.
    """

    async def lane(name: str, faults: list[str], commits: int) -> None:
        nemesis = Nemesis(world, name, longest)
        while True:
            for fault in nemesis.random.sample(faults, len(faults)):
                if enough and enough():
                    return
                await world.progress(commits)
                await nemesis.strike(fault)
            if not enough:
                return

    servers = servers or (CLUSTER_FAULTS if world.cluster else SINGLE_FAULTS)
    # Not a task group: a lane that is cancelled would leave its fault in place.
    lanes = [
        asyncio.create_task(lane("servers", servers, calm)),
        asyncio.create_task(lane("clients", CLIENT_FAULTS, calm // 4)),
    ]

    def is_over() -> bool:
        return all(task.done() for task in lanes)

    purger = Purger(world) if "tabs" in world.settings.office else None
    purging = [purger.purge_until(is_over, 2 * calm)] if purger else []
    for outcome in await asyncio.gather(*lanes, *purging, return_exceptions=True):
        if outcome:
            raise outcome
    if purger:
        await purger.complete_one()
