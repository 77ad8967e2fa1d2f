"""Which gaps a projection passes, and what it gets of a purged aggregate."""

import json
import os

import pytest
import sqlalchemy as sa

from natsoc import HistoryLost, KvCheckpoint
from natsoc.sql import SqlCheckpoint, StateTable
from tests.cli.support import finish
from tests.domain.removal.support import (
    LEFT_BY_A_PURGE,
    Bank,
    catch_up,
    findings_in,
    held_at,
    stored,
    until_deleted,
)
from tests.domain.support import on_one_node_and_three
from tests.projections.support import SQL, on
from tests.support import PATIENCE, running, soon, until


async def is_lost(view):
    with pytest.raises(HistoryLost, match="lacks sequences") as caught:
        await soon(view.run())
    return str(caught.value)


@on_one_node_and_three
async def test_a_stream_that_was_created_with_first_seq_has_no_gap(site, open_bank, natsoc):
    bank = await open_bank(config={"first_seq": 1000})
    assert await bank.rebuilt() == []
    assert (await bank.pay("a", 1, 2)).position.sequence == 1001
    assert await bank.rebuilt() == [("a", 1), ("a", 2)]
    for depth in ((), ("--deep",)):
        assert findings_in((await natsoc("check", *depth)).ok()) == []
    await site.delete(1000)
    await until_deleted(site)
    assert "1000" in await is_lost(bank.view()[0])


@on_one_node_and_three
@pytest.mark.parametrize("sequence", [6, 16], ids=["beside a recorded gap", "between two"])
async def test_a_gap_that_was_not_recorded_is_still_lost_history(
    site, bank, natsoc, purge, sequence
):
    await bank.fill()
    (await purge()).ok()
    assert (await site.message(sequence))[0] == "account.c.Deposited"
    await site.delete(sequence)
    await until_deleted(site, sequence)
    await is_lost(bank.view()[0])
    assert "lacks 1 of its" in (await natsoc("check")).ok()
    assert "lacks 1 of its" in (await natsoc("check", "--deep")).out


async def test_a_removed_aggregate_that_is_purged_by_hand_is_lost_history(site, bank):
    await bank.pay("a", 1)
    await bank.remove("a")
    await site.purge("account.a.>", seq=2)
    await is_lost(bank.view()[0])


async def test_the_record_of_another_stream_of_that_name_passes_nothing(site, bank, purge):
    await bank.pay("a", 1)
    await bank.remove("a")
    (await purge()).ok()
    subject, data, _ = await site.message(3)
    await site.delete(3)
    marker = json.loads(data) | {"ranges": [[1, 1], [3, 3]]}
    head = str(await bank.log.head())
    await site.foreign(subject, marker | {"head": f"{head[:-8]}12345678"})
    await site.foreign(subject, b"not JSON")
    await is_lost(bank.view()[0])
    await site.foreign(subject, marker | {"head": head})
    assert await bank.rebuilt() == [("a", None)]


@on_one_node_and_three
async def test_a_projection_that_the_purge_could_not_see_is_lost_until_a_reset(site, bank, purge):
    bucket = f"unseen-{site.stream}"
    site.exits.push_async_callback(site.api, "STREAM.DELETE", stream=f"KV_{bucket}")
    view, seen = bank.view(checkpoint=KvCheckpoint(bucket=bucket))
    await catch_up(view)
    await bank.fill()
    assert "projection view" in (await purge("--checkpoints", bucket)).failure()
    (await purge()).ok()
    assert "reset it" in await is_lost(view)
    await view.reset()
    await catch_up(view)
    assert seen == LEFT_BY_A_PURGE


@on_one_node_and_three
async def test_a_projection_that_has_caught_up_goes_on_through_a_purge(bank, purge):
    view, seen = bank.view(checkpoint=KvCheckpoint())
    await bank.fill()
    whole = await bank.rebuilt()
    async with running(view):
        await view.caught_up(PATIENCE)
        (await purge()).ok()
        await view.wait((await bank.pay("c", 8)).position)
    assert seen == [*whole, ("c", 8)]


