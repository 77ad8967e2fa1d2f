import random
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from natsoc._format.headers import from_lines
from natsoc._format.links import LINKS, STEPS, BatchLinks, HistoryLinks, Run


def write(commits):
    """The header on each run, for commits given as (other messages before it, its events)."""
    links = HistoryLinks()
    headers = {}
    sequence = 0
    version = 0
    for gap, length in commits:
        sequence = sequence + gap + length
        version = version + length
        run = Run(sequence, version, length)
        headers[run] = links.header(length)
        links = links.then(run)
    return headers


def walk(headers):
    """The runs found from the newest, and how many rounds of fetches that takes."""
    newest = next(reversed(headers))
    found = {newest}
    nodes = [(newest, 0)]
    rounds = 0
    while nodes:
        rounds = rounds + 1
        earlier = nodes
        nodes = []
        for node, floor in earlier:
            links, own = HistoryLinks.parse(headers[node].encode(), node.sequence, node.version)
            assert own == node
            for run in links.runs:
                if run.version > floor:
                    found.add(run)
                    if run.version - run.length > floor:
                        nodes.append((run, floor))
                    floor = run.version
    return found, rounds


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(0, 2**50), st.integers(1, 1000)), min_size=1, max_size=5),
    st.integers(1, 120),
)
def test_links_lead_to_every_run_and_stay_under_512_bytes(pattern, repeats):
    headers = write(pattern * repeats)
    assert walk(headers)[0] == set(headers)
    assert max(len(f"Natsoc-Links: {header}\r\n") for header in headers.values()) < 512


@pytest.mark.parametrize(("commits", "most"), [(20, 1), (440, 2), (1000, 3), (10_000, 5)])
def test_a_long_history_in_a_large_stream_takes_few_rounds(commits, most):
    seeded = random.Random(1)
    headers = write((seeded.randrange(10_000), seeded.randint(1, 3)) for _ in range(commits))
    found, rounds = walk(headers)
    assert len(found) == commits and rounds <= most


@given(st.lists(st.tuples(st.integers(0, 5000), st.integers(1, 4)), min_size=2, max_size=60))
def test_a_writer_continues_from_the_newest_header_alone(commits):
    *_, (before, header), (last, expected) = write(commits).items()
    links, own = HistoryLinks.parse(header.encode(), before.sequence, before.version)
    assert links.then(own).header(last.length) == expected


@given(st.text("0123f:,; ", max_size=30), st.integers(1, 10**6), st.integers(1, 10**6))
def test_any_header_is_refused_or_points_only_backwards(text, sequence, version):
    if parsed := HistoryLinks.parse(f"1 a {text}".encode(), sequence, version):
        links, own = parsed
        runs = [Run(0, 0, 0), *links.runs, own]
        for earlier, later in pairwise(runs):
            assert earlier.sequence <= later.sequence - later.length
            assert earlier.version <= later.version - later.length
        assert len(links.then(own).header(1000)) < 500


def read(headers, sequence, version):
    if LINKS in headers:
        return HistoryLinks.parse(headers[LINKS].encode(), sequence, version)
    return HistoryLinks.parse_steps(headers[STEPS].encode(), sequence, version)


COMMITS = st.lists(st.tuples(st.sampled_from([0, 0, 1, 3]), st.integers(1, 3)), min_size=1)


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(0, 2**40), COMMITS, st.integers(1, 9)), min_size=1, max_size=4)
)
def test_links_written_before_a_batch_has_sequences_lead_to_every_event(batches):
    links = HistoryLinks()
    sequence = 0
    headers = {}
    stored = []
    for gap, commits, repeats in batches:
        placed = BatchLinks(links, sequence)
        start = sequence + gap
        place = 0
        is_one_run = True
        for others, length in (commits * repeats)[:160]:
            is_one_run &= not (others and place)
            place += others + length
            stored += range(start + place - length + 1, start + place + 1)
            headers[stored[-1]] = from_lines(placed.add(place, len(stored), [100] * length))
            assert set(headers[stored[-1]]) == {LINKS if is_one_run else STEPS}
        links = placed.stored_at(stored[-1])
        sequence = stored[-1]

    found = {}
    nodes = [(sequence, len(stored), 0)]
    for at, version, floor in nodes:
        earlier, own = read(headers[at], at, version)
        for run in (run for run in (*earlier.runs, own) if run.version > floor):
            found |= {run.version - n: run.sequence - n for n in range(run.length)}
            if run.version - run.length > floor:
                nodes.append((run.sequence, run.version, floor))
            floor = run.version
    assert found == dict(enumerate(stored, 1))


@given(st.text("0123f:,; ", max_size=30), st.integers(1, 10**6), st.integers(1, 10**3))
def test_any_steps_are_refused_or_point_only_backwards(text, sequence, version):
    for header in (text, f"10 40 1 a {text}"):
        if parsed := HistoryLinks.parse_steps(header.encode(), sequence, version):
            links, own = parsed
            for earlier, later in pairwise([Run(0, 0, 0), *links.runs, own]):
                assert earlier.sequence <= later.sequence - later.length
