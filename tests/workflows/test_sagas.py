"""Projections whose effects are commands, on `LogCheckpoint`."""

import asyncio
import re

import pytest

from natsoc import (
    ANY,
    Behind,
    HistoryLost,
    InvalidInput,
    KvCheckpoint,
    Log,
    LogCheckpoint,
    Position,
    Projection,
    Unsupported,
    atomically,
    context,
)
from natsoc._format.commits import marker_subject
from natsoc._format.keys import make_key
from tests.deployments.support import back_up, restore
from tests.domain.support import on_one_node_and_three, on_three_nodes
from tests.support import PATIENCE, in_state, running, soon, until
from tests.workflows.support import (
    SUBJECTS,
    Boom,
    Counted,
    Paid,
    Shop,
    after,
)


async def work_off(saga):
    async with running(saga):
        await saga.caught_up(PATIENCE)
        await saga.stop()


@on_one_node_and_three
@pytest.mark.parametrize("concurrency", [1, 16])
async def test_a_reset_runs_every_step_again_and_stores_none_twice(shop, concurrency):
    await shop.pay_many(range(40))
    saga = shop.saga(concurrency=concurrency)
    await work_off(saga)
    head = await shop.log.head()
    shop.calls = []
    await saga.reset()
    await work_off(saga)
    assert set(shop.calls) == set(map(str, range(40)))
    assert await shop.awarded() == list(range(40)) and await shop.log.head() == head


async def test_a_repeat_is_recognised_whatever_the_handler_now_does(shop):
    async def elsewhere(event, unit):
        await unit.execute(shop.customers, "other", lambda _: Counted(order="99"))

    async def refuse(event, unit):
        raise Boom

    await shop.pay_many([1])
    await work_off(shop.saga())
    for handle in (elsewhere, refuse):
        saga = shop.saga(handle)
        await saga.reset()
        await work_off(saga)
    assert await shop.awarded() == [1]


async def test_two_sagas_each_store_their_own_step_for_one_event(shop):
    await shop.pay_many([1])
    for name in ("one", "two"):
        await work_off(shop.saga(name=name))
    assert await shop.awarded() == [1, 1]


async def test_it_goes_on_from_a_kv_checkpoint_and_knows_the_keys_that_the_docs_gave(shop):
    async def by_hand(event, _):
        key = f"loyalty:{event.event_id}"
        await atomically(shop.log, lambda unit: shop.award(event, unit), key=key)

    await shop.pay_many([1])
    await work_off(Projection("loyalty", [shop.store], by_hand, checkpoint=KvCheckpoint()))
    await shop.pay_many([2])
    saga = shop.saga()
    await work_off(saga)
    assert shop.calls == ["1", "2"]
    await saga.reset()
    await work_off(saga)
    assert await shop.awarded() == [1, 2]


async def test_a_step_is_caused_by_its_event_and_by_nothing_round_the_worker(shop):
    with context(correlation_id="request", metadata={"user": "ann"}):
        await shop.pay_many([1])
    await shop.pay_many([2])
    with context(correlation_id="start-up", metadata={"by": "main"}):
        await work_off(shop.saga(concurrency=4))
    for id in (1, 2):
        (paid,), (step,) = [(await s.read(id)).events for s in (shop.store, shop.customers.store)]
        correlation = "request" if id == 1 else paid.event_id
        assert (step.causation_id, step.correlation_id) == (paid.event_id, correlation)
        assert step.metadata == {}


async def test_a_step_that_raises_stores_nothing_and_can_be_parked(shop):
    async def handle(event, unit):
        await shop.award(event, unit)
        if event.aggregate_id == "1":
            raise Boom

    last = await shop.pay_many([1, 2])
    saga = shop.saga(handle, concurrency=4, park_after=2)
    async with running(saga):
        (parked,) = await until(saga.parked)
        with pytest.raises(Behind):
            await saga.wait(last, 0)
        await saga.skip(parked.position)
        await saga.wait(last)
    assert await shop.awarded() == [2]


