"""A process with a wrong master key stores nothing that the others could not read."""

import asyncio

import pytest

from natsoc import DecodeError
from natsoc._domain.personal.keys import master_check
from tests.domain.support import on_one_node_and_three
from tests.privacy.support import (
    MASTER_KEY,
    NEW_MASTER_KEY,
    bucket_of,
    drop_witness,
    live_keys,
)
from tests.support import soon

WRONG_KEY = bytes(32)


def refused():
    return pytest.raises(DecodeError, match="cannot write.*another master key.*master_keys")


@on_one_node_and_three
async def test_a_writer_with_a_wrong_master_key_is_refused(shop, open_shop, site):
    wrong = await open_shop(masters=[WRONG_KEY])
    await shop.place("o1", "c9", "Elm St")
    for write in (
        lambda: wrong.register("c7", "bob"),
        lambda: wrong.place("o2", "c9", "Oak St"),
    ):
        with refused():
            await write()
    assert await site.count() == 1 and await live_keys(site) == {"c9.order.o1.0"}
    await shop.register("c7", "bob")


async def test_a_wrong_master_key_is_refused_even_after_everyone_was_erased(shop, open_shop):
    await shop.register("c9", "zoe")
    await shop.keyring.erase("c9")
    with refused():
        await (await open_shop(masters=[WRONG_KEY])).register("c7", "bob")


@on_one_node_and_three
async def test_of_first_writers_that_race_only_those_with_one_master_key_succeed(open_shop, site):
    masters = [MASTER_KEY, WRONG_KEY] * 2
    shops = [await open_shop(masters=[master]) for master in masters]
    writes = [(n, f"{n}-{i}") for i in range(5) for n in range(4)]
    outcomes = await asyncio.gather(
        *(shops[n].register(id, "mail") for n, id in writes), return_exceptions=True
    )
    stored = [w for w, o in zip(writes, outcomes, strict=True) if not isinstance(o, DecodeError)]
    (winner,) = {masters[n] for n, _ in stored}
    assert await (await open_shop(masters=[winner])).project() == ["mail"] * 10
    assert len(await live_keys(site)) == 10


async def test_a_first_writer_that_is_overtaken_is_refused(shop, open_shop, site, proxy):
    slow = await open_shop(proxy.url, masters=[WRONG_KEY])
    creating = proxy.wait_for_request(f"STREAM.CREATE.KV_{bucket_of(site)}")
    creating.add_done_callback(lambda _: proxy.stall())  # It has found no keys, and filed none.
    write = asyncio.ensure_future(slow.register("c7", "bob"))
    await soon(creating)
    await shop.register("c9", "zoe")
    proxy.resume()
    with refused():
        await write
    assert await live_keys(site) == {"c9.customer.c9.0"}


async def test_in_a_bucket_of_an_earlier_release_most_keys_decide(shop, open_shop, site):
    """Its very first key has the wrong master key, which that release let pass."""
    await (await open_shop(masters=[WRONG_KEY])).register("stray", "mail")
    await drop_witness(site)
    both = await open_shop(masters=[MASTER_KEY, WRONG_KEY])
    for id in ("c7", "c8"):
        await both.register(id, "mail")
    await drop_witness(site)
    with refused():
        await (await open_shop(masters=[WRONG_KEY])).register("c6", "bob")
    await shop.register("c9", "zoe")


async def test_a_process_that_missed_a_rotation_is_refused(shop, open_shop, monkeypatch):
    monkeypatch.setattr(master_check, "TRUST_SECONDS", 0)
    await shop.register("c9", "zoe")
    await (await open_shop(masters=[NEW_MASTER_KEY, MASTER_KEY])).keyring.rotate()
    with refused():
        await shop.register("c7", "bob")
    await (await open_shop(masters=[NEW_MASTER_KEY])).register("c7", "bob")


async def test_a_busy_writer_seldom_checks_its_master_key(open_shop, proxy, monkeypatch):
    async def requests(id):
        with proxy.record() as seen:
            await shop.register(id, "mail")
        return len([subject for subject in seen if "natsoc-keys" in subject])

    shop = await open_shop(proxy.url)
    monkeypatch.setattr(master_check, "TRUST_SECONDS", 0)
    await requests("first")
    monkeypatch.setattr(master_check, "TRUST_SECONDS", 3600)
    assert await requests("checked") > await requests("trusted")
