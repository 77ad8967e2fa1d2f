from datetime import UTC, datetime
from time import monotonic

import pytest

from natsoc import KvCheckpoint, Projection
from natsoc._cli.shared.durations import format_duration
from tests.cli.support import Paid, Placed, repository
from tests.support import in_state, running


async def test_it_lists_each_worker_with_state_position_lag_and_error(natsoc, nc, natsoc_log):
    async def count(event, _):
        pass

    async def fail(event, _):
        if isinstance(event.data, Paid):
            raise ValueError("\x1b[2J[red]no\nway")

    began = monotonic()
    store, _ = repository(natsoc_log)
    for version, event in enumerate([Placed(), Paid(), Paid()]):
        last = await store.append("1", [event], expect=version)
    twins = [Projection("good", [store], count, checkpoint=KvCheckpoint()) for _ in range(2)]
    broken = Projection("bad", [store], fail)
    async with running(twins[0]), running(twins[1]), running(broken):
        for twin in twins:
            await twin.wait(last.position, timeout=30)
        await in_state(broken, "failing")
        rows = (await natsoc("projections", natsoc_log.stream, "--json")).objects
        table = (await natsoc("projections", natsoc_log.stream)).ok().splitlines()
    await nc.jetstream().delete_key_value(f"natsoc-checkpoints-{natsoc_log.stream}")
    assert [(r["name"], r["state"]) for r in rows] == [
        ("bad", "failing"),
        ("good", "working"),
        ("good", "standby"),
    ]
    assert [(r["sequence"], r["lag"]) for r in rows[:2]] == [(1, 2), (3, 0)]
    assert rows[1]["position"] == str(last.position) and rows[1]["error"] is None
    assert (rows[0]["stuck_subject"], rows[0]["stuck_sequence"]) == ("order.1.Paid", 2)
    stuck_for = (datetime.now(UTC) - datetime.fromisoformat(rows[0]["stuck_since"])).total_seconds()
    assert 0 < stuck_for < monotonic() - began and 0 < rows[0]["lag_seconds"] < monotonic() - began
    assert (rows[1]["stuck_sequence"], rows[1]["lag_seconds"], rows[1]["parked"]) == (None, 0, 0)
    assert len(table) == 5 and table[4].startswith("bad is stuck on order.1.Paid at sequence 2, ")
    cells = table[1].split()
    assert cells[2:5] == ["failing", "1", "2"]
    assert cells[6:] == ["0", "ValueError:", r"\x1b[2J[red]no\nway"]


async def test_all_adds_those_in_the_bucket_that_nobody_runs(natsoc, nc, natsoc_log):
    async def fail(event, _):
        if isinstance(event.data, Paid):
            raise ValueError

    def projection(name, *stores):
        return Projection(name, stores, fail, checkpoint=KvCheckpoint(bucket=bucket))

    async def listed(*options):
        return await natsoc("projections", natsoc_log.stream, "--all", "--bucket", bucket, *options)

    bucket = f"{natsoc_log.stream}_own"
    (orders, _), (stock, _) = repository(natsoc_log), repository(natsoc_log, "stock")
    assert "none has a checkpoint" in (await listed()).ok()
    await orders.append("1", [Placed()], expect=0)
    await orders.append("1", [Paid()], expect=1)
    async with (
        running(stopped := projection("grün", orders)),
        running(old := projection("up", stock)),
    ):
        await in_state(stopped, "failing")
        await old.caught_up(30)
        await stopped.stop()
        await old.stop()
    keys = await nc.jetstream().key_value(bucket)
    await keys.put("broken", b"{")
    await keys.delete("gone")
    async with running(view := projection("up", stock, orders)):
        await in_state(view, "failing")
        rows, table = (await listed("--json")).objects, (await listed()).ok()
    await nc.jetstream().delete_key_value(bucket)
    assert [(r["name"], r["state"], r["lag"], r["stuck_sequence"]) for r in rows] == [
        ("broken", "stopped", None, None),
        ("grün", "stopped", 1, 2),
        ("up", "failing", 0, 2),
    ]
    assert "damaged" in rows[0]["error"] and "earlier events of order" in rows[2]["warning"]
    assert f"warning: {rows[2]['warning']}" in table


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(0, "0s"), (0.26, "0.3s"), (59.9, "59s"), (61, "1m1s"), (7260, "2h1m"), (90_000, "1d1h")],
)
def test_a_lag_is_shown_in_its_two_largest_units(seconds, text):
    assert format_duration(seconds) == text


async def test_it_says_so_when_none_is_running(natsoc, natsoc_log):
    assert "No projection" in (await natsoc("projections", natsoc_log.stream)).ok()
    assert (await natsoc("projections", natsoc_log.stream, "--json")).objects == []
