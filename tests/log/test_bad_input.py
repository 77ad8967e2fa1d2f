"""Bad input gets `InvalidInput` before anything is sent, and never costs the connection."""

from datetime import date, datetime
from enum import Enum

import pytest

from natsoc import Guard, InvalidInput, Log, Message, Position
from tests.log.support import commit, once, put, read, take

SUBJECTS = [
    *["", ".", "order.", ".order.1", "order..1", "order.*", "order.>", "order.1.>"],
    *["order.a b", "order.a\tb", "order.1\r\nPUB x 0", "order.1\n", "order.\x00", "order.\ud800"],
    *["order." + "x" * 4094, "order." + "é" * 2047],
    *["order", "orders.1", "$JS.API.INFO", None, 7, b"order.1"],
]
FILTERS = ["", "order.", "order..1", "order.>.1", "order.1>", "order.a*", "order.a b", "order.1\n"]
FILTERS += ["order." + "x" * 4094, 7, b"order.1", ["order.1"]]
HEADERS = [
    *[{name: "x"} for name in ("", "A B", "A:B", " A", "A\r\nB", "Zoë", 7, b"A", None)],
    *[{"A": value} for value in (" x", "x ", "x\t", "x\r\nB: y", "x\ny", "\x00", "\ud800")],
    *[{"A": value} for value in ("x\u00a0", 7, b"x", None, ["x"], "x" * 66_000, "é" * 33_000)],
    *[{name: "1"} for name in ("Nats-Msg-Id", "nats-rollup", "NATS-X", "Natsoc-Commit", "natsoc-")],
    [("A", "x")],
    "A: x",
]
COUNTS = [-1, 1.0, "1", True, 2**64, b"1"]
NAIVE = datetime(2020, 1, 1)
FOREIGN = Position.parse("00000000-0000000000000001-00000000")


@pytest.fixture
async def refuses(site, proxy):
    """Checks that a call is refused, that nothing of it was sent, and that the link is intact."""
    nc = await site.client(proxy.url)
    log = await site.log(nc)

    async def check(call, values):
        for value in values:
            with proxy.record() as seen:
                try:
                    await call(log, value)
                except InvalidInput as error:
                    assert isinstance(error, ValueError)
                    assert len(str(error)) < 400
                else:
                    pytest.fail(f"{value!r:.80} was accepted")
                await nc.request("$JS.API.INFO", b"", 30)
            assert seen == ["$JS.API.INFO"], f"{value!r:.80}"
        assert nc.is_connected and nc.stats["reconnects"] == 0

    return check


async def by_publish(log, subject="order.1", data=b"", headers=None):
    await log.publish(subject, data, expect=None, headers=headers)


async def by_transaction(log, subject="order.1", data=b"", headers=None):
    async with log.transaction() as tx:
        tx.publish("order.0", b"")
        tx.publish(subject, data, headers=headers)
        tx.publish("order.2", b"")


async def by_ingest(log, subject="order.1", data=b"", headers=None):
    await log.ingest([Message(subject, data, headers)])


async def follow(log, *arguments, **options):
    async with log.follow(*arguments, **options) as feed:
        await take(feed, 1)


ways = pytest.mark.parametrize("send", [by_publish, by_transaction, by_ingest])


@once
@ways
async def test_a_bad_message_is_refused(site, refuses, send):
    marker = f"_natsoc.{site.stream}.guard"
    await refuses(lambda log, subject: send(log, subject), [*SUBJECTS, marker])
    await refuses(lambda log, headers: send(log, headers=headers), HEADERS)
    await refuses(lambda log, data: send(log, data=data), ["text", None, 7, [1], {"a": 1}])


@once
@ways
async def test_headers_count_towards_the_size_of_a_message(site, refuses, send):
    limit = site.nc.max_payload
    await refuses(lambda log, size: send(log, data=b"x" * size), [limit - 5, limit, limit + 1])
    await refuses(
        lambda log, h: send(log, data=b"x" * (limit - 9000), headers=h), [{"A": "é" * 4500}]
    )


@ways
async def test_every_size_near_a_limit_is_either_stored_or_refused_before_sending(site, send):
    log = await site.log(config={"max_msg_size": 2000})
    accepted = []
    for size in range(2000, 1500, -1):
        try:
            await send(log, data=b"x" * size)
        except InvalidInput as error:
            assert "max_msg_size" in str(error)
        else:
            accepted.append(size)
            if len(accepted) == 3:
                break
    assert [len(record.data) async for record in log.replay("order.1")] == accepted != []


async def test_the_largest_subject_payload_and_headers_that_are_accepted_come_back(site):
    nc = await site.client()
    log = await site.log(nc)
    subject = "order." + "x" * 3494

    async def largest(start, attempt):
        for size in range(start, 0, -1):
            try:
                await attempt(size)
            except InvalidInput:
                continue
            return size

    size = await largest(nc.max_payload, lambda n: by_transaction(log, subject, b"x" * n))
    room = await largest(65_536, lambda n: by_transaction(log, subject, headers={"A": "x" * n}))
    assert size > nc.max_payload - 500 and room > 65_000
    big, wordy = await read(log.replay(subject))
    assert (len(big.data), len(wordy.headers["A"])) == (size, room)
    await log.publish(subject, b"", expect=Guard(subject, wordy.sequence))
    assert nc.stats["reconnects"] == 0


