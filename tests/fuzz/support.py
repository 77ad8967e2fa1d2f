"""Inputs that are nearly right, which reach further into a parser than noise does."""

import json
import os
import time
import tracemalloc
from contextlib import contextmanager

from hypothesis import settings
from hypothesis import strategies as st

from natsoc import Record
from natsoc._format.tokens import Origin

if examples := os.environ.get("FUZZ_EXAMPLES"):
    fuzz = settings(max_examples=int(examples), derandomize=False, print_blob=True)
else:
    fuzz = settings(max_examples=40)

ORIGIN = Origin.of("S", "incarnation")

_SPLINTERS = [
    *(bytes([byte]) for byte in b' \t\r\n\0:;,.-+_%*>"\\{}[]019afZT\x7f\x80\xff'),
    *(text.encode() for text in ("\r\n", "\r\n\r\n", "٣", "²", "\u2028", "%2", "%ff", "\\ud800")),
    *(b"null", b"true", b"1e999", b"NaN", b"-1", b"0x", b"9" * 20, b"f" * 17, b"9" * 5000),
]


_EDITS = st.lists(
    st.tuples(
        st.integers(0, 999),
        st.sampled_from([0, 1, 2, 8, 10**6]),
        st.sampled_from([b"", None, *_SPLINTERS]) | st.binary(max_size=4),
    ),
    max_size=3,
)


def _edit(data, edits):
    data = data if isinstance(data, bytes) else data.encode()
    for place, length, patch in edits:
        start = place % (len(data) + 1)
        cut = data[start : start + length]
        data = data[:start] + (cut * 2 if patch is None else patch) + data[start + length :]
    return data


def damaged(valid):
    """Valid bytes in which up to three stretches are replaced or doubled."""
    return st.builds(_edit, valid, _EDITS)


def damaged_text(valid):
    return damaged(valid).map(lambda data: data.decode(errors="surrogateescape"))


def one_of_these(*samples):
    return st.sampled_from(samples)


numbers = st.integers(0, 30) | one_of_these(-1, 1000, 1001, 2**63 - 1, 2**63, 2**64, 10**30)
scalars = st.none() | st.booleans() | numbers | st.floats() | st.text(max_size=4)
json_values = scalars | st.lists(scalars, max_size=2) | st.dictionaries(st.just("a"), scalars)


def _paths(value, path=()):
    yield path
    if isinstance(value, dict):
        for name in value:
            yield from _paths(value[name], (*path, name))


@st.composite
def reshaped(draw, *documents):
    """The JSON of a valid document in which a member or two is missing, or is something else."""
    root = {"": json.loads(json.dumps(draw(st.sampled_from(documents))))}
    for _ in range(draw(st.integers(0, 2))):
        *parents, name = draw(st.sampled_from(list(_paths(root))[:0:-1]))
        holder = root
        for parent in parents:
            holder = holder[parent]
        if parents and draw(st.booleans()):
            del holder[name]
        else:
            holder[name] = draw(json_values)
    return json.dumps(root[""]).encode()


def replies(*documents):
    return reshaped(*documents) | damaged(one_of_these(*documents).map(_compact))


def _compact(document):
    return json.dumps(document, separators=(",", ":"))


def record(headers, *, subject="order.1.Paid", data=b"{}", sequence=5000):
    lines = b"".join(b"%b: %b\r\n" % (name.encode(), value) for name, value in headers.items())
    return Record(ORIGIN, subject, data, sequence, b"NATS/1.0\r\n%b\r\n" % lines, 10**18)


@contextmanager
def bounded(size):
    """Fails on CPU time or memory far beyond linear in `size`."""
    tracemalloc.start()
    started = time.thread_time()
    try:
        yield
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert time.thread_time() - started < 2
    assert peak < 2**20 + 200 * size
