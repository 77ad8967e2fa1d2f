"""TLS, credentials, inbox prefixes and event loops."""

import asyncio
import logging
import ssl
import time
import traceback
from urllib.parse import quote

import pytest
import trustme

from natsoc import Unavailable
from natsoc.testing import Server
from tests.deployments.support import new_log, pay, use_everything
from tests.support import PATIENCE, client

PASSWORD = "s3cr3t/with:odd@signs,%41"
WRONG = "n0t-the-pa55word"
USER = f'authorization {{ user: shop, password: "{PASSWORD}", timeout: 30 }}'
PLAIN_USER = 'authorization { user: shop, password: "s3cr3t", timeout: 30 }'
TOKEN = 'authorization { token: "s3cr3t", timeout: 30 }'

pytestmark = pytest.mark.usefixtures("no_fallback")


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture
def tls(authority, tmp_path):
    """Makes the server's `tls` block."""
    certificate = authority.issue_cert("127.0.0.1")
    certificate.private_key_and_cert_chain_pem.write_to_path(own := tmp_path / "server.pem")
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    files = f'cert_file: "{own}", key_file: "{own}", ca_file: "{ca}"'
    return lambda more="": f"tls {{ {files}, timeout: 30\n{more} }}"


def trusting(authority, *, identified=False):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(context)
    if identified:
        authority.issue_cert("shop.example").configure_cert(context)
    return context


def with_credentials(server, credentials):
    return server.url.replace("//", f"//{credentials}@")


async def refusal(url, **options):
    """The error of a connection that cannot succeed, which must not take the whole timeout."""
    started = time.monotonic()
    with pytest.raises(Unavailable) as caught:
        async with new_log().connect(url, **options):
            pass
    assert time.monotonic() - started < PATIENCE
    return caught.value


async def test_everything_works_over_tls_also_after_a_restart(authority, tls):
    async with Server(config=tls()) as server:
        url = server.url.replace("nats:", "tls:")
        async with new_log().connect(url, tls=trusting(authority)) as log:
            shop = await use_everything(log)
            await server.restart()
            assert (await shop.orders.execute("a", pay(1))).state.cents == 8


async def test_everything_works_with_a_client_certificate_and_tls_first(authority, tls):
    options = {"tls": trusting(authority, identified=True), "tls_handshake_first": True}
    async with Server(config=tls("verify: true, handshake_first: true")) as server:
        async with client(server.url, **options) as nc, new_log().connect(nc) as log:
            await use_everything(log)


async def test_a_server_that_is_not_trusted_is_refused_at_once(tls):
    async with Server(config=tls()) as server:
        error = await refusal(server.url, tls=trusting(trustme.CA()))
    assert "certificate verify failed" in str(error)


async def test_a_missing_client_certificate_is_named_at_once(authority, tls):
    async with Server(config=tls("verify: true")) as server:
        error = await refusal(server.url, tls=trusting(authority))
    assert "certificate" in str(error)


@pytest.mark.parametrize("asked_by", ["scheme", "context"])
async def test_a_caller_who_asks_for_tls_never_gets_plain_text(authority, server, asked_by):
    if asked_by == "scheme":
        error = await refusal(server.url.replace("nats:", "tls:"))
    else:
        error = await refusal(server.url, tls=trusting(authority))
    assert "TLS" in str(error)


async def test_everything_works_with_a_user_and_password():
    async with Server(config=USER) as server:
        async with new_log().connect(server.url, user="shop", password=PASSWORD) as log:
            await use_everything(log)


@pytest.mark.parametrize(
    ("config", "credentials"),
    [(PLAIN_USER, "shop:s3cr3t"), (TOKEN, "s3cr3t"), (USER, f"shop:{quote(PASSWORD, safe='')}")],
    ids=["password", "token", "percent-encoded"],
)
async def test_credentials_can_stand_in_the_url(config, credentials):
    async with Server(config=config) as server:
        async with new_log().connect(with_credentials(server, credentials)) as log:
            assert (await log.publish("order.1", b"", expect=None)).sequence == 1


@pytest.mark.parametrize(
    ("config", "credentials", "options"),
    [
        (USER, f"shop:{WRONG}", {}),
        (USER, f"shop:{WRONG}@{WRONG}", {}),
        (TOKEN, WRONG, {}),
        (USER, None, {"user": "shop", "password": WRONG}),
        (USER, None, {}),
    ],
    ids=["password", "password with @", "token", "option", "none"],
)
async def test_wrong_credentials_fail_at_once_and_are_not_shown(
    config, credentials, options, caplog
):
    caplog.set_level(logging.DEBUG)
    async with Server(config=config) as server:
        url = with_credentials(server, credentials) if credentials else server.url
        error = await refusal(url, **options)
    assert "authorization" in str(error).lower() and str(server.port) in str(error)
    assert WRONG not in "".join(traceback.format_exception(error)) + repr(error) + caplog.text


async def test_a_custom_inbox_prefix_is_the_only_inbox_used():
    config = """authorization { users: [{
        user: shop, password: s3cr3t
        permissions: { subscribe: ["_shop.inbox.>", "_natsoc-live.>"] }
    }], timeout: 30 }"""
    async with Server(config=config) as server:
        url = with_credentials(server, "shop:s3cr3t")
        async with new_log().connect(url, inbox_prefix="_shop.inbox") as log:
            await use_everything(log)


def test_everything_works_on_uvloop(authority, tls):
    uvloop = pytest.importorskip("uvloop")

    async def main():
        assert isinstance(asyncio.get_running_loop(), uvloop.Loop)
        async with Server(config=tls()) as server:
            async with new_log().connect(server.url, tls=trusting(authority)) as log:
                shop = await use_everything(log)
                await server.kill()
                await server.restart()
                assert (await shop.orders.execute("a", pay(1))).state.cents == 8
        assert asyncio.all_tasks() == {asyncio.current_task()}

    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        runner.run(main())
