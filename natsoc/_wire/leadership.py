"""What a stream's description says of its leader. No I/O is here."""

import math
from typing import NamedTuple, Self

from natsoc._errors import Unavailable
from natsoc._wire.api import Json

HEARD_SECONDS = 2.0
"""A leader is trusted if it has heard from a majority within this time. Its followers answer a
heartbeat each second, and wait at least 4 s before they elect another."""


class Leadership(NamedTuple):
    is_clustered: bool
    """Whether the stream's server is in a cluster. A stream there can get more replicas at any
    moment, and has two while it is being moved, although it reports one."""
    group: str
    """The name of its Raft group, which a restore or a change of replicas makes anew. Empty for a
    single replica."""
    term: tuple[str, str] | None
    """The leader's name, and the time of its election. `None` if the description is not the
    leader's own."""
    unheard: float
    """For how many seconds the leader had not heard a majority."""
    nodes: tuple[str, ...]
    lag: int
    """How many messages the replica that is furthest behind has yet to copy."""

    @classmethod
    def of(cls, info: Json) -> Self:
        cluster = info.get("cluster") or {}
        leader = cluster.get("leader", "")
        peers = cluster.get("replicas") or []
        names = [peer.get("name", "") for peer in peers]
        group = cluster.get("raft_group", "")
        # A single server that is a leaf node gives its own name as the cluster's.
        is_clustered = bool(group or peers) or cluster.get("name", leader) != leader
        # A node with no leader answers from its copy. So does the loser of a new stream's first
        # election, for some seconds, and it lists the leader among the other replicas.
        is_from_leader = not peers or (leader and leader not in names)
        term = (leader, cluster.get("leader_since", "")) if is_from_leader else None
        nodes = tuple(dict.fromkeys(filter(None, [leader, *names])))
        lag = max((peer.get("lag", 0) for peer in peers), default=0)
        return cls(is_clustered, group, term, _majority_unheard(peers), nodes, lag)

    @property
    def has_quorum(self) -> bool:
        return self.term is not None and self.unheard < HEARD_SECONDS

    def check_quorum(self, stream: str) -> None:
        """Raise unless a leader gave this description, and had just heard from a majority."""
        if self.term is None:
            raise Unavailable(f"stream {stream} has no leader, or a follower answered; try later")
        if not self.has_quorum:
            raise Unavailable(f"the leader of stream {stream} is cut off from its replicas")


def _majority_unheard(peers: list[Json]) -> float:
    """The seconds since the leader last heard from a majority, itself included.

    A `pending` peer is still being added, and has no vote. An `active` of 0 means never.
    """
    voters = [peer for peer in peers if not peer.get("pending")]
    silences = [peer.get("active", 0) / 1e9 or math.inf for peer in voters]
    with_leader = sorted([0.0, *silences])
    return with_leader[len(with_leader) // 2]
