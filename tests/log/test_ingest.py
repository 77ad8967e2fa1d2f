import asyncio

import pytest

from natsoc import (
    Event,
    EventStore,
    Guard,
    InvalidInput,
    Message,
    OutcomeUnknown,
    Rejected,
    Unavailable,
)
from tests.log.support import ACK, commit, everywhere, on, once, one_and_three, put, read
from tests.support import cancel, soon, until


def numbered(count, start=0):
    return (Message(f"order.{n % 7}", b"%d" % n) for n in range(start, count))


async def numbers(log):
    return [int(record.data) async for record in log.replay()]


async def copy(site, records):
    """Ingest into a stream of another name, which takes over the subjects."""
    await site.api(f"STREAM.DELETE.{site.stream}")
    target = await site.log(stream=site.other_stream())
    await target.ingest(records)
    return target


def stamps(records):
    return [record.stored_headers["Natsoc-Commit"].split() for record in records]


@everywhere
async def test_messages_are_stored_in_order_with_progress(log):
    progress = []
    position = await log.ingest(numbered(1200), progress=progress.append)
    assert position == await log.head()
    assert await numbers(log) == list(range(1200))
    assert progress == sorted(set(progress)) and len(progress) > 1 and progress[-1] == 1200


async def test_nothing_to_ingest_gives_no_position(log):
    assert await log.ingest([]) is None


async def test_a_slow_source_is_stored_as_it_comes(site, log):
    async def source():
        for n in range(3):
            yield Message("order.1", b"%d" % n, {"Number": str(n)})
            await site.holds(n + 1)

    assert (await log.ingest(source())).sequence == 3
    assert [r.headers for r in await read(log.replay())] == [{"Number": n} for n in "012"]


@once
async def test_a_source_is_not_read_far_ahead_of_what_is_stored(log):
    stored, leads = [0], []

    def source():
        for n in range(40):
            leads.append(n - stored[-1])
            yield Message("order.1", b"x" * 400_000)

    await log.ingest(source(), progress=stored.append)
    assert max(leads) < 20


@one_and_three
async def test_lost_acks_messages_and_links_cause_no_gap_or_repeat(proxy, far):
    faults = [
        proxy.drop_reply(ACK, cut=True),
        proxy.drop_request(b"\r\n1500\r\n"),
        proxy.drop_request(b"\r\n2500\r\n", cut=True),
        proxy.drop_reply(b'"seq":3200', cut=True),
    ]
    assert (await far.ingest(numbered(3200))).sequence == 3200
    assert all(fault.done() for fault in faults)
    assert await numbers(far) == list(range(3200))


@on("three")
async def test_a_leader_change_causes_no_gap_or_repeat(site, log):
    async def source():
        for message in numbered(2500):
            if message.data == b"1500":
                changes.append(asyncio.create_task(site.cluster.step_down(site.stream)))
            if message.data == b"2400":
                await changes[0]
            yield message

    changes = []
    await log.ingest(source())
    assert await numbers(log) == list(range(2500))


@pytest.mark.parametrize("bad", [Message("nowhere", b""), Message("order.1", "text"), b"order.1"])
@once
async def test_a_bad_message_says_how_many_are_stored_and_the_rest_can_follow(log, bad):
    with pytest.raises(InvalidInput) as caught:
        await log.ingest([*numbered(1300), bad, *numbered(1400, 1300)])
    stored = caught.value.stored
    assert f"first {stored} messages" in str(caught.value)
    await log.ingest(numbered(1400, stored))
    assert await numbers(log) == list(range(1400))


@once
@pytest.mark.parametrize("where", ["source", "progress"])
async def test_the_callers_own_error_comes_out_with_a_note_of_the_count(site, log, where):
    def source():
        yield from numbered(2100)
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError) as caught:
        await log.ingest(source(), progress=(lambda n: n / 0) if where == "progress" else None)
    assert f"first {await site.count()} messages" in caught.value.__notes__[0]


@one_and_three
async def test_a_refusal_says_how_many_are_stored(site):
    log = await site.log(config={"max_msgs": 1500})
    with pytest.raises(Rejected) as caught:
        await log.ingest(numbered(3000))
    assert await numbers(log) == list(range(caught.value.stored))


