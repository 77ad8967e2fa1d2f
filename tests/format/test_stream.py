"""The stored format, version 1. Neither JSON file may ever change, except to gain vectors."""

import json
import re
from dataclasses import astuple
from pathlib import Path

import pytest

from natsoc import Event, HistoryLost, Position, atomically
from natsoc._format import correlation, ids, keys, timers, times
from natsoc._format.buckets import add_checksum, key_token
from natsoc._format.checkpoints import StoredCheckpoint
from natsoc._format.layout import Layout
from natsoc._format.links import HistoryLinks
from natsoc._format.tokens import Origin
from natsoc.testing import Server
from tests.domain.support import measure
from tests.format import shop
from tests.format.shop import ODD_ID, Order, Paid, Placed, Shop

HERE = Path(__file__).parent
DOCS = HERE.parent.parent / "docs"
VECTORS = json.loads((DOCS / "format-vectors.json").read_text(encoding="utf-8"))
STORED = json.loads((HERE / "stream-v1.json").read_text(encoding="utf-8"))
LATER_FIELDS = {"exact", "stores", "began", "older_keys", "zones"}
LATER_FIELDS |= {"filters", "first_head", "last_event"}


def test_id_vectors():
    for vector in VECTORS["ids"]:
        assert ids.escape(vector["id"]) == vector["token"]
        assert ids.unescape(vector["token"]) == vector["id"]


def test_layout_vectors():
    class Regional(Event, name="Placed"):
        region: str

    for vector in VECTORS["layouts"]:
        layout = Layout(vector["layout"], vector["store"], "S")
        assert layout.filter(vector["id"]) == vector["filter"]
        assert (
            layout.subject(vector["id"], "Placed", Regional(**vector["attributes"]))
            == vector["subject"]
        )


def test_key_vectors():
    for vector in VECTORS["keys"]:
        assert keys.make_key(vector["key"], vector["scope"]).id == vector["id"]
    for vector in VECTORS["generated_keys"]:
        assert keys.generated_key(vector["commit"], vector["scope"]) == vector["key"]


def test_workflow_vectors():
    for vector in VECTORS["fingerprints"]:
        assert keys.make_key(vector["key"], ">", vector["fingerprint"]).digest == vector["digest"]
    for vector in VECTORS["correlations"]:
        assert correlation.header_value(vector["id"]) == vector["header"]
    for vector in VECTORS["timers"]:
        timer = key_token(timers.stored_name(vector["name"], vector["revision"]))
        due = times.parse_time(vector["due"])
        value = timers.entry_value(due)
        assert timers.entry_key(timer, vector["id"]) == vector["key"]
        assert json.loads(value) == vector["value"]
        assert timers.read_entry(timer, vector["key"], value) == (vector["id"], due)


@pytest.mark.parametrize("kind", ["links", "steps"])
def test_link_vectors(kind):
    parse = HistoryLinks.parse if kind == "links" else HistoryLinks.parse_steps
    for vector in VECTORS[kind]:
        parsed = parse(vector["header"].encode(), vector["sequence"], vector["version"])
        runs = parsed and [list(astuple(run)) for run in (*parsed[0].runs, parsed[1])]
        assert runs == vector["runs"], vector


def test_token_vectors():
    for vector in VECTORS["tokens"]:
        position = Position(Origin.of(vector["stream"], vector["incarnation"]), vector["sequence"])
        assert str(position) == vector["token"]
        assert Position.parse(vector["token"]) == position


def test_bucket_vectors():
    for vector in VECTORS["bucket_tokens"]:
        assert key_token(vector["text"]) == vector["token"]
    for vector in VECTORS["checksums"]:
        document = vector["document"].encode()
        assert add_checksum(document.partition(b",")[2]) == document


def test_the_format_page_names_every_header_that_natsoc_has():
    source = "".join(path.read_text() for path in (DOCS.parent / "natsoc").rglob("*.py"))
    # The first is an HTTP header.
    names = set(re.findall(r'"(Natsoc-[A-Z]\w+)"', source)) - {"Natsoc-Position"}
    page = (DOCS / "format.md").read_text(encoding="utf-8")
    assert len(names) >= 9 and {name for name in names if f"| `{name}` |" not in page} == set()


@pytest.fixture
async def urls():
    """A server for each test, since the stored streams have fixed names."""
    async with Server() as server:
        yield [server.url]


@pytest.fixture
async def site(site):
    site.stream = shop.STREAM
    return site


@pytest.fixture
async def old(site, proxy):
    """Today's natsoc, on the stream that the first release wrote."""
    await shop.restore(site, STORED["streams"])
    return Shop(await site.log(proxy.url, subjects=shop.SUBJECTS))


