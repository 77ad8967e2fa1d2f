"""An erasure that is cut short, and one that races everything else."""

import asyncio
import itertools
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from natsoc import ANY, Conflict, OutcomeUnknown, Unavailable
from tests.domain.support import on_one_node_and_three, on_three_nodes
from tests.privacy.support import (
    MASTER_KEY,
    NEW_MASTER_KEY,
    Registered,
    bucket_of,
    entries,
    live_keys,
    values,
)
from tests.support import soon

STEPS = {
    "listing the keys": "subjects_filter",
    "reading a history": '"order.o1.>"',
    "storing Erased": "PUB order.o1.Erased",
    "destroying a key": "PUB $KV.{bucket}.c9.order.o1.0",
}


@pytest.mark.long
@on_one_node_and_three
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("arrives", [False, True], ids=["before", "after"])
async def test_an_erasure_that_is_killed_at_any_step_is_finished_by_a_repeat(
    shop, other, site, proxy, step, arrives
):
    await shop.register("c9", "zoe")
    await shop.place("o1", "c9", "Elm St")
    await other.place("o1", "c7", "Oak St")
    request = STEPS[step].format(bucket=bucket_of(site))
    reached = proxy.wait_for_request(request) if arrives else proxy.drop_request(request)
    arguments = "-m", "tests.privacy.eraser", proxy.url, site.stream, "c9"
    eraser = await asyncio.create_subprocess_exec(
        sys.executable, *arguments, cwd=Path(__file__).parents[2]
    )
    try:
        await soon(reached)
        proxy.stall()
    finally:
        eraser.kill()
        await eraser.wait()

    # Whatever it had done, a write now is either erased by the repeat, or would have been kept.
    await other.place("o1", "c9", "Ash St")
    assert (await shop.order("o1"))[-1] == "Ash St"
    position = await shop.keyring.erase("c9")
    assert position == await shop.log.head()
    await other.place("o1", "c9", "Fir St")

    state = await shop.order("o1")
    assert [value for value in state if value not in (None, "Erased")] == ["Oak St", "Fir St"]
    assert await other.order("o1", until=2) == (None, "Oak St")
    assert await other.customer("c9") == ("", "Erased")
    assert await live_keys(site) == {"c7.order.o1.0", f"c9.order.o1.{state.count('Erased')}"}


async def test_a_repeat_destroys_the_key_that_was_left_and_stores_no_second_event(
    open_shop, other, site, proxy
):
    shop = await open_shop(proxy.url, timeout=3)
    await other.register("c9", "zoe")
    proxy.drop_request(f"PUB $KV.{bucket_of(site)}", count=1000)
    with pytest.raises(Unavailable) as failure:
        await shop.keyring.erase("c9")
    assert "call erase again" in failure.value.__notes__[0]
    assert await other.keyring.erase("c9") == await other.log.head()
    assert await other.customer("c9") == ("", "Erased") and not await live_keys(site)


@on_one_node_and_three
async def test_a_write_that_chose_its_key_before_an_erasure_goes_under_the_next(
    shop, open_shop, proxy
):
    late = await open_shop(proxy.url)
    await late.register("c9", "old")
    proxy.stall(replies=False)
    sent = proxy.wait_for_request("Registered")
    writing = asyncio.create_task(late.register("c9", "new"))
    await soon(sent)
    await shop.keyring.erase("c9")
    proxy.resume()
    assert (await writing).state == await shop.customer("c9") == ("", "Erased", "new")


@on_one_node_and_three
async def test_a_first_write_whose_key_an_erasure_has_seen_is_kept(shop, open_shop, proxy, site):
    late = await open_shop(proxy.url)
    with_key = proxy.drop_request("PUB customer.c9.Registered", count=10**6)
    sent = proxy.wait_for_request("PUB customer.c9.Registered")
    writing = asyncio.create_task(late.register("c9", "zoe"))
    await soon(sent)
    assert await live_keys(site) and await shop.keyring.erase("c9") is None
    with_key.cancel()
    proxy.cut()
    await writing
    assert await shop.customer("c9") == ("zoe",)


@on_one_node_and_three
async def test_a_rotation_that_has_read_a_key_does_not_bring_it_back(shop, open_shop, proxy, site):
    await shop.register("c9", "zoe")
    rotating = await open_shop(proxy.url, [NEW_MASTER_KEY, MASTER_KEY])
    sent = proxy.wait_for_request("PUB $KV.")
    rotating.keyring._masters.wrap = hold_requests(proxy, rotating.keyring._masters.wrap)
    rotation = asyncio.create_task(rotating.keyring.rotate())
    await soon(sent)
    await shop.keyring.erase("c9")
    proxy.resume()
    assert await rotation == 0 and await entries(site) == {"c9.customer.c9.0": None}


