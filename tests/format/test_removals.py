"""What removal, purging and relocation store, against the vectors; and sets of sequences."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from natsoc import Log, Position
from natsoc._format.checkpoints import LastEvent, StoredCheckpoint, short_id
from natsoc._format.gaps import MOST_BYTES, GapMarker, Ranges, new_record
from natsoc._format.headers import render
from natsoc._format.record import Record
from natsoc._format.removals import read_removal
from natsoc._format.tokens import Origin
from natsoc.testing import Server
from tests.support import client

VECTORS = json.loads((Path(__file__).parents[2] / "docs" / "format-vectors.json").read_bytes())
ORIGIN = Origin.of("ORDERS", None)


@pytest.mark.parametrize("case", VECTORS["removals"])
def test_removal_vectors(case):
    block = render({"Natsoc-Removed": case["header"]})
    removal = read_removal(Record(ORIGIN, case["subject"], b"{}", 1, block, 0))
    assert (removal and removal._asdict()) == case["removal"]


async def test_a_removal_is_stored_as_the_page_says(site, bank):
    await bank.remove("a.b")
    subject, data, headers = await site.message(1)
    assert (subject, data) == ("account.a%2Eb.Removed", b"{}")
    assert headers["Natsoc-Removed"] == "account.a%2Eb.> account.*.> account"


async def test_gap_vectors():
    async with Server() as server, client(server.url) as nc:
        js = nc.jetstream()
        await js.add_stream(name="KEEPER")
        for case in VECTORS["gaps"]:
            async with Log(case["stream"], subjects=["order.>"]).connect(nc) as log:
                for _ in range(20):
                    await log.publish("order.1.Placed", b"", expect=None)
                for marker in case["markers"]:
                    data = json.dumps(marker["value"]).encode()
                    ack = await js.publish(f"_natsoc.{log.stream}.gaps", data)
                    assert ack.seq == marker["sequence"]
                gaps = log._connected().gaps(case["began_at"], case["stores"])
                await gaps.read()
                assert list(map(list, gaps.passed)) == case["passed"], case
            await js.delete_stream(case["stream"])


def test_short_id_vectors():
    for case in VECTORS["short_ids"]:
        assert short_id(case["event_id"]) == case["short"]


def test_a_row_that_the_first_release_has_moved_on_has_no_last_event():
    stored = StoredCheckpoint(str(Position(ORIGIN, 7)), last_event=LastEvent(6, "x"))
    assert StoredCheckpoint.from_row("p", stored.to_row()) == stored
    moved = stored.to_row() | {"position": str(Position(ORIGIN, 9))}
    assert StoredCheckpoint.from_row("p", moved).last_event is None


def ranges_of(sequences):
    ranges = Ranges()
    for sequence in sorted(sequences):
        ranges.add(sequence, sequence)
    return ranges


@given(st.sets(st.integers(1, 30)), st.integers(1, 31), st.integers(0, 31))
def test_ranges_are_a_set_of_sequences(sequences, first, last):
    ranges = ranges_of(sequences)
    wanted = set(range(first, last + 1))
    assert (list(ranges.sequences()), ranges.count) == (sorted(sequences), len(sequences))
    assert (first in ranges) == (first in sequences)
    assert ranges.covers(first, last) == (wanted <= sequences)
    lacking = [n for low, high in ranges.lacks(first, last) for n in range(low, high + 1)]
    assert lacking == sorted(wanted - sequences)


@pytest.mark.parametrize("start", [1, 2**60])
def test_a_record_has_markers_of_bounded_size(start):
    sequences = range(start, start + 20_000, 2)
    head = Position(ORIGIN, sequences[-1])
    payloads = list(new_record(head, {"a.*.>": ranges_of(sequences), "": Ranges()}, 2**20))
    markers = list(map(GapMarker.model_validate_json, payloads))
    assert max(map(len, payloads)) <= MOST_BYTES
    assert [(m.part, m.parts) for m in markers] == [
        (n + 1, len(markers)) for n in range(len(markers))
    ]
    assert [first for marker in markers for first, _ in marker.ranges] == list(sequences)
