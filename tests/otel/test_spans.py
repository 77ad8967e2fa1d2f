import sys
from unittest.mock import ANY

import anyio
import pytest
from opentelemetry import baggage, context, trace
from opentelemetry.trace import SpanKind, StatusCode

import natsoc
from natsoc import Conflict, EventStore, Guard, Log, Message, Projection, atomically
from tests.otel.support import Placed, orders_on, place
from tests.support import running


def span(name):
    return trace.get_tracer_provider().get_tracer("application").start_as_current_span(name)


async def query(event, _):
    with span("query"):
        pass


async def test_a_command_encloses_its_load_and_its_commit(log, spans):
    store, orders = orders_on(log)
    await store.append("42", [Placed()], expect=0)
    with span("request") as request:
        await orders.execute("42", lambda _: [Placed(), Placed()])
    (command,) = spans("execute")
    (load,) = spans("load")
    _, commit = spans("commit")
    assert command.parent == request.get_span_context()
    assert load.parent == commit.parent == command.context
    assert (command.kind, load.kind, commit.kind) == (
        SpanKind.INTERNAL,
        SpanKind.CLIENT,
        SpanKind.PRODUCER,
    )
    assert command.attributes["natsoc.store"] == load.attributes["natsoc.store"] == "order"
    assert command.attributes["natsoc.aggregate.id"] == "42"
    assert commit.name == f"commit {log.stream}"
    assert commit.attributes == {
        "messaging.system": "nats",
        "messaging.destination.name": log.stream,
        "messaging.operation.name": "commit",
        "messaging.operation.type": "send",
        "messaging.batch.message_count": 2,
        "messaging.client.id": ANY,
        "server.address": ANY,
        "server.port": ANY,
    }


async def test_a_unit_of_work_has_one_commit(log, spans):
    _, orders = orders_on(log)

    async def work(unit):
        await unit.execute(orders, "1", place)
        await unit.execute(orders, "2", place)

    await atomically(log, work)
    (unit,) = spans("atomically")
    (commit,) = spans("commit")
    assert commit.parent == unit.context


async def test_a_handler_continues_the_trace_of_its_events_command(log, spans):
    store, orders = orders_on(log)
    for id in "12":
        result = await orders.execute(id, place)
    with span("startup"):
        view = Projection("totals", [store], query)
        async with running(view):
            await view.wait(result.position, timeout=30)
    batches = {batch.context.span_id: batch for batch in spans("project")}
    assert len(spans("handle")) == 2
    for command, commit, handle, inner in zip(
        *map(spans, ["execute", "commit", "handle", "query"]), strict=True
    ):
        assert inner.context.trace_id == command.context.trace_id
        assert (inner.parent, handle.parent.span_id) == (handle.context, commit.context.span_id)
        batch = batches[handle.links[-1].context.span_id]
        assert batch.parent is None and batch.kind == handle.kind == SpanKind.CONSUMER
        assert batch.attributes["messaging.consumer.group.name"] == "totals"
    assert handle.attributes["natsoc.subject"] == "order.2.Placed"
    assert handle.attributes["natsoc.sequence"] == 2


@pytest.mark.parametrize("headers", [None, {"traceparent": "00-zz-é-01"}])
async def test_an_event_without_a_sound_context_is_handled_under_its_batch(log, spans, headers):
    position = await log.ingest([Message("order.1.Placed", b"{}", headers)])
    view = Projection("totals", [orders_on(log)[0]], query)
    async with running(view):
        await view.wait(position, timeout=30)
    assert spans("handle")[0].parent in [batch.context for batch in spans("project")]


async def test_a_failure_is_raised_as_it_is_and_marks_its_span(log, spans):
    def refuse(_):
        raise PermissionError("no")

    with pytest.raises(PermissionError):
        await orders_on(log)[1].execute("1", refuse)
    with pytest.raises(Conflict):
        await log.publish("order.1.x", b"", expect=Guard("order.1.>", 7))
    for name, kind in [("execute", "PermissionError"), ("commit", "Conflict")]:
        (failed,) = spans(name)
        assert failed.status.status_code == StatusCode.ERROR
        assert failed.attributes["error.type"] == kind


async def test_baggage_is_not_stored_and_a_callers_own_context_wins(log):
    token = context.attach(baggage.set_baggage("email", "ann@example.org"))
    await log.publish("order.1.x", b"", expect=None)
    await log.publish("order.1.x", b"", expect=None, headers={"traceparent": "mine"})
    context.detach(token)
    first, second = [record.headers async for record in log.replay()]
    assert list(first) == ["traceparent"] and second == {"traceparent": "mine"}


async def test_without_a_provider_no_span_is_opened_and_no_header_stored(
    natsoc_url, natsoc_stream, monkeypatch
):
    monkeypatch.setattr(trace.NoOpTracer, "start_as_current_span", None)
    async with Log(natsoc_stream, subjects=["order.>"]).connect(natsoc_url) as log:
        store, orders = orders_on(log)
        await orders.execute("1", place)
        assert (await store.read("1")).events[0].headers == {}


async def test_an_application_without_opentelemetry_does_not_import_it(natsoc_url, natsoc_stream):
    program = f"""
import asyncio, sys, natsoc
async def main():
    async with natsoc.Log({natsoc_stream!r}, subjects=["order.>"]).connect({natsoc_url!r}) as log:
        await log.publish("order.1", b"", expect=None)
asyncio.run(main())
print([name for name in sys.modules if "opentelemetry" in name])
"""
    assert (await anyio.run_process([sys.executable, "-c", program])).stdout == b"[]\n"


async def test_a_span_has_the_tenant_beside_the_id(log, spans):
    with natsoc.context(tenant="acme"):
        await EventStore(log, "order", Placed, per_tenant=True).read("42")
    (load,) = spans("load")
    assert (load.attributes["natsoc.tenant"], load.attributes["natsoc.aggregate.id"]) == (
        "acme",
        "42",
    )
