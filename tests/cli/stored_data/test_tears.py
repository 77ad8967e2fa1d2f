"""A torn commit: who stops at it, and what `natsoc repair` does."""

import asyncio
import io
import os
import pty
import sys
from contextlib import suppress
from datetime import UTC, datetime

import pytest

from natsoc import HistoryLost, KvCheckpoint, Timer, running
from tests.cli.support import finish, process
from tests.domain.removal.support import catch_up, server_options, stored, tear
from tests.domain.support import deposit, on_one_node_and_three
from tests.support import PATIENCE, in_state, soon


async def read_until_lost(records):
    sequences = []
    with pytest.raises(HistoryLost, match="natsoc repair"):
        async with asyncio.timeout(PATIENCE):
            async for record in records:
                sequences.append(record.position.sequence)
    return sequences


@on_one_node_and_three
@pytest.mark.parametrize("is_buried", [False, True], ids=["at the end", "buried"])
@pytest.mark.parametrize("filter", [None, "account.>", "account.a.>"])
async def test_replay_and_follow_stop_before_it_until_the_repair(
    site, bank, natsoc, filter, is_buried
):
    await bank.pay_all("a", "o1")
    await tear(site, "account.a.Deposited", "account.a.Deposited", "other.o1.Deposited")
    for _ in range(9 * is_buried):
        await bank.pay("c", 1)
    before = [1] if filter else [1, 2]
    replay = bank.log.replay(filter)
    assert await read_until_lost(replay) == before
    assert await read_until_lost(replay) == []
    with pytest.raises(ValueError, match="has not reached"):
        _ = replay.guard
    async with bank.log.follow(filter) as feed:
        assert await read_until_lost(feed) == before
    async with bank.store.follow("a") as feed:
        assert await read_until_lost(feed) == [1]
    assert len([record async for record in bank.log.replay(filter, limit=1)]) == 1
    reader = await site.log(read_only=True)
    assert 3 in [record.sequence async for record in reader.replay(filter)]

    (await natsoc("repair", "--yes")).ok()
    assert await bank.rebuilt() == [("a", 1), ("o1", 1), *[("c", 1)] * 9 * is_buried]
    assert (await bank.pay("a", 2)).state == 3
    assert not {3, 4, 5} & {record.sequence async for record in bank.log.replay(filter)}


async def test_feeds_that_get_part_of_a_new_commit_ask_once_for_its_end(site, open_bank):
    proxy = await site.proxy()
    bank, far = await open_bank(), await open_bank(proxy.url)
    feeds = [await site.exits.enter_async_context(far.store.follow()) for _ in range(20)]
    await bank.pay("a", 1)
    await soon(asyncio.gather(*map(anext, feeds)))
    asked = [proxy.wait_for_request('{"seq":3}'), proxy._arm("requests", '{"seq":3}', "pass", 3)]
    await bank.pay_all("a", "o1")
    assert {event.version for event in await soon(asyncio.gather(*map(anext, feeds)))} == {2}
    assert [each.done() for each in asked] == [True, False]


@on_one_node_and_three
async def test_a_projection_that_stopped_at_it_goes_on_by_itself_after_the_repair(
    site, bank, natsoc
):
    view, seen = bank.view(checkpoint=KvCheckpoint(lease=2))
    await bank.pay("a", 1)
    await tear(site, "account.a.Deposited")
    async with running(view) as workers:
        await in_state(view, "lost")
        (await natsoc("repair", "--yes")).ok()
        await view.wait((await bank.pay("a", 2)).position)
        assert not workers.failed
    assert seen == [("a", 1), ("a", 2)]


async def test_a_timer_keeps_the_deadline_that_a_torn_event_would_have_ended(site, bank, natsoc):
    due = datetime(2100, 1, 1, tzinfo=UTC)

    async def work(unit, id, _):
        await unit.execute(bank.accounts, id, deposit(1000))

    timer = Timer("small", bank.accounts, due=lambda n: due if n < 1000 else None, work=work)
    await bank.pay("a", 1)
    await tear(site, "account.a.Deposited", size=2)
    await bank.pay("c", 1000)
    await catch_up(timer)
    (await natsoc("repair", "--yes")).ok()
    assert await timer.fire_due(now=due) == 1