@once
async def test_an_outage_says_how_many_are_known_to_be_stored(site, log, proxy):
    hasty = await site.hasty_log(proxy.url, timeout=0.5)
    with pytest.raises((OutcomeUnknown, Unavailable), match="known to have stored") as caught:
        await hasty.ingest(numbered(3000), progress=lambda _: proxy.stall())
    proxy.refuse()
    assert "key=" not in str(caught.value), "ingest takes no key"
    stored = await numbers(log)
    assert stored == list(range(len(stored)))
    assert caught.value.stored <= len(stored) <= caught.value.stored + 1000


@once
async def test_a_cancelled_ingest_leaves_a_prefix_and_no_task(log):
    tasks, progress = asyncio.all_tasks(), []
    ingesting = asyncio.create_task(log.ingest(numbered(100_000), progress=progress.append))
    await until(lambda: progress)
    await cancel(ingesting)
    assert asyncio.all_tasks() == tasks
    stored = await numbers(log)
    assert stored == list(range(len(stored))) and progress[-1] <= len(stored) < 100_000


@once
async def test_a_failure_to_store_ends_the_wait_for_a_silent_source(site):
    async def source():
        yield Message("order.2", b"")
        await asyncio.Event().wait()

    log = await site.log(config={"max_msgs": 1})
    await put(log, "order.1")
    with pytest.raises(Rejected):
        await soon(log.ingest(source()))


@everywhere
async def test_records_keep_their_headers_commits_times_and_keys(site, log):
    new = Guard("order.1.>", 0)
    await put(log, "stock.left.behind")
    await log.publish("order.1.a", b"a", expect=new, headers={"Trace": "Zoë"}, key="p")
    await commit(log, "order.2.a", "order.2.b", guards=[Guard(f"stock.{n}", 0) for n in "12345"])
    await commit(log, "order.3.a", "order.3.b", key="t")
    await site.nc.jetstream().publish("order.4", b"foreign", headers={"Nats-Msg-Id": "theirs"})
    records = await read(log.replay("order.>"))
    target = await copy(site, records)

    copies = await read(target.replay())
    assert [(r.subject, r.data, r.headers, r.time) for r in copies] == [
        (r.subject, r.data, r.headers, r.time) for r in records
    ]
    assert stamps(copies[:-1]) == stamps(records[:-1])
    assert "theirs" not in copies[-1].stored_headers.values()
    assert not any("Expected" in name for r in copies for name in r.stored_headers)
    assert await target.publish("order.1.a", b"", expect=new, key="p") == copies[0].position
    repeat = await commit(target, "order.9", key="t")
    assert (repeat.duplicate, repeat.position) == (True, copies[4].position)
    assert await read(target.replay(since=records[1].time, until=records[2].time)) == copies[1:3]


@once
async def test_a_commit_is_never_split_across_batches(site, log):
    for n in range(3):
        await commit(log, *[f"order.{n}"] * 600)
    copies = await read((await copy(site, await read(log.replay()))).replay())
    assert len(copies) == 1800
    assert len({(r.subject, r.stored_headers["Nats-Batch-Id"]) for r in copies}) == 3


async def test_a_commit_given_in_part_becomes_a_whole_commit(site, log):
    for _ in range(2):
        await commit(log, "order.1", "stock.7", "order.2", "stock.7")
    copies = await read((await copy(site, await read(log.replay("order.>")))).replay())
    assert [stamp[1:] for stamp in stamps(copies)] == [["1", "2"], ["2", "2"]] * 2


@once
async def test_a_replay_can_be_ingested_as_it_is_read_and_a_copy_of_a_copy_keeps_its_times(log):
    await log.ingest(numbered(300))
    await log.ingest(log.replay())
    await log.ingest(log.replay(after=300))
    records = [(record.data, record.time) async for record in log.replay()]
    assert records == records[:300] * 3


class Counted(Event):
    n: int


@once
async def test_events_keep_their_versions_and_ids_but_not_their_links(site, log):
    async def history(store):
        events = (await store.read("1")).events
        return [(event.data, event.version, event.event_id) for event in events]

    store = EventStore(log, "order", Counted)
    for n in range(3):
        await put(log, "stock.left.behind")
        await store.append("1", [Counted(n=n), Counted(n=n)], expect=2 * n)
    before, records = await history(store), await read(log.replay("order.>"))
    target = await copy(site, records)
    assert await history(EventStore(target, "order", Counted)) == before and len(before) == 6
    assert any("Natsoc-Links" in record.stored_headers for record in records)
    assert not any("Natsoc-Links" in r.stored_headers for r in await read(target.replay()))
