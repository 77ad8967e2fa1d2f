import asyncio
import logging

import pytest

from natsoc import Conflict, Guard, Log, OutcomeUnknown, Projection
from tests.otel.support import Placed, orders_on, place
from tests.support import as_rival, running, until


def counts(measured):
    return {name: point.value for name, point in measured().items()}


async def test_writes_that_go_well_count_nothing(log, measured):
    await orders_on(log)[1].execute("1", place)
    assert counts(measured) == {}


async def test_a_command_that_loses_a_race_counts_and_logs_its_retry(log, measured, caplog):
    caplog.set_level(logging.DEBUG, "natsoc")
    store, orders = orders_on(log)

    async def decide(count):
        if count == 0:
            await as_rival(store.append("1", [Placed()], expect=0))
        return [Placed()]

    assert (await orders.execute("1", decide)).version == 2
    assert counts(measured) == {"natsoc.conflicts": 1, "natsoc.retries": 1}
    assert measured()["natsoc.retries"].attributes["messaging.destination.name"] == log.stream
    assert any(r.name == "natsoc" and "order.1.>" in r.message for r in caplog.records)


async def test_a_stale_guard_is_a_conflict(log, measured):
    with pytest.raises(Conflict):
        await log.publish("order.1.x", b"", expect=Guard("order.1.>", 7))
    assert counts(measured) == {"natsoc.conflicts": 1}


async def test_a_write_that_is_sent_again_is_counted_and_logged(log, proxy, measured, caplog):
    caplog.set_level(logging.INFO, "natsoc")
    proxy.drop_request(b"order.1.x", cut=True)
    await log.publish("order.1.x", b"", expect=Guard("order.1.>", 0))
    assert counts(measured)["natsoc.retries"] >= 1
    assert any(r.name == "natsoc" and "retrying" in r.message for r in caplog.records)


async def test_an_unknown_outcome_is_counted_without_any_tracer(measured, proxy, natsoc_stream):
    async with Log(natsoc_stream, subjects=["order.>"], timeout=2).connect(proxy.url) as log:
        proxy.stall(requests=False)
        with pytest.raises(OutcomeUnknown):
            await log.publish("order.1.x", b"", expect=None)
        proxy.resume()
    assert counts(measured)["natsoc.unknown_outcomes"] == 1


async def test_lag_grows_while_a_handler_fails(log, measured):
    def lag_is(messages):
        point = measured().get("natsoc.projection.lag")
        assert not point or point.attributes["messaging.consumer.group.name"] == "totals"
        return point and point.value == messages

    async def handle(event, _):
        if failing:
            raise RuntimeError

    failing = True
    store, orders = orders_on(log)
    async with running(Projection("totals", [store], handle)):
        await orders.execute("1", place)
        await until(lambda: lag_is(1))
        await orders.execute("2", place)
        await until(lambda: lag_is(2))
        failing = False
        await until(lambda: lag_is(0))


async def test_the_lag_in_time_and_the_parked_count_are_gauges(log, measured):
    def value(name):
        point = measured().get(f"natsoc.projection.{name}")
        return point and point.value

    async def handle(event, _):
        if event.aggregate_id == "1":
            raise RuntimeError
        await release.wait()

    release = asyncio.Event()
    store, orders = orders_on(log)
    view = Projection("totals", [store], handle, park_after=1, concurrency=2)
    async with running(view):
        parked = await orders.execute("1", place)
        await orders.execute("2", place)
        await until(lambda: value("parked") == 1 and value("lag") == 1 and value("lag_time") > 0.5)
        release.set()
        await view.skip(parked.position)
        await until(lambda: [value(name) for name in ("parked", "lag", "lag_time")] == [0, 0, 0])


async def test_a_worker_that_has_stopped_exports_no_lag(log, measured):
    async def handle(event, _):
        raise RuntimeError

    store, orders = orders_on(log)
    await orders.execute("1", place)
    view = Projection("totals", [store], handle)
    async with running(view):
        await until(lambda: "natsoc.projection.lag" in measured())
        await view.stop()
    assert not [name for name in measured() if name.startswith("natsoc.projection.")]
