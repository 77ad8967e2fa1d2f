import asyncio
import warnings
from pathlib import Path

import anyio
import nats
import pytest
from nats.aio.client import RawCredentials

from natsoc import Guard, InvalidInput, Log, Message, Rejected, Unavailable, Unsupported
from natsoc.testing import FaultProxy
from tests.log.support import (
    SUBJECTS,
    commit,
    everywhere,
    once,
    one_and_three,
    put,
    read,
    sequences,
    take,
)
from tests.releases import release
from tests.support import eventually, soon, until


@one_and_three
async def test_a_missing_stream_is_created_fit_for_an_event_store(site):
    log = site.new_log()
    assert not await site.exists()
    async with log.connect(site.url) as connected:
        assert connected is log
    config = (await site.info())["config"]
    assert config["subjects"] == [*SUBJECTS, f"_natsoc.{site.stream}.>"]
    expected = {
        "storage": "file",
        "retention": "limits",
        "discard": "new",
        "num_replicas": site.replicas,
        "allow_atomic": True,
        "allow_direct": True,
        "max_age": 0,
        "max_msgs": -1,
        "max_bytes": -1,
        "max_msgs_per_subject": -1,
        "deny_delete": False,
        "deny_purge": False,
    }
    assert {name: config[name] for name in expected} == expected


@once
async def test_config_overrides_the_settings_of_a_new_stream_only(site):
    await site.log(config={"deny_purge": True, "metadata": {"team": "orders"}})
    before = (await site.info())["config"]
    assert before["deny_purge"] and before["metadata"]["team"] == "orders"
    await site.log(subjects=["order.1.>"], config={"description": "later"})
    await site.log(subjects=None)
    assert (await site.info())["config"] == before


@one_and_three
async def test_logs_that_race_to_create_a_stream_all_adopt_the_winners(site):
    logs = await asyncio.gather(*(site.log(url) for url in site.urls * 2))
    assert len({str(await log.head()) for log in logs}) == 1


@once
async def test_a_lost_answer_to_the_creation_is_no_failure(site, proxy):
    lost = proxy.drop_reply("stream_create_response", cut=True)
    await put(await site.log(proxy.url), "order.1")
    assert lost.done()


@everywhere
async def test_a_stream_that_does_not_exist_is_named_and_not_created(site):
    for options in ({"subjects": None}, {"read_only": True}):
        with pytest.raises(Unsupported, match=f"{site.stream} does not exist"):
            await site.log(**options)
    assert not await site.exists()


@once
async def test_the_servers_refusal_to_create_a_stream_gives_its_reason(site):
    with pytest.raises(Rejected, match="max_agee"):
        await site.log(config={"max_agee": 1})
    await site.create(name=site.other_stream())
    with pytest.raises(Rejected, match="overlap.*other subjects") as caught:
        await site.log()
    assert caught.value.code == 10065


@once
async def test_a_stream_whose_folder_cannot_be_made_is_tried_again_but_not_for_ever(site):
    site = await site.elsewhere()
    obstacle = site.server.store / "jetstream"
    obstacle.rename(obstacle.with_name("aside"))
    obstacle.touch()
    with pytest.raises(Rejected) as caught:
        await site.log()
    assert caught.value.code == 10049

    proxy = await site.proxy()
    connecting = asyncio.create_task(site.log(proxy.url))
    for _ in range(2):
        await soon(proxy.wait_for_request("STREAM.CREATE"))
    obstacle.unlink()
    await put(await connecting, "order.1")
    assert await site.count() == 1


@once
@pytest.mark.parametrize("name", ["zoë-日本", 'a"b', "100%s", "a<&=$"])
async def test_any_name_that_the_server_takes_is_a_stream_name(site, proxy, name):
    log = await site.log(proxy.url, stream=site.other_stream(name), timeout=10)
    async with log.follow() as feed:
        pulled = proxy.wait_for_request("MSG.NEXT")
        reading = asyncio.create_task(take(feed, 3))
        await soon(pulled)
        await put(log, "order.1")
        await commit(log, "order.2", "order.3", key="k")
        assert await reading == await read(log.replay())


