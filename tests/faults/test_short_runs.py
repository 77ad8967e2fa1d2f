"""The soak in small. `FAULTS_SEED` in the environment chooses another seed."""

import asyncio
import os

import pytest

from tests.faults.checker import check, views
from tests.faults.copies import REJOIN_SECONDS
from tests.faults.journal import read_lines
from tests.faults.nemesis import CHANGES, CLIENT_FAULTS, storm
from tests.faults.purges import Purger
from tests.faults.report import figures, verdict
from tests.faults.settings import Settings
from tests.faults.writes import MIX, NAME_MIX, OFFICE_WRITES, TAB_MIX, WALLET_MIX

SEED = int(os.environ.get("FAULTS_SEED", 1))
CLUSTER = [
    "kill leader",
    "kill follower",
    "depose leader",
    "pause follower",
    "partition leader",
    "starve all",
]

pytestmark = [pytest.mark.long, pytest.mark.timeout(400 + REJOIN_SECONDS)]


def has_met_every_rare_case(folder):
    """Each rare kind of write is stored, a command has met a removal, and a claim an owner."""
    due = {(kind, "ok") for kind in TAB_MIX | WALLET_MIX | NAME_MIX}
    due |= {("charge", "AggregateRemoved"), ("claim", "Taken")}
    for lines in map(read_lines, folder.glob("client-*.jsonl")):
        kinds = {line["id"]: line["kind"] for line in lines if line["type"] == "call"}
        ends = (line for line in lines if line["type"] == "end")
        due -= {(kinds[end["id"]], end["outcome"]) for end in ends}
    return not due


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
    async def schedule(world):
        await storm(world, longest=1, calm=60, servers=faults)
        async with asyncio.timeout(120):
            while not has_met_every_rare_case(folder):
                await world.progress(50)

    settings = Settings(seed=SEED, replicas=replicas, clients=max(2, replicas), width=8)
    history = await run(settings, schedule)

    violations = check(history)
    assert not violations, f"{figures(history)}\n{verdict(history, violations, folder)}"
    assert {fault["name"] for fault in history.faults} == {*faults, *CLIENT_FAULTS}
    stored = {call.start["kind"] for call in history.calls if call.start["id"] in history.commits}
    assert stored == {*MIX, *OFFICE_WRITES, *TAB_MIX, *WALLET_MIX, *NAME_MIX}
    assert {m.body.get("by") for m in history.messages} == {None, "saga", "timer", "erase"}
    assert history.lines("mailed")
    assert history.chained and views(history) and history.evidence.applied
    assert any(call.outcome == "AggregateRemoved" for call in history.calls)
    assert any(purge["status"] == 0 and purge["events"] for purge in history.purges)
    assert history.purged and history.has_drained("tabs")
    assert history.lines("audited") and history.has_drained("tenants")
    assert any(call.start["kind"] == "look up" and call.end.get("owner") for call in history.calls)


async def test_a_purge_whose_file_is_finished_goes_on_with_another(run, folder):
    """The runs above meet this only if a purge fails after its last deletion."""

    def has_met_a_finished_file():
        purges = (line for line in read_lines(folder / "run.jsonl") if line["type"] == "purge")
        return any(purge["status"] == 1 and purge["is_finished"] for purge in purges)

    async def begin_again_with_the_first_file(world):
        async with asyncio.timeout(200):
            while not has_met_a_finished_file():
                await Purger(world).complete_one()

    settings = Settings(seed=SEED, replicas=1, clients=1, writes=tuple(TAB_MIX), office=("tabs",))
    history = await run(settings, begin_again_with_the_first_file)

    violations = check(history)
    assert not violations, verdict(history, violations, folder)
    assert len(history.evidence.files) > 1
