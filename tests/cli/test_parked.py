import io
from datetime import UTC, datetime

import pytest

from natsoc import KvCheckpoint, Projection
from natsoc._projections import retries
from tests.cli.support import Paid, Placed, repository
from tests.projections.support import parked_counts, until_parked
from tests.support import PATIENCE, running, warnings_in

pytestmark = pytest.mark.natsoc(timeout=PATIENCE)

ODD = "a.\x1b[2J[red]"


@pytest.fixture
def checkpoint():
    return None


@pytest.fixture
async def view(natsoc_log, nc, checkpoint, monkeypatch):
    """Running, with the sequences 2 and 3 parked."""

    async def handle(event, _):
        if isinstance(event.data, Paid):
            raise ValueError("no\nway")

    monkeypatch.setattr(retries, "FIRST_PAUSE", 3600)
    monkeypatch.setattr(retries, "LONGEST_PAUSE", 3600)
    store, _ = repository(natsoc_log)
    await store.append(ODD, [Placed(), Paid(), Placed()], expect=0)
    view = Projection("mails", [store], handle, checkpoint=checkpoint, park_after=2)
    async with running(view):
        await until_parked(view, {ODD: 2})
        yield view
    if checkpoint:
        await nc.jetstream().delete_key_value(f"natsoc-checkpoints-{natsoc_log.stream}")


async def test_parked_lists_each_aggregate(natsoc, view):
    (found,), (parked,) = (
        (await natsoc("parked", view.log.stream, "mails", "--json", "--wait", PATIENCE)).objects,
        await view.parked(),
    )
    assert datetime.fromisoformat(found.pop("since")) == parked.since <= datetime.now(UTC)
    assert found == {
        "store": "order",
        "aggregate_id": ODD,
        "position": str(parked.position),
        "sequence": 2,
        "error": "ValueError: no\nway",
        "attempts": 2,
        "count": 2,
    }
    table = await natsoc("parked", view.log.stream, "mails", "--wait", PATIENCE)
    _, row = table.ok().splitlines()
    assert row.split()[:5] == ["order", r"a.\x1b[2J[red]", "2", "2", "2"] and r"no\nway" in row


@pytest.mark.parametrize("checkpoint", [KvCheckpoint()])
async def test_with_no_worker_the_bucket_is_listed_and_nothing_can_be_skipped(natsoc, view):
    await view.stop()
    stream = view.log.stream
    assert (await natsoc("parked", stream, "mails", "--json")).objects[0]["count"] == 2
    assert "no worker" in (await natsoc("skip", stream, "mails", 2, "--yes")).failure()
    assert "no checkpoint" in (await natsoc("parked", stream, "males")).failure()
    (row,) = (await natsoc("projections", stream, "--all", "--json")).objects
    assert (row["name"], row["worker"], row["state"], row["parked"]) == (
        "mails",
        None,
        "stopped",
        2,
    )


async def test_skip_drops_one_event_and_the_worker_logs_it(natsoc, view, caplog):
    (parked,), stream = await view.parked(), view.log.stream
    (done,) = (await natsoc("skip", stream, "mails", parked.position, "--yes", "--json")).objects
    assert (done["name"], done["sequence"], done["position"]) == ("mails", 2, str(parked.position))
    assert "projection mails skips parked sequence 2, as asked" in warnings_in(caplog)
    await view.caught_up(PATIENCE)
    assert "nothing parked" in (await natsoc("parked", stream, "mails", "--wait", PATIENCE)).ok()


@pytest.mark.parametrize(
    ("answer", "left"), [("y\n", 1), ("YES\r\n", 1), ("n\n", 2), ("\n", 2), ("", 2)]
)
async def test_skip_asks_first(natsoc, view, monkeypatch, answer, left):
    monkeypatch.setattr("sys.stdin", io.StringIO(answer))
    ran = await natsoc("skip", view.log.stream, "mails", 3)
    assert "will never handle sequence 3 (order.a%2E" in ran.err and ran.status == left - 1
    assert await parked_counts(view) == {ODD: left}


async def test_an_unclear_answer_is_asked_again_and_no_question_reaches_the_results(
    natsoc, view, monkeypatch
):
    monkeypatch.setattr("sys.stdin", io.StringIO("perhaps\ny\n"))
    ran = await natsoc("skip", view.log.stream, "mails", 3, "--json")
    assert ran.err.count("Skip it? [y/N] ") == 2
    assert ran.out.startswith('{"name":"mails"') and ran.out.count("\n") == 1


async def test_skip_refuses_what_is_not_parked(natsoc, view):
    async def refusal(name, position, status=1):
        return (await natsoc("skip", view.log.stream, name, position, "--yes")).failure(status)

    assert "has not parked sequence 1" in await refusal("mails", 1)
    assert "POSITION takes" in await refusal("mails", "two", 2)
    assert "not of stream" in await refusal("mails", "00000001-0000000000000002-00000000")
    assert "name" in await refusal("*", 2)
    assert await parked_counts(view) == {ODD: 2}