def hold_requests(proxy, function):
    def holding(*arguments):
        proxy.stall(replies=False)
        return function(*arguments)

    return holding


@on_one_node_and_three
async def test_writers_that_race_for_a_new_key_agree_on_one(open_shop, site):
    shops = [await open_shop() for _ in range(4)]
    for id in range(10):
        await asyncio.gather(*(shop.register(id, "zoe") for shop in shops))
    cold = await open_shop()
    assert [await cold.customer(id) for id in range(10)] == [("zoe",) * 4] * 10
    assert len(await entries(site)) == 10


async def race_erasures(open_shop, site, rounds, disturb=None):
    """Each value is the tick at which its write began."""
    ticks = itertools.count(1)
    erasures = []
    written = {}
    done = False
    both = [MASTER_KEY, NEW_MASTER_KEY]
    faults = (Conflict, Unavailable, OutcomeUnknown) if disturb else (Conflict,)

    def must_be_gone(value, by):
        return any(written.get(value, by) < began and ended < by for began, ended in erasures)

    async def write(shop, by_append):
        while not done:
            value = str(next(ticks))
            store = shop.customers.store
            with suppress(*faults):
                if by_append:
                    await store.append("c9", [Registered(email=value)], expect=ANY)
                else:
                    await shop.register("c9", value)
                written[value] = next(ticks)
            await asyncio.sleep(0.005)

    async def read(shop):
        while not done:
            began = next(ticks)
            with suppress(*faults):
                state = await shop.customer("c9")
                older = values(await shop.customers.store.read("c9", until=len(state) // 2))
                # A leader that is being replaced may answer for a moment, as for any read.
                assert disturb or not [v for v in (*state, *older) if must_be_gone(v, began)]

    async def rotate(one, another):
        while not done:
            for shop in (one, another):
                with suppress(*faults):
                    await shop.keyring.rotate()

    async def erase(shop):
        for round in range(rounds):
            count = len(written)
            while len(written) < count + 2:
                await asyncio.sleep(0.001)
            began = next(ticks)
            while True:
                with suppress(*faults):
                    await asyncio.gather(
                        shop.keyring.erase("c9"), *([disturb(round)] if disturb else [])
                    )
                    break
            erasures.append((began, next(ticks)))

    shops = [await open_shop(masters=both[:: 1 if n % 2 else -1]) for n in range(7)]
    async with asyncio.TaskGroup() as tasks:
        for work in (write(shops[0], True), write(shops[1], False), read(shops[2])):
            tasks.create_task(work)
        tasks.create_task(rotate(*shops[3:5]))
        await asyncio.wait([tasks.create_task(erase(shop)) for shop in shops[5:]])
        done = True
    last = str(next(ticks))
    await shops[1].register("c9", last)

    cold = await open_shop(masters=both)
    end = next(ticks)
    state = await cold.customer("c9")
    since = len(state) - state[::-1].index("Erased")
    assert set(state[:since]) == {"", "Erased"} and all(state[since:]) and last in state
    assert not [value for value in state if must_be_gone(value, end)]
    ended = max(ended for _, ended in erasures)
    assert {value for value in written if int(value) > ended} <= set(state)
    assert set(await cold.customer("c9", until=since - 1)) <= {"", "Erased"}
    assert await live_keys(site) == {f"c9.customer.c9.{state.count('Erased')}"}


@pytest.mark.long
@on_one_node_and_three
async def test_erasures_race_writes_loads_rotations_and_each_other(open_shop, site):
    await race_erasures(open_shop, site, rounds=8)


@pytest.mark.long
@on_three_nodes
async def test_erasures_race_changes_of_leader(open_shop, site):
    disturbed = set()

    async def step_down(round):
        if round not in disturbed:
            disturbed.add(round)
            stream = (site.stream, f"KV_{bucket_of(site)}")[round % 2]
            await site.api("STREAM.LEADER.STEPDOWN", stream=stream, check=False)

    await race_erasures(open_shop, site, rounds=4, disturb=step_down)


async def test_a_load_that_joins_one_waiting_for_its_keys_keeps_its_own_timeout(
    shop, open_shop, site, proxy
):
    await shop.register("c9", "zoe")
    cold = await open_shop(proxy.url, timeout=3)
    proxy.drop_request(f"MSG.GET.KV_{bucket_of(site)}", count=10**9)
    resent = proxy.drop_request('"customer.c9.>"', count=2)
    first = asyncio.create_task(cold.customer("c9"))
    await soon(resent)
    second = asyncio.create_task(cold.customer("c9"))
    with pytest.raises(Unavailable):
        await first
    assert not second.done()
    with pytest.raises(Unavailable):
        await second
