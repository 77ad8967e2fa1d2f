"""The projections of one log that have caught up share one consumer."""

import pytest

from natsoc import Log, Message, Projection, running
from natsoc._log.read import whole_tail
from tests.projections.support import Gate, on, on_three
from tests.support import PATIENCE, api, until

pytestmark = pytest.mark.natsoc(timeout=PATIENCE)
on_one_node_and_three = on("memory", on_three("memory"))


def listing(model, hook=None):
    async def handle(event, _):
        await hook(event.data.n, None) if hook else None
        numbers.append(event.data.n)

    numbers = []
    return Projection("list", [model.store], handle), numbers


async def consumers(model, nc):
    return (await api(nc, f"CONSUMER.NAMES.{model.log.stream}"))["consumers"] or []


@on_one_node_and_three
async def test_many_have_one_consumer_which_outlasts_any_of_them(model, nc):
    views, lists = zip(*(listing(model) for _ in range(6)), strict=True)
    await model.write(1)
    async with running(*views):
        await until(lambda: consumers(model, nc))
        await model.write(2)
        await until(lambda: all(numbers == [1, 2] for numbers in lists))
        assert len(await consumers(model, nc)) == 1
        await views[0].stop()
        await model.write(3)
        await until(lambda: all(numbers == [1, 2, 3] for numbers in lists[1:]))
        assert len(await consumers(model, nc)) == 1


@on_one_node_and_three
async def test_a_slow_one_holds_up_no_other_and_misses_nothing(model, monkeypatch):
    monkeypatch.setattr(whole_tail, "BUFFER_BYTES", 2000)
    gate = Gate(0)
    slow, behind = listing(model, gate)
    quick, ahead = listing(model)
    async with running(slow, quick):
        for start in range(0, 300, 30):
            messages = [
                Message("test.a.Counted", b'{"n": %d}' % n) for n in range(start, start + 30)
            ]
            last = await model.log.ingest(messages)
            await quick.wait(last, PATIENCE)
        assert behind == []
        gate.open.set()
        await slow.wait(last, PATIENCE)
    assert behind == ahead == list(range(300))


async def test_idle_ones_ask_no_more_than_a_single_one(model, proxied):
    async with proxied() as (proxy, log):
        views = [await model.running(log=log, name=f"view{n}") for n in range(6)]
        last = await model.write(1)
        for view in views:
            await view.wait(last, PATIENCE)

        def pulls():
            return sum("MSG.NEXT" in subject for subject in asked)

        with proxy.record() as asked:
            await until(lambda: pulls() >= 1)
        with proxy.record() as asked:
            await until(lambda: pulls() >= 1)
    assert len(asked) <= 4, asked


async def test_each_event_after_a_gap_arrives_with_no_further_message(model, nc, url):
    name = f"{model.log.stream}_COPY"
    mirror = {"name": model.log.stream, "filter_subject": "test.>"}
    await api(nc, f"STREAM.CREATE.{name}", {"name": name, "allow_direct": True, "mirror": mirror})
    try:
        async with Log(name, read_only=True).connect(url) as log:
            await model.running(log=log, allow_gaps=True)
            for n in range(4):
                await model.log.publish("other.raw", b"", expect=None)
                await model.write(n)
                await until(lambda n=n: n in model.calls)
            await model.close()
    finally:
        await api(nc, f"STREAM.DELETE.{name}")
