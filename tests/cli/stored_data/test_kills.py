"""`purge` and `repair`, killed at each of their steps and then repeated."""

import re

import pytest

from natsoc import HistoryLost, Snapshots
from natsoc._format.keys import make_key
from tests.domain.removal.support import (
    LEFT_BY_A_PURGE,
    PURGED,
    held_at,
    kept_in,
    recorded_in,
    stored,
    tear,
)
from tests.domain.support import on_one_node_and_three
from tests.support import until

pytestmark = [on_one_node_and_three, pytest.mark.long]

# The request at which each is killed, and without whose answer it cannot go on; then whether its
# file exists, and its record, and any gap.
PURGE_STEPS = {
    "reading": ('{"seq":1,', (False, False, False)),
    "before the file has its name": ("STREAM.INFO.KV_natsoc-checkpoints", (False, False, False)),
    "before the record": ('"part":1', (True, False, False)),
    "inside the record": ('"part":2', (True, False, False)),
    "before deleting": ("MSG.DELETE", (True, True, False)),
    "while deleting": ('{"seq":4,"no_erase"', (True, True, True)),
    "before the snapshots": ("STREAM.PURGE", (True, True, True)),
}
REPAIR_STEPS = {
    "reading": ('{"seq":1,', (False, False, False)),
    "before the record": ('"part":1', (True, False, False)),
    "inside the record": ('"part":2', (True, False, False)),
    "before deleting": ("MSG.DELETE", (True, True, False)),
    "while deleting": ('{"seq":6,"no_erase"', (True, True, True)),
}


async def kill(site, request, last_deleted, *command):
    """Once the deletions that it has sent are done, of which `last_deleted` is the last."""

    async def has_gone():
        return "error" in await site.api("STREAM.MSG.GET", {"seq": last_deleted}, check=False)

    async with held_at(site, request, *command):
        if last_deleted:
            await until(has_gone)


@pytest.mark.parametrize("step", PURGE_STEPS)
async def test_a_purge_loses_nothing_and_is_finished_by_the_next(
    site, open_bank, natsoc, purge, tmp_path, step
):
    async def has_saved_a_snapshot():
        """A load does not wait long for a bucket that is slow to be created."""
        await (await open_bank(snapshots=Snapshots(int, every=1))).accounts.load("z")
        bucket = await site.api("STREAM.INFO", stream=snapshots, check=False)
        return bucket.get("state", {}).get("messages")

    bank, snapshots = await open_bank(), f"KV_natsoc-snapshots-{site.stream}"
    await bank.pay("z", 1)
    await until(has_saved_a_snapshot)
    await bank.remove("z")
    await bank.fill()
    whole, before, file = await bank.rebuilt(), await stored(site), tmp_path / "old"
    left = [("z", None), *LEFT_BY_A_PURGE]
    request, expected = PURGE_STEPS[step]
    last = max(n for n, (subject, _) in before.items() if subject == "account.b.Deposited")
    command = "purge", "--before", "0s", "--wait", "1ms", "--to", file
    await kill(site, request, expected[2] and last, *command)

    for is_finished in (False, True):
        now = await stored(site)
        gone = before.keys() - now.keys()
        assert (file.exists(), bool(recorded_in(now)), bool(gone)) == expected
        assert gone <= recorded_in(now)
        assert {n: kept_in(file).get(n) for n in gone} == {n: before[n] for n in gone}
        assert all(re.match(r"\w+\.(a|b|z|o1)\.Deposited", before[n][0]) for n in gone)
        assert await bank.rebuilt() == (left if recorded_in(now) else whole)
        assert "0 errors" in (await natsoc("check", "--deep")).ok()
        if not is_finished:
            (await purge("--to", file)).ok()
            expected = True, True, True
    assert len(gone) == PURGED + 1
    assert await site.count(snapshots) == 0
    (await natsoc("check", "--deep", "--strict")).ok()


@pytest.mark.parametrize("step", REPAIR_STEPS)
async def test_a_repair_shows_no_torn_event_and_is_finished_by_the_next(
    site, bank, natsoc, tmp_path, step
):
    await bank.pay("a", 1)
    await site.delete(await site.foreign("other.noise", b""))
    await bank.pay("c", 2)
    key = make_key("transfer", ">").id
    torn = await tear(site, "account.a.Deposited", "account.b.Deposited", size=3, key=key)
    assert torn == [4, 5, 6]
    before, file = await stored(site), tmp_path / "torn"
    request, expected = REPAIR_STEPS[step]
    await kill(site, request, expected[2] and 5, "repair", "--yes", "--to", file)

    now = await stored(site)
    gone = before.keys() - now.keys()
    assert (file.exists(), bool(recorded_in(now)), bool(gone)) == expected
    assert gone <= recorded_in(now) & set(torn)
    assert all(kept_in(file)[n] == before[n] for n in gone - {4})
    with pytest.raises(HistoryLost):
        await bank.accounts.load("b")
    assert (await natsoc("check", "--deep")).status == 1

    (await natsoc("repair", "--yes", "--to", file)).ok()
    assert before.keys() - (await stored(site)).keys() == set(torn)
    assert kept_in(file) == {n: before[n] for n in (5, 6)}
    (await natsoc("check", "--deep", "--strict")).ok()
    assert not (await bank.pay_all("a", "b", key="transfer")).duplicate
    assert await bank.rebuilt() == [("a", 1), ("c", 2), ("a", 1), ("b", 1)]
