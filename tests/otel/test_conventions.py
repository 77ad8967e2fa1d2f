"""What OpenTelemetry's conventions for messaging ask of a span, besides its name and kind."""

import sys
from urllib.parse import urlparse

import pytest

from natsoc import Log, Message, Projection, _telemetry
from natsoc.testing import FaultProxy
from tests.otel.support import Placed, orders_on, place
from tests.support import client, running, until

COUNT = "messaging.batch.message_count"
ID = "messaging.message.id"


async def ignore(event, _):
    pass


def links(span):
    return [(link.context.span_id, link.attributes[ID]) for link in span.links]


def parent(span_id):
    return {"traceparent": f"00-{1:032x}-{span_id:016x}-01"}


async def project(store, position, handle=ignore, **options):
    view = Projection("totals", [store], handle, **options)
    async with running(view):
        await view.wait(position, timeout=30)
        await view.stop()


async def test_messaging_spans_name_the_server_and_client_but_no_credentials(
    spans, measured, natsoc_url, natsoc_stream
):
    url = urlparse(natsoc_url)
    async with client(natsoc_url if url.username else f"nats://ann:hunter2@{url.netloc}") as nc:
        async with Log(natsoc_stream, subjects=["order.>"]).connect(nc) as log:
            store, orders = orders_on(log)
            position = (await orders.execute("1", place)).position
            view = Projection("totals", [store], ignore)
            async with running(view):
                await view.wait(position, timeout=30)
                lag = measured()["natsoc.projection.lag"]
        for operation in ("load", "commit", "project", "handle"):
            (span,) = spans(operation)
            assert span.attributes["server.address"] == url.hostname
            assert span.attributes["server.port"] == url.port
            assert span.attributes["messaging.client.id"] == str(nc.client_id)
            assert "hunter2" not in span.to_json()
    assert "server.address" not in spans("execute")[0].attributes
    assert "server.address" not in lag.attributes


async def test_spans_follow_the_client_to_another_server(spans, natsoc_url, natsoc_stream):
    async with FaultProxy(natsoc_url) as second, FaultProxy(natsoc_url) as first:
        async with client([first.url, second.url], dont_randomize=True) as nc:
            async with Log(natsoc_stream, subjects=["order.>"]).connect(nc) as log:
                await log.publish("order.1.x", b"", expect=None)
                first.cut()
                await until(lambda: nc.stats["reconnects"] and nc.is_connected)
                await log.publish("order.1.x", b"", expect=None)
        ports = [urlparse(proxy.url).port for proxy in (first, second)]
    before, after = [commit.attributes for commit in spans("commit")]
    assert [before["server.port"], after["server.port"]] == ports
    assert before["messaging.client.id"] != after["messaging.client.id"]


async def test_a_span_of_one_message_has_its_event_id(log, spans):
    store, orders = orders_on(log)
    await orders.execute("1", place, key="k")
    await project(store, (await store.append("1", [Placed(), Placed()], expect=1)).position)
    ids = [event.event_id for event in (await store.read("1")).events]
    assert [commit.attributes.get(ID) for commit in spans("commit")] == [ids[0], None]
    assert [handle.attributes[ID] for handle in spans("handle")] == ids


async def test_a_commit_links_to_the_contexts_that_its_caller_gave(log, spans):
    async with log.transaction(key="k") as tx:
        for headers in (parent(7), None, {"traceparent": "mine"}, parent(9)):
            tx.publish("order.1.Placed", b"{}", headers=headers)
    ids = [event.event_id for event in (await orders_on(log)[0].read("1")).events]
    assert links(spans("commit")[0]) == [(7, ids[0]), (9, ids[3])]


async def test_a_load_counts_and_links_only_the_events_that_it_read(log, spans):
    store, orders = orders_on(log)
    await orders.load("1")
    await store.append("1", [Placed(), Placed()], expect=0)
    await orders.load("1")
    await store.append("1", [Placed()], expect=2)
    await orders.load("1")
    ids = [event.event_id for event in (await store.read("1")).events]
    first, second = [commit.context.span_id for commit in spans("commit")]
    every = list(zip([first, first, second], ids, strict=True))
    assert [load.attributes[COUNT] for load in spans("load")] == [0, 2, 1, 3]
    assert [links(load) for load in spans("load")] == [[], every[:2], every[2:], every]


async def test_a_long_load_links_to_its_newest_events(log, spans):
    await log.ingest(Message("order.1.Placed", b"{}", parent(n)) for n in range(1, 201))
    await orders_on(log)[1].load("1")
    (load,) = spans("load")
    assert (load.attributes[COUNT], load.dropped_links) == (200, 0)
    assert [span_id for span_id, _ in links(load)] == list(range(73, 201))


async def test_batches_count_and_link_the_events_of_their_handler(log, spans):
    store, _ = orders_on(log)
    await store.append("1", [Placed(), Placed()], expect=0)
    await log.publish("order.none", b"", expect=None)
    await project(store, await log.ingest([Message("order.2.Placed", b"{}")]))
    commit = spans("commit")[0].context.span_id
    assert sum(batch.attributes[COUNT] for batch in spans("project")) == 3
    assert [link for batch in spans("project") for link in links(batch)] == [
        (commit, event.event_id) for event in (await store.read("1")).events
    ]


async def test_a_failed_batch_links_to_the_event_that_it_failed_on(log, spans):
    async def fail(event, _):
        raise PermissionError

    async def skip(*_):
        return "skip"

    store, orders = orders_on(log)
    await project(store, (await orders.execute("1", place)).position, fail, on_error=skip)
    failed, passed = spans("project")
    assert failed.attributes["error.type"] == "PermissionError"
    assert links(failed) == [
        (spans("commit")[0].context.span_id, spans("handle")[0].attributes[ID])
    ]
    assert (failed.attributes[COUNT], passed.attributes[COUNT]) == (1, 0)


@pytest.mark.parametrize("natsoc_subjects", [["order.>"]])
async def test_without_a_provider_a_cached_command_calls_two_empty_hooks(natsoc_log):
    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename == _telemetry.__file__:
            calls.append(frame.f_code.co_name)

    calls = []
    _, orders = orders_on(natsoc_log)
    await orders.execute("1", place)
    sys.setprofile(note)
    try:
        await orders.execute("1", place)
    finally:
        sys.setprofile(None)
    assert calls == ["span", "span"]
