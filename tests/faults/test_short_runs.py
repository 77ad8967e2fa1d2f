"""The soak in small. `FAULTS_SEED` in the environment chooses another seed."""

import os
from functools import partial

import pytest

from tests.faults.checker import check, views
from tests.faults.nemesis import CHANGES, CLIENT_FAULTS, storm
from tests.faults.report import figures, verdict
from tests.faults.settings import Settings
from tests.faults.writes import MIX, OFFICE_WRITES

SEED = int(os.environ.get("FAULTS_SEED", 1))
CLUSTER = [
    "kill leader",
    "kill follower",
    "depose leader",
    "pause follower",
    "partition leader",
    "starve all",
]

pytestmark = [pytest.mark.long, pytest.mark.timeout(400)]


@pytest.mark.parametrize(
    ("replicas", "faults"),
    [
        (3, CLUSTER),
        (1, ["kill server", "pause server", "starve server", "edit stream"]),
        (3, CHANGES),
    ],
    ids=["three", "one", "changes"],
)
async def test_every_rule_holds_under_faults(run, folder, replicas, faults):
    settings = Settings(seed=SEED, replicas=replicas, clients=max(2, replicas), width=8)
    history = await run(settings, partial(storm, longest=1, calm=60, servers=faults))

    violations = check(history)
    assert not violations, f"{figures(history)}\n{verdict(history, violations, folder)}"
    assert {fault["name"] for fault in history.faults} == {*faults, *CLIENT_FAULTS}
    stored = {call.start["kind"] for call in history.calls if call.start["id"] in history.commits}
    assert stored == {*MIX, *OFFICE_WRITES}
    assert {m.body.get("by") for m in history.messages} == {None, "saga", "timer", "erase"}
    assert history.lines("mailed")
    assert history.chained and views(history) and history.evidence.applied
