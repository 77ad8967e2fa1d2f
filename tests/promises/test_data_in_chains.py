"""The release beside today's code, on hot aggregates and under faults."""

from functools import partial

import pytest

from tests.faults import evidence, harness
from tests.faults.checker import check
from tests.faults.history import History
from tests.faults.nemesis import storm
from tests.faults.settings import Settings
from tests.promises.support import ROOT


@pytest.mark.timeout(400)
@pytest.mark.parametrize("replicas", [1, 3])
async def test_a_released_client_keeps_every_rule_beside_chains(tmp_path, replicas):
    settings = Settings(seed=1, replicas=replicas, clients=2, released=1, writers=12, width=8)
    faults = ["depose leader"] if replicas > 1 else ["kill server"]
    await harness.run(settings, tmp_path, partial(storm, longest=1, calm=200, servers=faults))
    history = History(evidence.load(tmp_path))
    assert not check(history) and history.chained
    lines = [line for journal in history.evidence.journals.values() for line in journal]
    packages = {line["package"] for line in lines if line["type"] == "code"}
    assert packages == {str(tree / "natsoc/__init__.py") for tree in (ROOT, tmp_path / "release")}
