import asyncio
import signal
import ssl
import subprocess
import sys
import tempfile
from contextlib import asynccontextmanager

import anyio
import nats
import psutil
import pytest
import trustme

from natsoc.testing import Server
from tests.releases import release
from tests.support import client, eventually


@asynccontextmanager
async def leaving_nothing(folder, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) == before
    assert list(folder.iterdir()) == []


async def store_one_message(server):
    async with client(server.url) as nc:
        await nc.jetstream().add_stream(name="S", subjects=["s"])
        await nc.jetstream().publish("s", b"kept")


async def stored_message(server):
    async with client(server.url) as nc:
        return (await nc.jetstream().get_msg("S", 1)).data


async def test_it_describes_the_running_server():
    async with Server() as server, client(server.url) as nc:
        assert server.url == f"nats://127.0.0.1:{server.port}"
        assert nc._server_info["server_name"] == server.name
        assert nc._server_info["version"] == server.version
        assert (server.store / "jetstream").is_dir()


async def test_it_listens_on_loopback_only():
    before = set(psutil.Process().children())
    async with Server(leafnodes=True):
        started = set(psutil.Process().children()) - before
        sockets = [found for child in started for found in child.net_connections()]
    assert [found.laddr.ip for found in sockets if found.status == "LISTEN"] == ["127.0.0.1"] * 3


@pytest.mark.parametrize("end", ["kill", "stop", None])
@pytest.mark.parametrize("paused", [False, True])
async def test_a_restart_keeps_the_port_and_the_store(end, paused):
    async with Server() as server:
        url = server.url
        await store_one_message(server)
        if paused:
            server.pause()
        if end:
            await getattr(server, end)()
            with pytest.raises(ConnectionRefusedError):
                await asyncio.open_connection("127.0.0.1", server.port)
        await server.restart()
        assert server.url == url
        assert await stored_message(server) == b"kept"


async def test_a_restart_can_change_the_release():
    async with Server(binary=release("2.12.8")) as server:
        await store_one_message(server)
        assert server.version == "2.12.8"
        await server.restart(release("2.14.4"))
        await server.restart()
        assert server.version == "2.14.4"
        assert await stored_message(server) == b"kept"


@pytest.mark.parametrize("version", ["2.10.26", "2.11.11"])
async def test_a_named_binary_runs_however_old(version):
    async with Server(binary=release(version)) as server, client(server.url) as nc:
        assert nc._server_info["version"] == version


async def test_a_paused_server_answers_only_once_resumed():
    async with Server() as server, client(server.url) as nc:
        server.pause()
        answer = asyncio.create_task(nc.request("$JS.API.INFO", timeout=30))
        assert not (await asyncio.wait([answer], timeout=0.1))[0]
        server.resume()
        assert b"account_info_response" in (await answer).data


async def test_a_given_store_is_kept(tmp_path):
    async with Server(store=tmp_path / "a store") as server:
        await store_one_message(server)
    async with Server(store=tmp_path / "a store") as server:
        assert await stored_message(server) == b"kept"


async def test_config_sets_limits_credentials_and_a_domain():
    config = """
        max_payload: 4096
        authorization { user: ann, password: secret }
        jetstream { domain: hub }
    """
    async with Server(config=config) as server:
        async with client(server.url, user="ann", password="secret") as nc:
            assert nc.max_payload == 4096
            assert nc._server_info["auth_required"]
            assert (await nc.jetstream(domain="hub").account_info()).domain == "hub"


async def test_config_sets_tls(tmp_path):
    authority = trustme.CA()
    pem = tmp_path / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    context = ssl.create_default_context()
    authority.configure_trust(context)
    async with Server(config=f'tls {{ cert_file: "{pem}", key_file: "{pem}" }}') as server:
        async with client(server.url, tls=context) as nc:
            assert nc._server_info["tls_required"]


async def test_a_leaf_node_reaches_the_domain_of_its_hub():
    async with Server(config="jetstream { domain: hub }", leafnodes=True) as hub:
        config = f"""
            jetstream {{ domain: leaf }}
            leafnodes {{ remotes: [{{ url: "{hub.leafnode_url}" }}] }}
        """
        async with Server(config=config) as leaf, client(leaf.url) as nc:
            info = await eventually(nc.jetstream(domain="hub").account_info, nats.errors.Error)
            assert info.domain == "hub"


async def test_bad_config_is_reported_in_the_words_of_the_server(tmp_path, monkeypatch):
    async with leaving_nothing(tmp_path, monkeypatch):
        with pytest.raises(RuntimeError, match='unknown field "nonsense"'):
            await Server(config="nonsense: 1").__aenter__()


async def test_use_outside_the_block_is_an_error():
    async with Server() as server:
        pass
    with pytest.raises(RuntimeError, match="outside its `async with` block"):
        await server.restart()


async def test_cancelling_the_start_leaves_nothing(tmp_path, monkeypatch):
    async with leaving_nothing(tmp_path, monkeypatch):
        starting = asyncio.create_task(Server().__aenter__())
        while not list(tmp_path.glob("*/output.log")):
            await asyncio.sleep(0)
        starting.cancel()
        with pytest.raises(asyncio.CancelledError):
            await starting


async def test_cancelling_the_block_of_a_paused_server_leaves_nothing(tmp_path, monkeypatch):
    async with leaving_nothing(tmp_path, monkeypatch):
        with anyio.CancelScope() as scope:
            async with Server() as server:
                server.pause()
                scope.cancel()
                await anyio.sleep_forever()


async def test_a_killed_test_process_leaves_nothing(tmp_path, monkeypatch):
    script = (
        "import asyncio, sys; from natsoc.testing import Server; server = Server();"
        "asyncio.run(server.__aenter__()); print(flush=True); sys.stdin.read()"
    )
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as owner:
        owner.stdout.readline()
        children = psutil.Process(owner.pid).children()
        assert children
        owner.send_signal(signal.SIGKILL)

    async def nothing_is_left():
        for child in children:
            try:
                assert child.status() == psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                pass
        assert list(tmp_path.iterdir()) == []

    await eventually(nothing_is_left)
