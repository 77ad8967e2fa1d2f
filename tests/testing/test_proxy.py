import asyncio
import os
import ssl

import pytest
import trustme

from natsoc.testing import FaultProxy, Server
from tests.support import client, eventually


@pytest.fixture
async def proxy(natsoc_url):
    async with FaultProxy(natsoc_url) as proxy:
        yield proxy


@pytest.fixture
async def behind(proxy):
    async with client(proxy.url) as nc:
        yield nc
        proxy.resume()


@pytest.fixture
async def direct(natsoc_url):
    async with client(natsoc_url) as nc:
        yield nc


async def listen(nc):
    subscription = await nc.subscribe("proxied.>")
    await nc.request("$JS.API.INFO", timeout=10)  # flush() can overtake the subscription
    return subscription


async def received(subscription, count):
    return [(await subscription.next_msg(timeout=10)).data for _ in range(count)]


async def assert_silent(subscription):
    with pytest.raises(TimeoutError):
        await subscription.next_msg(timeout=0.1)


async def reconnected(nc):
    async def check():
        assert nc.stats["reconnects"] == 1
        assert nc.is_connected

    await eventually(check)


async def is_turned_away(proxy):
    reader, writer = await asyncio.open_connection("127.0.0.1", int(proxy.url.rpartition(":")[2]))
    try:
        return await reader.read(4) == b""
    finally:
        writer.close()


async def test_large_payloads_pass_unchanged_and_in_order(behind):
    subscription = await listen(behind)
    payloads = [b"\r\nMSG a 1 2\r\n" + os.urandom(500_000) for _ in range(30)]
    for payload in payloads:
        await behind.publish("proxied.a", payload, headers={"A": "b"})
    assert await received(subscription, 30) == payloads


async def test_only_the_matching_replies_are_dropped(proxy, behind, direct):
    subscription = await listen(behind)
    dropped = proxy.drop_reply(b"lose", count=2)
    await direct.publish("proxied.a", b"1")
    await direct.publish("proxied.a", b"lose 2")
    await direct.publish("proxied.a", b"3", headers={"Please": "lose"})
    await direct.publish("proxied.a", b"lose 4")
    await dropped
    assert await received(subscription, 2) == [b"1", b"lose 4"]


async def test_two_rules_drop_two_requests(proxy, behind, direct):
    subscription = await listen(direct)
    dropped = [proxy.drop_request("proxied.a"), proxy.drop_request("proxied.a")]
    for payload in (b"1", b"2", b"3"):
        await behind.publish("proxied.a", payload)
    await asyncio.gather(*dropped)
    assert await received(subscription, 1) == [b"3"]


async def test_a_cancelled_rule_drops_nothing(proxy, behind):
    subscription = await listen(behind)
    proxy.drop_reply().cancel()
    await behind.publish("proxied.a", b"1")
    assert await received(subscription, 1) == [b"1"]


async def test_a_cut_at_a_request_delivers_only_what_came_before(proxy, behind, direct):
    subscription = await listen(direct)
    proxy.drop_request(b"second", cut=True)
    for payload in (b"first", b"second", b"third"):
        await behind.publish("proxied.a", payload)
    await reconnected(behind)
    await behind.publish("proxied.a", b"fourth")
    assert await received(subscription, 2) == [b"first", b"fourth"]


async def test_a_cut_at_a_reply_comes_after_the_server_has_acted(proxy, behind, direct):
    subscription = await listen(direct)
    await listen(behind)
    dropped = proxy.drop_reply(b"echo", cut=True)
    await behind.publish("proxied.a", b"echo")
    await dropped
    await reconnected(behind)
    assert await received(subscription, 1) == [b"echo"]


async def test_a_stall_holds_requests_until_resumed(proxy, behind, direct):
    subscription = await listen(direct)
    proxy.stall()
    arrived = proxy.wait_for_request(b"held")
    await behind.publish("proxied.a", b"held")
    await arrived
    await assert_silent(subscription)
    proxy.resume()
    assert await received(subscription, 1) == [b"held"]


async def test_a_stall_of_replies_lets_requests_pass(proxy, behind, direct):
    outside, inside = await listen(direct), await listen(behind)
    proxy.stall(requests=False)
    await behind.publish("proxied.a", b"1")
    assert await received(outside, 1) == [b"1"]
    await assert_silent(inside)
    proxy.resume()
    assert await received(inside, 1) == [b"1"]


async def test_held_requests_outlive_their_client_but_not_a_cut(proxy, direct):
    subscription = await listen(direct)
    for payload in (b"cut", b"closed"):
        async with client(proxy.url, allow_reconnect=False) as nc:
            proxy.stall()
            arrived = proxy.wait_for_request(payload)
            await nc.publish("proxied.a", payload)
            await arrived
        if payload == b"cut":
            proxy.cut()
        proxy.resume()
    assert await received(subscription, 1) == [b"closed"]


async def test_a_stall_holds_new_links_too(proxy):
    proxy.stall()
    greeted = asyncio.create_task(is_turned_away(proxy))
    assert not (await asyncio.wait([greeted], timeout=0.1))[0]
    proxy.resume()
    assert await greeted is False


async def test_a_cut_admits_new_links(proxy, behind):
    proxy.cut()
    await reconnected(behind)


async def test_a_refusal_lasts_until_resumed(proxy, behind):
    proxy.refuse()
    assert await is_turned_away(proxy)
    proxy.resume()
    await reconnected(behind)


async def test_a_recording_lists_the_subjects_published_meanwhile(proxy, behind):
    subscription = await listen(behind)
    with proxy.record() as seen:
        await behind.publish("proxied.a")
        await behind.publish("proxied.b", headers={"A": "b"})
        await received(subscription, 2)
    await behind.publish("proxied.c")
    await received(subscription, 1)
    assert seen == ["proxied.a", "proxied.b"]


async def test_links_end_with_the_server_and_work_after_its_restart():
    async with Server(config="authorization { user: ann, password: secret }") as server:
        async with FaultProxy(server.url.replace("//", "//ann:secret@")) as proxy:
            async with client(proxy.url, max_reconnect_attempts=-1) as nc:
                await server.kill()
                assert await is_turned_away(proxy)
                await server.restart()
                await reconnected(nc)


async def test_tls_passes_through(tmp_path):
    authority = trustme.CA()
    pem = tmp_path / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    context = ssl.create_default_context()
    authority.configure_trust(context)
    async with Server(config=f'tls {{ cert_file: "{pem}", key_file: "{pem}" }}') as server:
        async with FaultProxy(server.url) as proxy, client(proxy.url, tls=context) as nc:
            subscription = await listen(nc)
            await nc.publish("proxied.a", b"1")
            assert await received(subscription, 1) == [b"1"]


@pytest.mark.parametrize("steps", range(8))
async def test_leaving_ends_links_that_are_still_opening(natsoc_url, steps):
    tasks = asyncio.all_tasks()
    async with FaultProxy(natsoc_url) as proxy:
        never = proxy.drop_reply(b"never")
        proxy.stall()
        port = int(proxy.url.rpartition(":")[2])
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for _ in range(steps):
            await asyncio.sleep(0)
    assert await reader.read() == b""
    writer.close()
    assert never.cancelled()
    assert asyncio.all_tasks() == tasks


async def test_a_count_below_one_is_refused(proxy):
    with pytest.raises(ValueError, match="at least 1"):
        proxy.drop_reply(count=0)