async def test_the_stored_events_are_read_by_their_links(old, proxy):
    traffic = await measure(proxy, old.orders.store.read("1"))
    events = traffic.result.events
    cents = [1, 200, *[10] * 21, 5]
    assert [r.data for r in events] == [Placed(sku="7"), *(Paid(cents=n) for n in cents)]
    assert [r.version for r in events] == list(range(1, 26))
    assert (traffic.round_trips, len(traffic.requests)) == (3, 25)
    assert (events[1].metadata, events[1].event_id) == ({"by": "Zoë"}, "6b2b171ab0b1ba547127102d-2")
    assert sorted([id async for id in old.orders.store.ids()]) == ["1", "2", ODD_ID]
    assert (await old.orders.load(ODD_ID)).state == Order("7")
    assert (await old.stock.load("7")).state == 2


async def test_the_stored_copy_of_an_event_has_its_first_id_and_time(old):
    (copy,) = (await old.orders.store.read("2")).events
    assert (copy.data, copy.event_id) == (Paid(cents=200), "18f4681244ffe644-3")
    assert copy.time.isoformat() == "2026-12-25T05:29:38.903991+00:00"


async def test_the_stored_markers_are_hidden_and_the_tokens_hold(old):
    records = {record.sequence: record async for record in old.log.replay()}
    assert list(records) == [1, 2, 3, *range(8, 34)]
    assert (records[10].data, records[10].headers) == (b"ann", {"Via": "web"})
    for sequence, token in STORED["tokens"].items():
        assert str(records[int(sequence)].position) == token
        assert (await old.stock.load("7", at_least=Position.parse(token))).version == 1


async def test_the_stored_history_is_continued_without_its_snapshot(old):
    """That snapshot lacks `exact`."""
    result = await old.orders.execute("1", lambda _: Paid(cents=1))
    assert (result.state, result.version, old.folded) == (Order("7", 417), 26, 26)


async def test_the_stored_keys_are_recognised(old):
    def never(_):
        pytest.fail("decided")

    assert (await old.orders.store.append("1", [], expect=0, key="place-1")).version == 2
    assert (await old.orders.execute("1", never, key="pay-1")).version == 4
    generated = keys.generated_key("4eaaa90bc154a526a7db149b", "order.1.>")
    assert (await old.orders.execute("1", never, key=generated)).version == 25
    for work in (old.checkout, lambda unit: unit.load(old.stock, "unknown")):
        done = await atomically(old.log, work, key="checkout-1")
        assert (done.duplicate, done.position.sequence) == (True, 9)


async def test_the_stored_checkpoint_is_resumed(site, old):
    # It keeps its message's time, which no restore by publishing can.
    (entry,) = STORED["streams"][2]["messages"]
    first_time = str(times.parse_time(STORED["streams"][0]["messages"][30]["time"]))
    assert first_time in entry["data"]
    with pytest.raises(HistoryLost):
        await old.project()

    restored = (await site.api("STREAM.MSG.GET", {"seq": 31}))["message"]["time"]
    checkpoint = entry["data"].replace(first_time, str(times.parse_time(restored)))
    await site.foreign(entry["subject"], checkpoint.encode())
    await old.project()
    assert old.handled == [("1", 25, Paid(cents=5)), ("2", None, Paid(cents=200))]


def without_chance(messages):
    """Random ids numbered by first appearance, and no times."""
    text = json.dumps([{**message, "time": ""} for message in messages], sort_keys=True, indent=1)
    text = re.sub(r"\d{4}-[-\dT:.]+Z", "time", text)
    numbers = {}
    random_id = r"\b(?:[0-9a-f]{16}|[0-9a-f]{24})\b"
    return re.sub(random_id, lambda id: f"#{numbers.setdefault(id[0], len(numbers))}", text)


async def test_the_same_calls_still_write_the_same_messages(site):
    await Shop(await site.log(subjects=shop.SUBJECTS)).write_history(site)
    now = await shop.save(site)
    then = STORED["streams"]
    assert without_chance(now[0]["messages"]) == without_chance(then[0]["messages"])
    for ours, theirs in zip(now[1:], then[1:], strict=True):
        (entry,), (earlier,) = ours["messages"], theirs["messages"]
        assert re.sub(r"\.[0-9a-f]{16}$", "", entry["subject"]) == earlier["subject"]
        assert json.loads(entry["data"]).keys() - LATER_FIELDS == json.loads(earlier["data"]).keys()


@pytest.mark.parametrize("case", VECTORS["checkpoints"])
def test_checkpoint_vectors(case):
    stored = StoredCheckpoint.from_bytes("p", json.dumps(case["value"]).encode(), 9)
    assert stored == StoredCheckpoint.from_row("p", case["row"]) and stored.shown == case["shown"]
    assert (json.loads(stored.to_bytes()), stored.to_row()) == (case["value"], case["row"])