@pytest.mark.long
@on_one_node_and_three
@pytest.mark.parametrize("request_", ["MSG.DELETE", '{"seq":2,"no_erase"'], ids=["before", "while"])
async def test_a_reset_once_the_record_is_written_gets_only_removed(site, bank, request_):
    await bank.fill()
    view, seen = bank.view(checkpoint=KvCheckpoint())
    async with running(view):
        await view.caught_up(PATIENCE)
        command = "purge", "--before", "0s", "--wait", "1ms", "--discard"
        async with held_at(site, request_, *command) as (child, hold):
            await view.reset()
            await view.caught_up(PATIENCE)
            assert seen == LEFT_BY_A_PURGE
            hold.cancel()
            (await finish(child)).ok()
        await view.wait((await bank.pay("c", 8)).position)
    assert seen == [*LEFT_BY_A_PURGE, ("c", 8)]


@pytest.mark.long
@on_one_node_and_three
@pytest.mark.parametrize("part", [1, 2])
async def test_a_reset_before_the_record_is_whole_holds_the_purge_back(site, bank, purge, part):
    await bank.fill()
    whole = await bank.rebuilt()
    view, seen = bank.view(checkpoint=KvCheckpoint())
    await catch_up(view)
    before = await stored(site)
    command = "purge", "--before", "0s", "--wait", "1ms", "--discard"
    async with held_at(site, f'"part":{part}', *command) as (child, hold):
        await view.reset()
        hold.cancel()
        assert "projection view" in (await finish(child)).failure()
    assert before.keys() <= (await stored(site)).keys()
    await catch_up(view)
    assert seen == whole
    (await purge()).ok()
    assert await bank.rebuilt() == LEFT_BY_A_PURGE


@on(*SQL)
@pytest.mark.parametrize("is_tied", [False, True], ids=["last rows only", "every row"])
async def test_a_table_loses_the_rows_of_removed_aggregates_and_can_be_reset(
    database, bank, purge, is_tied
):
    engine, schema = database
    table = sa.Table(
        "balances",
        sa.MetaData(schema=schema),
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("cents", sa.Integer),
        sa.Column("owner", sa.Text, unique=is_tied),
    )
    async with engine.begin() as db:
        await db.run_sync(table.create)

    async def rows(view):
        await catch_up(view)
        async with engine.connect() as db:
            return dict((await db.execute(sa.select(table.c.id, table.c.cents))).all())

    def view(revision=1):
        checkpoint = SqlCheckpoint(engine, schema=schema)
        return StateTable(
            "balances",
            bank.accounts,
            table,
            lambda cents, _: {"cents": cents},
            checkpoint=checkpoint,
            revision=revision,
        )

    await bank.pay("early", 1)
    assert await rows(view()) == {"early": 1}
    await bank.remove("early")
    await bank.fill()
    assert await rows(view()) == {"c": 216}
    (await purge()).ok()
    assert await rows(view(revision=2)) == {"c": 216}
    await view().reset()
    assert await rows(view()) == {"c": 216}


async def test_a_mirror_goes_by_the_records_of_its_origin(site, bank, purge):
    await bank.fill()
    (await purge()).ok()
    mirror = site.another_stream("mirror")
    config = {"name": mirror, "mirror": {"name": site.stream}, "allow_direct": True}
    await site.api("STREAM.CREATE", config, stream=mirror)
    count = await site.count()

    async def has_copied():
        return await site.count(mirror) == count

    await until(has_copied)
    assert await Bank(await site.log(stream=mirror, read_only=True)).rebuilt() == LEFT_BY_A_PURGE


async def test_an_export_that_a_purge_overtakes_fails_and_leaves_no_file(
    site, bank, purge, tmp_path
):
    await bank.fill()
    async with held_at(site, '{"seq":1,', "export", tmp_path / "copy") as (child, hold):
        (await purge()).ok()
        hold.cancel()
        assert "run this again" in (await finish(child)).failure()
    assert os.listdir(tmp_path) == []
