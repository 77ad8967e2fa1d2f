"""Which descriptions of a stream a call can rest on."""

import pytest

from natsoc import Unavailable
from natsoc._wire.leadership import Leadership
from natsoc._wire.stream import Stream

PENDING = {"active": 0, "pending": True}


def heard(seconds):
    return {"active": int(seconds * 1e9)}


def described(*peers, leader="a", names="bcde"):
    replicas = [{"name": name, **peer} for name, peer in zip(names, peers, strict=False)]
    return Leadership.of({"cluster": {"name": "C", "leader": leader, "replicas": replicas}})


@pytest.mark.parametrize(
    ("peers", "has_quorum"),
    [
        ([], True),
        ([heard(0.1), heard(9)], True),
        ([heard(1.9), heard(0)], True),
        ([heard(2), heard(9)], False),
        ([heard(0), heard(0)], False),
        ([PENDING, PENDING], True),
        ([heard(0.1), PENDING], True),
        ([heard(9), PENDING], False),
        ([heard(9)], False),
        ([heard(0.1), heard(9), heard(9)], False),
        ([heard(0.1), heard(0.1), heard(9), heard(9)], True),
        ([heard(0.1), heard(9), heard(9), heard(9)], False),
    ],
)
def test_a_leader_counts_if_it_has_lately_heard_a_majority_of_those_that_vote(peers, has_quorum):
    assert described(*peers).has_quorum == has_quorum


@pytest.mark.parametrize("leader", ["", "a"], ids=["no leader", "a follower"])
def test_a_description_from_another_node_confirms_no_leader(leader):
    with pytest.raises(Unavailable, match="no leader, or a follower"):
        described(heard(0.1), heard(0.1), leader=leader, names="ac").check_quorum("S")


@pytest.mark.parametrize(
    ("cluster", "is_clustered"),
    [
        (None, False),
        ({"leader": "a"}, False),
        ({"name": "a", "leader": "a"}, False),
        ({"name": "C", "leader": "a"}, True),
        ({"name": "a", "leader": "a", "raft_group": "S-R1F-x"}, True),
    ],
    ids=["unsaid", "a single server", "a leaf node", "one replica", "one replica that moves"],
)
def test_a_stream_of_one_replica_is_clustered_if_its_server_is(cluster, is_clustered):
    assert Leadership.of({"cluster": cluster}).is_clustered == is_clustered


@pytest.mark.parametrize(
    ("replicas", "group", "lag", "skips_checks", "tears"),
    [
        (3, "S-R3F", 0, False, False),
        (1, "", 0, True, False),
        (1, "S-R1F", 500_000, True, False),
        (1, "S-R1F", 200, True, True),
    ],
    ids=["three replicas", "one", "a long move", "its end"],
)
def test_what_a_stream_on_a_cluster_is_not_sent(replicas, group, lag, skips_checks, tears):
    peers = [{"name": "b", "lag": lag, **heard(0.1)}] if group else []
    cluster = {"name": "C", "leader": "a", "raft_group": group, "replicas": peers}
    stream = Stream({"config": {"name": "S", "num_replicas": replicas}, "cluster": cluster}, False)
    assert (stream.can_skip_checks, stream.can_tear_batches) == (skips_checks, tears)
