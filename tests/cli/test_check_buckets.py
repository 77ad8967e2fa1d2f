"""`natsoc check` on what stands beside a stream: its buckets, and its servers' syncing."""

import re
import shlex
import sys

import pytest

from natsoc import Log
from natsoc.testing import Cluster, Server
from tests.changes import change
from tests.support import api, client

PURPOSES = ["keys", "checkpoints", "timers", "snapshots"]
ALWAYS = "jetstream { sync_interval: always }"


async def create_stream(url, **options):
    async with Log("SHOP", subjects=["order.>"], **options).connect(url):
        pass


async def create_bucket(url, name, **settings):
    config = {"subjects": [f"$KV.{name}.>"], "max_msgs_per_subject": 1, "discard": "new"}
    async with client(url) as nc:
        await api(nc, f"STREAM.CREATE.KV_{name}", {"name": f"KV_{name}"} | config | settings)


def monitor(server):
    return f"http://127.0.0.1:{server._monitor_port}"


@pytest.fixture
async def server(monkeypatch):
    async with Server() as server:
        monkeypatch.setenv("NATS_URL", server.url)
        await create_stream(server.url)
        yield server


async def test_a_bucket_with_fewer_replicas_than_its_stream_fails_until_it_is_cured(natsoc):
    async with Cluster() as cluster, client(cluster.url) as nc:
        check = ["check", "SHOP", "-s", cluster.url, "--bucket", "mine", "--strict"]
        await create_stream(cluster.url, replicas=1)
        for name in ("mine", *(f"natsoc-{purpose}-SHOP" for purpose in PURPOSES)):
            await create_bucket(cluster.url, name)
        (await natsoc(*check)).ok()
        await change(nc, "SHOP", num_replicas=3)
        ran = await natsoc(*check)
        assert ran.status == 1 and "5 errors" in ran.out and "every encrypted value" in ran.out
        for command in re.findall("nats stream edit .*", ran.out):
            *_, stream, flag, count = shlex.split(command)
            assert flag == "--replicas"
            await change(nc, stream, num_replicas=int(count))
        (await natsoc(*check)).ok()


@pytest.mark.parametrize(
    ("settings", "words", "unfit"),
    [
        ({"storage": "memory"}, "storage memory", PURPOSES[:3]),
        ({"max_age": 10**12}, "drops old values", PURPOSES[:3]),
        ({"max_bytes": 10**6, "discard": "old"}, "drops old values", PURPOSES[:3]),
        ({"max_msgs_per_subject": 5}, "keeps earlier values", ["keys"]),
    ],
    ids=["memory", "max_age", "discard", "history"],
)
async def test_a_bucket_that_can_lose_what_matters_fails(natsoc, server, settings, words, unfit):
    for purpose in PURPOSES:
        await create_bucket(server.url, f"natsoc-{purpose}-SHOP", **settings)
    ran = await natsoc("check", "SHOP")
    assert ran.status == 1
    assert re.findall(rf"error: bucket natsoc-(\w+)-SHOP .*{words}", ran.out) == unfit


async def test_a_named_bucket_must_exist_and_have_a_proper_name(natsoc, server):
    ran = await natsoc("check", "SHOP", "--bucket", "typo")
    assert ran.status == 1 and "bucket typo does not exist" in ran.out
    assert "malformed" in (await natsoc("check", "SHOP", "--bucket", "a.>")).err


async def test_the_code_tells_its_keyrings_bucket(natsoc, server, tmp_path, monkeypatch):
    (tmp_path / "own_bucket.py").write_text(
        "from natsoc import EventStore, Log\n"
        "from natsoc.privacy import Erased, Keyring\n"
        "log = Log('SHOP')\n"
        "keyring = Keyring(log, [bytes(32)], bucket='vault')\n"
        "store = EventStore(log, 'order', Erased, keyring=keyring)\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    await create_bucket(server.url, "vault", max_msgs_per_subject=5)
    ran = await natsoc("check", "SHOP", "--deep", "--with", "own_bucket:store")
    assert ran.status == 1 and "bucket vault keeps earlier values" in ran.out


async def test_a_bucket_that_the_user_may_not_see_is_a_warning(natsoc):
    deny = 'permissions: { publish: { deny: "$JS.API.STREAM.INFO.KV_natsoc-keys-SHOP" } }'
    users = f"no_auth_user: app\nauthorization {{ users: [{{ user: app, password: a, {deny} }}] }}"
    async with Server(config=users) as server:
        await create_stream(server.url)
        out = (await natsoc("check", "SHOP", "-s", server.url)).ok()
    assert "bucket natsoc-keys-SHOP was not checked" in out and "0 errors, 1 warning" in out


@pytest.mark.parametrize("form", ["{}", "{}/", "{}/varz", "bare"])
async def test_a_server_that_acknowledges_before_it_syncs_is_a_warning(natsoc, server, form):
    url = (
        monitor(server).removeprefix("http://") if form == "bare" else form.format(monitor(server))
    )
    out = (await natsoc("check", "SHOP", "--monitor", url)).ok()
    assert f"server {server.name} has sync_interval 2m" in out and ALWAYS in out
    assert (await natsoc("check", "SHOP", "--monitor", url, "--strict")).status == 1


async def test_every_node_of_the_stream_has_to_be_shown_to_sync(natsoc):
    async with Cluster(config=ALWAYS) as cluster:
        await create_stream(cluster.url)
        check = ["check", "SHOP", "-s", cluster.url]
        options = [f"--monitor={monitor(server)}" for server in cluster.servers]
        (await natsoc(*check, *options, "--strict")).ok()
        out = (await natsoc(*check, *options[:2])).ok()
        assert f"is on {cluster.servers[2].name}, which no --monitor" in out


async def test_a_monitor_that_is_none_is_named_with_the_cause(natsoc, server):
    async def check(url):
        return await natsoc("check", "SHOP", "--monitor", url)

    assert "http://host:8222" in (await check(server.url)).failure(2)
    assert "secret" not in (await check(f"http://ann:secret@127.0.0.1:{server.port}")).failure(2)
    assert "monitoring port" in (await check(f"127.0.0.1:{server.port}")).failure()
    assert "404" in (await check(f"{monitor(server)}/elsewhere")).failure()
