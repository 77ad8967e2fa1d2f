"""A message reads back the same by every route: a page, the leader and a live consumer."""

import asyncio

import pytest

from natsoc import Guard
from tests.log.support import everywhere, put, read, take
from tests.support import soon

SUBJECTS = ["order.Zoë.日本", 'order.a"b\\c', "order.%s%20", "order.$JS.=", "order.<&"]
HEADERS = [
    {},
    {"Empty": ""},
    {"trace": "lower", "Trace": "upper"},
    {"Text": "Zoë 日本 🎉", "Inner": "a  b\tc\u2028d"},
    {"Colons": "a: b:c", "Encoded": "=?utf-8?q?x?=", "x_1.2": "NATS/1.0 503"},
    *[{"Status": status} for status in ("100", "204", "404", "408", "409", "503", "paid")],
    {"Status": "404", "Description": "No Results"},
    {"Description": "alone"},
]


async def by_every_route(proxy, far, count, publish):
    async with far.follow() as feed:
        pulled = proxy.wait_for_request("CONSUMER.MSG.NEXT")
        reading = asyncio.create_task(take(feed, count))
        await soon(pulled)
        await publish()
        live = await reading
    singly = [await anext(far.replay(record.subject, after=record.sequence - 1)) for record in live]
    paged = await read(far.replay())
    assert live == singly == paged
    return live, singly, paged


@everywhere
@pytest.mark.parametrize("data", [b"", b"NATS/1.0 404\r\n\r\n"], ids=["empty", "payload"])
async def test_odd_subjects_and_headers_come_back_as_written(log, proxy, far, data):
    written = [(f"{SUBJECTS[n % 5]}.{n}", data, headers) for n, headers in enumerate(HEADERS)]

    async def publish():
        for subject, _, headers in written:
            await log.publish(subject, data, expect=Guard(subject, 0), headers=headers)

    for records in await by_every_route(proxy, far, len(written), publish):
        assert [(record.subject, record.data, record.headers) for record in records] == written


@everywhere
async def test_the_messages_of_other_clients_are_read_like_any_other(site, log, proxy, far):
    forged = {"Nats-Stream": site.stream, "Nats-Subject": "order.x", "Nats-Sequence": "99"}
    written = [
        ("order.1", b"", None),
        ("order.2", b"plain", None),
        ("order.3", b"", {"Status": "404"}),
        ("order.4", b"republished", forged | {"Nats-Last-Sequence": "98", "Trace": "abc"}),
        ("order.5", b"damaged", {"Natsoc-Commit": "x y z", "Natsoc-Time": "never"}),
    ]

    async def publish():
        for subject, data, headers in written:
            await site.nc.request(subject, data, 10, headers=headers)
        await put(log, "order.6")

    for records in await by_every_route(proxy, far, 6, publish):
        assert [(r.sequence, r.subject, r.data) for r in records[:5]] == [
            (n, subject, data) for n, (subject, data, _) in enumerate(written, 1)
        ]
        assert [r.headers for r in records] == [{}, {}, {"Status": "404"}, {"Trace": "abc"}, {}, {}]
        assert [r.time for r in records] == sorted(r.time for r in records)