@on_one_node_and_three
async def test_a_step_whose_ack_is_lost_for_good_is_stored_once(open_shop, shop, site, proxy):
    async def handle(event, unit):
        await far.award(event, unit)
        if len(far.calls) == 1:
            sent = proxy.wait_for_request("customer.1.Counted")
            sent.add_done_callback(lambda _: proxy.stall(requests=False))

    async def on_error(error, record, attempt):
        errors.append(type(error).__name__)
        proxy.cut()
        proxy.resume()

    errors = []
    far = await open_shop(target=await site.log(proxy.url, subjects=None, timeout=3))
    await shop.pay_many([1])
    saga = far.saga(handle, on_error=on_error, park_after=1)
    await work_off(saga)
    assert errors[0] == "OutcomeUnknown" and await saga.parked() == []
    assert await shop.awarded() == [1]


async def test_an_event_that_asks_for_no_command_costs_no_request(open_shop, shop, proxy):
    target = await open_shop(proxy.url)
    for id in range(20):
        await shop.place(id, after(60))
    shop.target = target.log
    with proxy.record() as subjects:
        await work_off(shop.saga())
    assert subjects == []


@pytest.fixture
def open_two(site):
    """A shop whose customers are in a stream of their own."""
    name = site.another_stream("T")

    async def open(**target_options):
        log = await site.log(subjects=["order.>", "stock.>"])
        return Shop(log, await site.log(stream=name, subjects=["customer.>"], **target_options))

    return open


async def roll_back(site, name, backup):
    await site.api("STREAM.DELETE", stream=name)
    await restore(site.nc, backup)


@pytest.mark.parametrize("grown", [0, 9], ids=["shorter", "grown again"])
async def test_a_target_restored_behind_the_checkpoint_is_lost_until_a_reset(site, open_two, grown):
    shop = await open_two()
    await shop.pay_many([1])
    await work_off(shop.saga())
    backup = await back_up(site.nc, shop.target.stream)
    await shop.pay_many([2, 3])
    await work_off(shop.saga(concurrency=4))
    await roll_back(site, shop.target.stream, backup)

    shop = await open_two()
    for _ in range(grown):
        await shop.target.publish("customer.x.Counted", b'{"order": "0"}', expect=None)
    for _ in range(2):
        with pytest.raises(HistoryLost, match="restored from a backup.*reset"):
            await soon(shop.saga().run())
    assert (await shop.saga().status()).state == "lost"
    await shop.saga().reset()
    await work_off(shop.saga())
    assert await shop.awarded() == [0] * grown + [1, 2, 3]


async def test_a_reset_to_now_does_not_pass_over_the_steps_that_a_restore_lost(site, open_two):
    shop = await open_two()
    await shop.pay_many([1])
    await work_off(shop.saga(start="now"))
    await shop.saga(start="now").reset()  # Nothing is missing yet.
    backup = await back_up(site.nc, shop.target.stream)
    await shop.pay_many([2, 3])
    await work_off(shop.saga(start="now"))
    await roll_back(site, shop.target.stream, backup)

    shop = await open_two()
    with pytest.raises(InvalidInput, match="would store none") as caught:
        await shop.saga(start="now").reset()
    began = Position.parse(re.search(r'Position.parse\("(.*?)"', str(caught.value))[1])
    await shop.saga(start=began).reset()
    await work_off(shop.saga(start=began))
    assert await shop.awarded() == [2, 3]


