"""What an operator does to a stream on a cluster, and whether the nodes have come through it."""

import nats

from tests.support import ask, eventually

NO_ANSWER = (AssertionError, TimeoutError, nats.errors.NoRespondersError)
CRITICAL = "critical write error"
"""What a node logs, in any letter case, as it stops a stream for good."""


async def settled(nc, stream):
    """The stream's description, once it has a leader and all its replicas, and no others."""

    async def describe():
        info = await ask(nc, f"STREAM.INFO.{stream}", seconds=2)
        cluster = info.get("cluster", {})
        peers = cluster.get("replicas", [])
        assert cluster.get("leader") and "desired" not in cluster, info
        assert len(peers) + 1 == info["config"]["num_replicas"], info
        assert all(peer["current"] for peer in peers), info
        assert ("raft_group" in cluster) == bool(peers), info
        return info

    return await eventually(describe, NO_ANSWER)


async def begin_change(nc, stream, **changes):
    async def update():
        config = (await settled(nc, stream))["config"]
        answer = await ask(nc, f"STREAM.UPDATE.{stream}", config | changes, seconds=5)
        assert "error" not in answer, answer

    await eventually(update, NO_ANSWER)


async def change(nc, stream, **changes):
    """Edit the stream, and wait until the cluster has carried that out."""

    async def is_changed():
        config = (await settled(nc, stream))["config"]
        assert all(config.get(name) == value for name, value in changes.items() if value), config

    await begin_change(nc, stream, **changes)
    await eventually(is_changed)


async def other_node(nc, stream, cluster):
    leader = (await settled(nc, stream))["cluster"]["leader"]
    return next(server.name for server in cluster.servers if server.name != leader)


async def move(nc, stream, cluster):
    """Move a stream of one replica to another node. Meanwhile it has two, and reports one."""
    target = await other_node(nc, stream, cluster)

    async def has_arrived():
        assert (await settled(nc, stream))["cluster"]["leader"] == target

    await change(nc, stream, placement={"tags": [target]})
    await eventually(has_arrived)


def critical_errors(server):
    lines = server._process._output.read_text(errors="replace").splitlines()
    return [line for line in lines if CRITICAL in line.lower()]


async def health(server):
    """What the node says is wrong, or else "ok"."""
    page = await server._monitor("/healthz")
    return page.get("error") or page["status"]


def is_stopped(health):
    """Whether a node's `health` is one that no waiting cures."""
    return "write error" in health


async def assert_healthy(cluster):
    async def check():
        assert [await health(server) for server in cluster.servers] == ["ok"] * 3

    assert not [line for server in cluster.servers for line in critical_errors(server)]
    await eventually(check)