async def test_a_dry_run_and_a_declined_repair_change_nothing(site, bank, natsoc, monkeypatch):
    await bank.pay("a", 1)
    await tear(site, "account.a.Deposited", "account.b.Deposited")
    before = await stored(site)
    shown = (await natsoc("repair", "--dry-run")).ok()
    assert "it has 2 of its 7" in shown and "Would delete 2 messages" in shown
    (outcome,) = (await natsoc("repair", "--dry-run", "--json")).objects
    assert (outcome["deleted"], outcome["findings"][0]["level"]) == ([2, 3], "error")
    (await natsoc("repair", "--json")).failure(2)
    for answer in ("", "n\n"):
        monkeypatch.setattr(sys, "stdin", io.StringIO(answer))
        assert (await natsoc("repair")).status == 1
    assert await stored(site) == before

    monkeypatch.setattr(sys, "stdin", io.StringIO("y\n"))
    assert "Deleted 2 messages" in (await natsoc("repair")).out
    assert "has no torn commit" in (await natsoc("repair")).ok()


async def test_it_refuses_if_a_torn_aggregate_has_later_events(site, bank, natsoc):
    await tear(site, "account.a.Deposited")
    await site.foreign_deposit("a", 1)
    assert "sequence 2 on account.a.Deposited" in (await natsoc("repair", "--yes")).failure()
    assert await site.count() == 2


async def test_it_refuses_under_deny_delete(site, open_bank, natsoc):
    await open_bank(config={"deny_delete": True})
    await tear(site, "account.a.Deposited")
    assert "deny_delete" in (await natsoc("repair", "--yes")).failure()
    assert await site.count() == 1


async def test_it_refuses_if_the_stream_is_written_to_before_the_answer(site, bank):
    await tear(site, "account.a.Deposited")
    async with process(site.urls[0], "repair", site.stream, "--no-context") as child:
        await soon(child.stderr.readuntil(b"[y/N] "))
        await site.foreign_deposit("a", 1)
        assert "stop all its writers" in (await finish(child, b"y\n")).err
    assert await site.count() == 2


async def test_other_gaps_are_recorded_but_only_a_rebuild_passes_them(site, bank, natsoc):
    view, seen = bank.view(checkpoint=KvCheckpoint())
    await catch_up(view)
    await bank.pay_all("a", "gone")
    await site.purge("account.gone.>")
    assert (await natsoc("check", "--deep")).status == 1
    (outcome,) = (await natsoc("repair", "--yes", "--json")).objects
    assert (outcome["deleted"], outcome["missing"]) == ([], 1)
    (await natsoc("check", "--deep", "--strict")).ok()
    with pytest.raises(HistoryLost, match="reset it"):
        await soon(view.run())
    await view.reset()
    await catch_up(view)
    assert seen == [("a", 1)]


@pytest.mark.parametrize("command", ["purge", "repair"])
async def test_a_terminal_shows_the_progress(site, bank, command):
    await bank.pay("a", 1)
    await bank.remove("a")
    if command == "repair":
        await tear(site, "account.b.Deposited")
    arguments = {"purge": ["--before", "0s", "--discard"], "repair": ["--yes"]}[command]
    ours, theirs = pty.openpty()
    words = [command, site.stream, *arguments, *server_options(site.urls[0])]
    async with process(site.urls[0], *words, stderr=theirs, env={"TERM": "xterm"}) as child:
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # which is how a terminal ends
            while more := await asyncio.to_thread(os.read, ours, 4096):
                shown += more
        os.close(ours)
        assert (await finish(child)).status == 0
    assert b"Deleting" in shown and b"100%" in shown