@pytest.mark.parametrize("concurrency", [1, 4])
@pytest.mark.parametrize("grown", [0, 9], ids=["shorter", "grown again"])
async def test_a_target_restored_under_a_running_saga_ends_it(site, open_two, grown, concurrency):
    shop = await open_two()
    saga = shop.saga(concurrency=concurrency)
    async with running(saga) as run:
        await saga.wait(await shop.pay_many([1]))
        backup = await back_up(site.nc, shop.target.stream)
        await saga.wait(await shop.pay_many([2]))
        await roll_back(site, shop.target.stream, backup)
        for _ in range(grown):
            await shop.target.publish("customer.x.Counted", b'{"order": "0"}', expect=None)
        await shop.pay_many([3])
        with pytest.raises(HistoryLost, match="restored"):
            await soon(run)
    with pytest.raises(HistoryLost, match="restored"):
        await soon((await open_two()).saga().run())


@on_three_nodes
async def test_a_clusters_target_restored_under_a_running_saga_ends_it(site, open_two):
    shop = await open_two(timeout=3)
    saga = shop.saga()
    async with running(saga) as run:
        await saga.wait(await shop.pay_many([1]))
        backup = await back_up(site.nc, shop.target.stream)
        await saga.wait(await shop.pay_many([2]))
        await roll_back(site, shop.target.stream, backup)
        await shop.pay_many([3])
        with pytest.raises(HistoryLost, match="restored"):
            await soon(run)


async def test_a_last_step_that_was_only_deleted_is_no_loss(site, open_two):
    shop = await open_two()
    await shop.pay_many([1])
    await work_off(shop.saga())
    await site.api("STREAM.PURGE", {"filter": "customer.1.>"}, stream=shop.target.stream)
    await shop.pay_many([2])
    await work_off(shop.saga())
    assert await shop.awarded() == [2]


async def test_a_step_is_kept_under_the_documented_key(shop):
    await shop.pay_many([1])
    await work_off(shop.saga())
    (paid,) = (await shop.store.read(1)).events
    id = make_key(f"loyalty:{paid.event_id}", ">").id
    assert (await shop.log.guard(marker_subject(shop.log.stream, f"key.{id}"))).sequence


async def test_a_target_that_cannot_take_steps_is_refused_at_the_start(site, shop):
    name = site.another_stream("OLD")
    config = {"name": name, "subjects": ["old.>"], "allow_atomic": True, "allow_direct": True}
    await site.api("STREAM.CREATE", config | {"discard": "new"}, stream=name)
    shop.target = await site.log(stream=name, subjects=None)
    with pytest.raises(Unsupported, match="lacks the subject _natsoc"):
        await soon(shop.saga().run())
    shop.target = await site.log(subjects=None, read_only=True)
    with pytest.raises(Unsupported, match="read_only"):
        await soon(shop.saga().run())


async def test_a_target_that_is_not_connected_shows_in_the_status_until_it_is(site, shop):
    late = Shop(Log(site.stream, subjects=SUBJECTS, timeout=PATIENCE))
    shop.target = late.log
    shop.customers = late.customers
    last = await shop.pay_many([1])
    saga = shop.saga()
    async with running(saga):
        assert "is not connected" in str((await in_state(saga, "failing")).error)
        async with late.log.connect(site.urls[0]):
            await saga.wait(last)
            await saga.stop()
            assert await shop.awarded() == [1]


async def test_a_plain_function_as_handler_ends_the_run(shop):
    await shop.store.append(1, [Paid()], expect=ANY)
    with pytest.raises(InvalidInput, match="async def"):
        await soon(shop.saga(lambda event, unit: None).run())


def test_arguments_that_cannot_work_are_refused():
    shop = Shop(Log("S"))
    with pytest.raises(InvalidInput, match="batch_size cannot go"):
        shop.saga(batch_size=5)
    with pytest.raises(InvalidInput, match="clear cannot go"):
        shop.saga(clear=asyncio.sleep)
    with pytest.raises(InvalidInput, match="takes the Log"):
        LogCheckpoint(shop.store)
    for options in ({"lease": 0}, {"bucket": "a.b"}):
        with pytest.raises(InvalidInput):
            LogCheckpoint(shop.log, **options)
