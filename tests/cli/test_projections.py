from natsoc import KvCheckpoint, Projection
from tests.cli.support import Paid, Placed, repository
from tests.support import in_state, running


async def test_it_lists_each_worker_with_state_position_lag_and_error(natsoc, nc, natsoc_log):
    async def count(event, _):
        pass

    async def fail(event, _):
        if isinstance(event.data, Paid):
            raise ValueError("\x1b[2J[red]no\nway")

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
    assert len(table) == 4
    assert table[1].split()[2:] == ["failing", "1", "2", "ValueError:", r"\x1b[2J[red]no\nway"]


async def test_it_says_so_when_none_is_running(natsoc, natsoc_log):
    assert "No projection" in (await natsoc("projections", natsoc_log.stream)).ok()
    assert (await natsoc("projections", natsoc_log.stream, "--json")).objects == []
