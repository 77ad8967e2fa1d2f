"""`read --correlation`, and timers in `projections`."""

from datetime import UTC, datetime

import pytest

from natsoc import ANY, Timer, context
from tests.cli.support import Paid, Placed, repository
from tests.support import in_state, running


@pytest.fixture
def write(natsoc_log):
    store, _ = repository(natsoc_log)

    async def write(id, **options):
        with context(**options):
            await store.append(id, [Placed()], expect=ANY)
        return (await store.read(id, last=1)).events[0]

    return write


def subjects(out):
    title, *lines = out.splitlines()
    return [line[title.index("SUBJECT") :].split(".Placed")[0] for line in lines]


async def test_it_shows_all_that_one_request_caused_as_a_tree(natsoc, natsoc_stream, write):
    root = await write("root", correlation_id="Zoë 1")
    await write("other", correlation_id="Zoë 12")
    first, second = [await write(id, caused_by=root) for id in ("first", "second")]
    await write("also", correlation_id="Zoë 1")
    await write("under-second", caused_by=second)
    await write("under-first", caused_by=first)
    read = "read", natsoc_stream, "--correlation", "Zoë 1"
    assert subjects((await natsoc(*read)).ok()) == [
        "order.root",
        "|- order.first",
        "|  `- order.under-first",
        "`- order.second",
        "   `- order.under-second",
        "order.also",
    ]
    assert [each["sequence"] for each in (await natsoc(*read, "--json")).objects] == [
        1,
        3,
        4,
        5,
        6,
        7,
    ]
    part = subjects((await natsoc(*read, "--after", 1, "--limit", 2)).ok())
    assert part == ["order.first", "order.second"]


async def test_an_event_with_no_correlation_is_found_by_its_id_and_depth_is_bounded(
    natsoc, natsoc_stream, write
):
    root = cause = await write(0)
    for depth in range(1, 1100):
        cause = await write(depth, caused_by=cause)
    lines = subjects((await natsoc("read", natsoc_stream, "--correlation", root.event_id)).ok())
    assert (len(lines), lines[0], lines[-1]) == (1100, "order.0", f"{' ' * 24}[1099] order.1099")


async def test_an_unknown_id_and_follow_each_get_a_word(natsoc, natsoc_stream, write):
    await write("a", correlation_id="a")
    ran = await natsoc("read", natsoc_stream, "--correlation", "\x1b[2J")
    assert (ran.status, ran.out) == (0, "") and "no event has the correlation id" in ran.err
    assert "\x1b" not in ran.err
    ran = await natsoc("read", natsoc_stream, "--correlation", "a", "--follow")
    assert "cannot go together" in ran.failure(2)


async def test_projections_shows_a_failing_timer_and_lists_a_stopped_one(natsoc, natsoc_log):
    async def work(unit, id, now):
        raise ValueError("no")

    store, orders = repository(natsoc_log)
    await store.append("7", [Paid()], expect=0)
    long_ago = datetime(2020, 1, 1, tzinfo=UTC)
    timer = Timer("expiry", orders, due=lambda _: long_ago, work=work, revision=2)
    async with running(timer):
        await in_state(timer, "failing")
        out = (await natsoc("projections", natsoc_log.stream, "--wait", 2)).ok()
        await timer.stop()
    assert "ValueError: no" in out and "expiry@2 is stuck on order.7.>, since" in out
    listed = await natsoc("projections", natsoc_log.stream, "--all", "--json", "--wait", 0.05)
    assert [(row["name"], row["state"]) for row in listed.objects] == [("expiry@2", "stopped")]