@once
async def test_a_bad_filter_is_refused(refuses):
    async def by_guard(log, filter):
        await log.publish("order.1", b"", expect=Guard(filter, 0))

    async def by_expect(log, filter):
        await commit(log, "order.1", guards=[Guard(filter, 0)])

    for call in (by_guard, by_expect, lambda log, filter: log.guard(filter)):
        await refuses(call, [*FILTERS, None, "orders.1.>", "order", "*"])
    await refuses(lambda log, filter: read(log.replay(filter)), FILTERS)
    await refuses(follow, FILTERS)


@once
async def test_a_bad_guard_or_key_is_refused(refuses):
    not_guards = [0, 3, "order.1", ("order.1", 0), False, FOREIGN, [Guard("order.1", 0)]]
    await refuses(lambda log, guard: log.publish("order.1", b"", expect=guard), not_guards)
    await refuses(lambda log, guard: commit(log, "order.1", guards=[guard]), [*not_guards, None])
    await refuses(lambda log, n: commit(log, guards=[Guard("order.1", n)]), [*COUNTS, None])
    await refuses(lambda log, n: commit(log, guards=[Guard.stream(n)]), [*COUNTS, None])
    keys = ["", 0, 7, b"k", ("k",)]
    await refuses(lambda log, key: log.publish("order.1", b"", expect=None, key=key), keys)
    await refuses(lambda log, key: commit(log, "order.1", key=key), keys)
    wheres = [{"Version": 10}, {"A B": "1"}, "Version", [("Version", "1")]]
    await refuses(lambda log, where: log.guard("order.1", where=where), wheres)


@once
async def test_a_bad_start_or_stop_is_refused(refuses):
    for name, values in {
        "after": [*COUNTS, FOREIGN, str(FOREIGN), NAIVE],
        "until": [*COUNTS, FOREIGN, NAIVE, date(2020, 1, 1)],
        "since": [NAIVE, date(2020, 1, 1), 0, "2020-01-01T00:00:00Z"],
        "limit": COUNTS,
        "at_least": [FOREIGN, str(FOREIGN), 1],
    }.items():
        await refuses(lambda log, value, name=name: read(log.replay(**{name: value})), values)
    await refuses(lambda log, after: follow(log, after=after), [*COUNTS, FOREIGN])


@once
async def test_a_bad_source_is_refused(refuses):
    sources = [None, 7, Message("order.1", b""), "order.1", [("order.1", b"")]]
    await refuses(lambda log, source: log.ingest(source), sources)


@once
async def test_a_progress_that_cannot_be_called_is_refused_before_anything_is_stored(refuses):
    async def never_awaited(count):
        pass

    messages = [Message("order.1", b"")]
    await refuses(lambda log, p: log.ingest(messages, progress=p), [True, "bar", never_awaited])


async def test_members_of_a_text_enum_stand_for_their_values(site):
    class Name(str, Enum):  # noqa: UP042 (unlike a StrEnum, this formats as "Name.SUBJECT")
        STREAM = site.stream
        SUBJECT = "order.1.placed"
        FILTER = "order.1.>"
        HEADER = "Trace"

    log = await site.log(stream=Name.STREAM, timeout=5)
    headers = {Name.HEADER: Name.HEADER}
    first = await log.publish(
        Name.SUBJECT, b"", expect=Guard(Name.FILTER, 0), headers=headers, key="k"
    )
    assert await log.publish("order.1.placed", b"", expect=None, key="k") == first
    await commit(log, Name.SUBJECT, Name.SUBJECT, guards=[Guard(Name.FILTER, first.sequence)])
    records = await read(log.replay(Name.FILTER))
    assert [record.subject for record in records] == ["order.1.placed"] * 3
    assert records[0].headers == {"Trace": "Trace"}


@once
async def test_a_refused_message_does_not_spoil_its_transaction(site, log):
    async with log.transaction() as tx:
        with pytest.raises(InvalidInput):
            tx.publish("order.*", b"")
        tx.publish("order.1", b"")
    assert (await put(log, "order.2"))[0].sequence == 2


@pytest.mark.parametrize(
    "options",
    [
        *[{"stream": name} for name in ("", "A.B", "A B", "A*", ">", "a/b", "x" * 300, None, 7)],
        *[{"subjects": s} for s in ("order.>", [""], ["order.>.a"], [7], 7)],
        *[{"replicas": n} for n in (0, -1, "3", 1.5, True)],
        *[{"timeout": t} for t in (0, -1, float("nan"), float("inf"), "5", None)],
        *[{"domain": d} for d in ("", "a.b", "a b", 7)],
        *[{"config": c} for c in (7, "max_age", {"max_age": "1h"}, {"description": object()})],
        *[{"config": c} for c in ({"metadata": "x"}, {"subjects": "order.>"}, {"subjects": [7]})],
    ],
    ids=lambda options: repr(options).replace("x" * 200, "").partition(" at 0x")[0],
)
def test_a_bad_argument_to_log_is_refused_at_once(options):
    with pytest.raises(InvalidInput):
        Log(**{"stream": "ORDERS"} | options)
