"""Several real nats-servers that replicate streams."""

import os
from collections.abc import Callable
from contextlib import AsyncExitStack, ExitStack
from itertools import permutations
from typing import Self

from natsoc.testing._api import NeedsCredentials, delete_stream, jetstream
from natsoc.testing._ports import HOST, reserve_port
from natsoc.testing._relay import Relay
from natsoc.testing._server import Server
from natsoc.testing._waiting import until

_PROBE = "NATSOC_PROBE"
_MAX_REPLICAS = 5
_POOL = 3
"""The routes between two nodes, besides the system account's own."""


class _Node(Server):
    in_majority: Callable[[Server], bool]

    def _can_serve_streams(self) -> bool:
        return self.in_majority(self)

    def _config_text(self) -> str:
        return f'server_tags: ["{self.name}"]\n{super()._config_text()}'


class Cluster:
    """A JetStream cluster on loopback ports, running inside `async with`.

    Entering waits until the cluster can create a stream with a replica on every node. With auth, it
    can try that only through `no_auth_user`. Nodes do not advertise each other to clients, so a
    client behind a `FaultProxy` stays behind it. Each node has its name as a tag, so a stream's
    `placement` can put it on that node, or move it there.

    With auth and no `no_auth_user`, the first stream may be refused for a moment with "no suitable
    peers". Any node answers "no responders" until it has heard of a new stream: natsoc then tries
    again, and a plain client must do so too.

    Args:
        size: The number of nodes.
        binary: The executable, as for `Server`.
        config: More configuration for every node.
        partitionable: Run the routes through proxies, for `partition`. Such a cluster needs the
            event loop that entered it to keep running; any other belongs to no loop.
    """

    servers: tuple[Server, ...]

    def __init__(
        self,
        size: int = 3,
        *,
        binary: str | os.PathLike[str] | None = None,
        config: str = "",
        partitionable: bool = False,
    ) -> None:
        if size < 2:
            raise ValueError(f"a cluster needs at least 2 nodes, not {size}; use Server for one")
        self._size = size
        self._binary = binary
        self._config = config
        self._partitionable = partitionable
        self._relays: dict[tuple[int, int], Relay] = {}
        self._cut_off: set[Server] = set()
        self.servers = ()

    async def __aenter__(self) -> Self:
        if self.servers:
            raise RuntimeError("the cluster is already entered")
        async with AsyncExitStack() as resources:
            resources.callback(self._forget)
            await self._start(resources)
            await self._wait_until_formed()
            self._resources = resources.pop_all()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._resources.aclose()

    @property
    def url(self) -> str:
        """The first node's URL."""
        return self.servers[0].url

    @property
    def urls(self) -> list[str]:
        """The URL of each node, in the order of `servers`."""
        return [server.url for server in self.servers]

    async def leader(self, stream: str) -> Server:
        """Wait for a leader of the stream on which all its reachable replicas agree.

        A node that is dead, paused or cut off is never the answer.
        """
        return await until(lambda: self._leader(stream), lambda: f"stream {stream} has no leader")

    async def step_down(self, stream: str) -> Server:
        """Make the stream's leader hand over, and return the new one.

        It uses the JetStream API with no credentials: with auth, set `no_auth_user`.
        """
        old = await self.leader(stream)
        accepted = False

        async def replaced() -> Server | None:
            nonlocal accepted
            leader = await self._leader(stream)
            if leader is not old:
                accepted = False  # should the old leader win the election, it is asked again
                return leader
            if not accepted:
                reply = await jetstream(old.url, f"STREAM.LEADER.STEPDOWN.{stream}")
                accepted = "error" not in reply
            return None

        return await until(replaced, lambda: f"{old.name} still leads stream {stream}")

    def partition(self, server: Server) -> None:
        """Cut a node off from its peers until `heal`. Clients still reach it."""
        if not self._partitionable:
            raise RuntimeError("the cluster's routes are direct; pass partitionable=True")
        if server not in self.servers:
            raise ValueError(f"server {server.name} is not a node of this cluster")
        self._cut_off.add(server)
        for ends, relay in self._relays.items():
            if self.servers.index(server) in ends:
                relay.refuse()

    def heal(self) -> None:
        """Admit all routes again. The nodes reconnect by themselves within a few seconds."""
        self._cut_off.clear()
        for relay in self._relays.values():
            relay.resume()

    async def _start(self, resources: AsyncExitStack) -> None:
        reservations = resources.enter_context(ExitStack())
        ports = [reserve_port(reservations) for _ in range(self._size)]
        routes = {ends: ports[ends[1]] for ends in permutations(range(self._size), 2)}
        advertise = ""
        if self._partitionable:
            for ends, port in routes.items():
                self._relays[ends] = await resources.enter_async_context(Relay(HOST, port))
                routes[ends] = self._relays[ends].port
            # Peers dial any address that they hear of, so let them hear of one that leads nowhere.
            advertise = f'advertise: "{HOST}:{reserve_port(reservations)}"'
        name = f"cluster-{os.urandom(4).hex()}"
        for index, port in enumerate(ports):
            peers = [f'"nats://{HOST}:{to}"' for ends, to in routes.items() if ends[0] == index]
            block = f"""cluster {{
                name: "{name}"
                listen: "{HOST}:{port}"
                routes: [{", ".join(peers)}]
                pool_size: {_POOL}
                no_advertise: true
                {advertise}
            }}"""
            node = _Node(binary=self._binary, config=f"{block}\n{self._config}")
            node.in_majority = self._in_majority
            await resources.enter_async_context(node)
            self.servers += (node,)

    async def _wait_until_formed(self) -> None:
        async def routed() -> bool:
            pages = [await server._monitor("/routez") for server in self.servers]
            return all(page["num_routes"] >= (self._size - 1) * (_POOL + 1) for page in pages)

        async def formed() -> bool:
            for server in self.servers:
                meta = (await server._monitor("/jsz")).get("meta_cluster", {})
                peers = [peer for peer in meta.get("replicas") or () if peer.get("current")]
                if meta.get("leader") == server.name and len(peers) == self._size - 1:
                    return all([await node._ready() for node in self.servers])
            return False

        async def places_a_stream() -> bool:
            replicas = min(self._size, _MAX_REPLICAS)
            config = {"name": _PROBE, "storage": "memory", "num_replicas": replicas}
            return "error" not in await jetstream(self.url, f"STREAM.CREATE.{_PROBE}", config)

        def failure() -> str:
            return self.servers[0]._report("has not formed a cluster")

        # An election needs only the system account's routes. When a pool's first route comes up
        # later, the node forgets that peer's statistics.
        await until(routed, failure)
        await until(formed, failure)
        # Placement also needs each node's statistics, which no monitoring page shows arriving.
        try:
            await until(places_a_stream, failure)
        except NeedsCredentials:
            return
        await delete_stream(self.url, _PROBE)

    async def _leader(self, stream: str) -> Server | None:
        reachable = self._reachable()
        opinions = {}  # For each node that has the stream, the name of its leader.
        for server in reachable:
            page = await server._monitor("/jsz?accounts=true&streams=true")
            for account in page.get("account_details") or ():
                for detail in account.get("stream_detail") or ():
                    if detail["name"] == stream:
                        opinions[server] = detail.get("cluster", {}).get("leader")
        named = set(opinions.values())
        return next((node for node in opinions if named == {node.name}), None)

    def _reachable(self) -> list[Server]:
        return [
            server
            for server in self.servers
            if server._process.running and not server._process.paused
            if server not in self._cut_off
        ]

    def _in_majority(self, server: Server) -> bool:
        reachable = self._reachable()
        return server in reachable and 2 * len(reachable) > self._size

    def _forget(self) -> None:
        self.servers = ()
        self._relays.clear()
        self._cut_off.clear()