@once
@pytest.mark.parametrize(
    ("settings", "cure"),
    [
        ({"allow_atomic": False}, "nats stream edit"),
        ({"allow_direct": False}, "--allow-direct"),
        ({"retention": "workqueue"}, "limits"),
        ({"retention": "interest"}, "limits"),
        ({"no_ack": True}, "--ack"),
        ({"subject_transform": {"src": "order.>", "dest": "other.>"}}, "nats stream edit"),
        ({"allow_msg_counter": True}, "new stream"),
        ({"persist_mode": "async", "allow_atomic": False}, "new stream"),
        ({"subjects": ["order.*", "stock.>"]}, "--subjects"),
        ({"allow_atomic": False, "allow_direct": False, "no_ack": True}, "nats stream edit"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
async def test_every_setting_that_cannot_work_is_named_with_its_cure(site, settings, cure):
    with pytest.raises(Unsupported):
        await site.log(config=settings)
    assert not await site.exists()
    await site.create(**settings)
    before = (await site.info())["config"]
    with pytest.raises(Unsupported, match=cure) as caught:
        await site.log()
    assert all(name in str(caught.value) for name in [site.stream, *settings])
    assert (await site.info())["config"] == before


LOSSES = [
    {"max_age": 3600 * 10**9},
    {"max_msgs": 1000, "discard": "old"},
    {"max_bytes": 10**6, "discard": "old"},
    {"max_msgs_per_subject": 10},
    {"storage": "memory"},
]


@once
@pytest.mark.parametrize("settings", LOSSES, ids="+".join)
async def test_a_setting_that_loses_history_is_refused_unless_the_log_names_it_or_only_reads(
    site, settings
):
    await site.create(**settings)
    problem = f"{site.stream} has {next(iter(settings))}"
    harmless = {"max_age": 0, "max_bytes": 10**6, "max_msgs_per_subject": -1, "storage": "file"}
    for config in (None, harmless):
        with pytest.raises(Unsupported, match=f"{problem}.* in the Log's config"):
            await site.log(config=config)
    with pytest.warns(UserWarning, match=problem):
        await put(await site.log(config=settings), "order.1")
    with pytest.warns(UserWarning, match=problem):
        assert (await (await site.log(read_only=True)).head()).sequence == 1


@once
@pytest.mark.parametrize(
    "settings", [{"allow_rollup_hdrs": True}, {"allow_msg_ttl": True}], ids="+".join
)
async def test_a_setting_that_only_risks_history_is_a_warning(site, settings):
    await site.create(**settings)
    with pytest.warns(UserWarning, match=f"{site.stream} has {next(iter(settings))}"):
        log = await site.log()
    await put(log, "order.1")


@once
async def test_a_warning_points_at_the_callers_line(site):
    await site.create(allow_rollup_hdrs=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        async with site.new_log().connect(site.nc):
            pass
    assert [warning.filename for warning in caught] == [__file__]


@once
async def test_a_stream_with_fewer_replicas_than_were_asked_for_is_a_warning(site):
    await site.create()
    with pytest.warns(UserWarning, match="replicas"):
        await site.log(replicas=3)


@once
@pytest.mark.parametrize("wish", [{"max_bytes": 2**20}, {"deny_purge": True}], ids=str)
async def test_config_that_an_existing_stream_lacks_is_a_warning(site, wish):
    had = {"max_msgs": 9, "max_msg_size": 0, "deny_delete": False, "compression": "s2"}
    await site.log(config=had)
    await site.log(config=had)
    with pytest.warns(
        UserWarning, match=f"has {next(iter(wish))} .* only when a stream is created"
    ):
        await site.log(config=had | wish)


@once
@pytest.mark.parametrize("version", ["2.10.26", "2.11.11", "2.12.8"])
async def test_a_release_that_can_accept_a_stale_guard_is_refused(site, version):
    old = await site.elsewhere(binary=release(version))
    needed = r"2\.12\.14\+, 2\.14\.4\+"
    with pytest.raises(Unsupported, match=needed) as caught:
        await old.log()
    assert ("2.10" if version == "2.10.26" else version) in str(caught.value)
    assert not await old.exists()

    await old.api(f"STREAM.CREATE.{old.stream}", {"name": old.stream, "subjects": SUBJECTS})
    with pytest.raises(Unsupported, match=needed):
        await old.log()
    assert await old.exists()


@once
async def test_the_oldest_release_of_the_2_14_line_that_is_safe_is_accepted(site):
    log = await (await site.elsewhere(binary=release("2.14.4"))).log()
    assert (await commit(log, "order.1", "order.2")).position.sequence == 2


async def assert_takes_no_writes(log):
    for call in (
        lambda: put(log, "order.9"),
        lambda: commit(log, "order.9", "order.9", key="k"),
        lambda: log.ingest([Message("order.9", b"")]),
    ):
        with pytest.raises(Unsupported, match="read_only"):
            await call()


async def test_a_read_only_log_reads_and_takes_no_writes(site, log):
    await put(log, "order.1")
    await site.update(sealed=True, allow_atomic=False)
    with pytest.raises(Unsupported, match="read_only=True"):
        await site.log()
    reader = await site.log(read_only=True)
    assert await sequences(reader.replay()) == [1]
    await commit(reader, guards=[await reader.guard("order.1")])
    await assert_takes_no_writes(reader)


@everywhere
async def test_a_mirror_is_admitted_read_only_and_shows_no_markers(site, log):
    await commit(log, "order.1", "order.2", key="k")
    name = site.other_stream()
    await site.create(name=name, subjects=None, allow_atomic=False, mirror={"name": site.stream})
    with pytest.raises(Unsupported, match="read_only=True"):
        await site.log(stream=name, subjects=None)
    mirror = await site.log(stream=name, subjects=None, read_only=True)
    async with mirror.follow() as feed:
        assert [record.sequence for record in await take(feed, 2)] == [2, 3]
    assert await sequences(mirror.replay()) == [2, 3]
    await assert_takes_no_writes(mirror)


async def test_a_filtered_mirror_that_answers_reads_hides_nothing(site, log):
    await log.ingest(Message(f"order.{n % 2}", b"") for n in range(20))
    name = site.other_stream()
    mirror = {"name": site.stream, "filter_subject": "order.1"}
    await site.create(
        name=name, subjects=None, allow_atomic=False, mirror=mirror, mirror_direct=True
    )

    async def mirror_answers():
        reply = await site.nc.request(f"$JS.API.DIRECT.GET.{site.stream}", b'{"seq":2}', 10)
        assert reply.headers.get("Nats-Stream") == name

    await eventually(mirror_answers)
    for _ in range(10):
        assert await sequences(log.replay()) == list(range(1, 21))
        assert await sequences(log.replay("order.0")) == list(range(1, 21, 2))


async def test_a_domain_reaches_the_hub_through_a_leaf_node(site):
    hub = await site.elsewhere(config="jetstream { domain: hub }", leafnodes=True)
    remotes = f'leafnodes {{ remotes: [{{ url: "{hub.server.leafnode_url}" }}] }}'
    leaf = await site.elsewhere(config=f"jetstream {{ domain: leaf }}\n{remotes}")
    proxy = await leaf.proxy()
    log = await leaf.log(proxy.url, domain="hub")
    with proxy.record() as seen:
        async with log.follow() as feed:
            pulled = proxy.wait_for_request("MSG.NEXT")
            reading = asyncio.create_task(take(feed, 3))
            await soon(pulled)
            await log.publish("order.1", b"", expect=Guard("order.1", 0))
            await commit(log, "order.2", "order.3")
            assert await reading == await read(log.replay())
    assert all(s.startswith(("order.", "$JS.hub.API.")) for s in seen)
    assert await hub.count() == 3 and not await leaf.exists()


@once
async def test_a_domain_that_does_not_answer_is_named(site):
    with pytest.raises(Unavailable, match="nowhere"):
        await site.log(site.nc, domain="nowhere", timeout=0.2)


@once
async def test_the_hint_about_the_domain_outlasts_later_attempts_that_got_no_answer(site):
    proxy = await site.proxy()
    nc = await site.client(proxy.url)
    connecting = asyncio.create_task(site.log(nc, domain="nowhere", timeout=2))
    with proxy.record() as seen:
        await until(lambda: len(seen) > len(set(seen)) + 1)
    proxy.drop_reply(count=10_000)
    with pytest.raises(Unavailable, match="the domain right"):
        await connecting


async def test_a_borrowed_client_is_left_as_it_was_and_its_other_users_notice_nothing(site):
    nc, heard = await site.client(), []

    async def hear(message):
        heard.append((message.data, message.headers))

    await nc.subscribe("chat", cb=hear)
    await nc.jetstream().account_info()
    before = set(vars(nc)), dict(nc.options), set(nc._subs), asyncio.all_tasks()
    first, second = site.new_log().connect(nc), site.new_log().connect(nc)
    await put(await first.__aenter__(), "order.1")
    survivor = await second.__aenter__()
    await nc.publish("chat", b"during", headers={"A": "b"})
    assert (await nc.jetstream().publish("order.2")).seq == 2
    await first.__aexit__(None, None, None)
    assert await sequences(survivor.replay()) == [1, 2]
    await second.__aexit__(None, None, None)
    await nc.publish("chat", b"after")
    await until(lambda: len(heard) == 2)
    assert heard == [(b"during", {"A": "b"}), (b"after", None)]
    assert (set(vars(nc)), dict(nc.options), set(nc._subs), asyncio.all_tasks()) == before


async def test_an_owned_connection_is_closed_however_the_block_ends(site):
    log, closed, before = site.new_log(), [], asyncio.all_tasks()

    async def note():
        closed.append(True)

    async with log.connect(site.url, closed_cb=note):
        await put(log, "order.1")
    with pytest.raises(ZeroDivisionError):
        async with log.connect(f"{site.url},{site.url}", closed_cb=note):
            raise ZeroDivisionError
    with anyio.CancelScope() as scope:
        async with log.connect([site.url], closed_cb=note):
            assert await sequences(log.replay()) == [1]
            scope.cancel()
            await anyio.sleep_forever()
    assert len(closed) == 3
    await until(lambda: asyncio.all_tasks() == before)


@once
async def test_connect_can_be_entered_in_one_task_and_left_in_another(site):
    connection = site.new_log().connect(site.url)
    log = await asyncio.create_task(connection.__aenter__())
    await put(log, "order.1")
    await asyncio.create_task(connection.__aexit__(None, None, None))
    with pytest.raises(Unavailable, match="not connected"):
        await log.head()


@once
async def test_a_log_that_is_connected_cannot_be_connected_again(site, log):
    with pytest.raises(InvalidInput, match="already connected"):
        await site.enter(log.connect(site.url))
    await put(log, "order.1")


async def test_a_log_that_is_not_connected_says_so():
    log = Log("ORDERS", subjects=SUBJECTS)
    for call in (
        lambda: put(log, "order.1"),
        lambda: commit(log, "order.1"),
        lambda: read(log.replay()),
        lambda: log.follow().__aenter__(),
        lambda: log.guard("order.1"),
        lambda: log.ingest([]),
        log.head,
    ):
        with pytest.raises(Unavailable, match="ORDERS is not connected"):
            await call()


async def test_calls_on_a_client_that_its_owner_closed_fail_at_once(site):
    nc = await site.client()
    log = await site.log(nc, timeout=3600)
    await put(log, "order.1", "order.2")
    replay = log.replay()
    await nc.drain()
    for call in (put(log, "order.1"), commit(log, "order.1", "order.2"), read(replay), log.head()):
        with pytest.raises(Unavailable, match="closed"):
            await soon(call)
    with pytest.raises(Unavailable, match="not connected"):
        await site.log(nc)


@once
async def test_a_server_that_cannot_be_reached_is_named_without_the_password(site, proxy):
    log = site.new_log(timeout=0.2)
    url = proxy.url.replace("//", "//user:hunter2@")
    for fault in (proxy.stall, proxy.refuse):
        fault()
        with pytest.raises(Unavailable, match=proxy.url.rpartition(":")[2]) as caught:
            await soon(site.enter(log.connect(url)))
        assert "hunter2" not in str(caught.value)
    proxy.resume()
    await eventually(lambda: site.enter(log.connect(proxy.url)), Unavailable)


@once
async def test_what_is_neither_a_client_nor_a_url_is_refused(site):
    for target in (None, 4222, "", [], [7], site.nc.jetstream()):
        with pytest.raises(InvalidInput):
            await site.enter(site.new_log().connect(target))
    with pytest.raises(InvalidInput, match="options"):
        await site.enter(site.new_log().connect(site.nc, name="mine"))
    with pytest.raises(InvalidInput, match="nmae"):
        await site.enter(site.new_log().connect(site.url, nmae="mine"))
    with pytest.raises(Unavailable, match="not connected"):
        await site.enter(site.new_log().connect(nats.NATS()))


@once
@pytest.mark.parametrize("fault", ["cut", "refuse"])
async def test_an_owned_connection_leaves_no_task_if_it_is_closed_as_it_reconnects(
    site, log, fault
):
    before = asyncio.all_tasks()
    for steps in range(0, 30, 2):
        async with FaultProxy(site.url) as proxy:
            async with site.new_log().connect(proxy.url, reconnect_time_wait=0.001):
                getattr(proxy, fault)()
                for _ in range(steps):
                    await asyncio.sleep(0 if steps < 20 else 0.0005)

    async def all_ended():
        assert [task.get_coro() for task in asyncio.all_tasks() - before] == []

    await eventually(all_ended)


@once
@pytest.mark.parametrize("form", [str, Path, RawCredentials, lambda path: f"{path}.absent"])
async def test_credentials_without_a_jwt_are_refused_instead_of_hanging(site, tmp_path, form):
    (tmp_path / "user.creds").write_text("-----BEGIN USER NKEY SEED-----\nSU\n")
    with pytest.raises(InvalidInput, match="credentials"):
        async with site.new_log().connect(
            site.url, user_credentials=form(str(tmp_path / "user.creds"))
        ):
            pass
