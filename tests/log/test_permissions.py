"""The server tells a client of a denial apart from any request. natsoc puts it in the error."""

import asyncio

import pytest

from natsoc import Message, NatsocError, Unavailable
from natsoc._wire import tap
from natsoc.testing import Server
from tests.log.support import Site, commit, put, read, take

DENIED = {
    "writer": 'publish: { deny: ["stock.>"] }',
    "marker": 'publish: { deny: ["_natsoc.>"] }',
    "info": 'publish: { deny: ["$JS.API.STREAM.INFO.>"] }',
    "get": 'publish: { deny: ["$JS.API.STREAM.MSG.GET.>"] }',
    "direct": 'publish: { deny: ["$JS.API.DIRECT.GET.>"] }',
    "consumer": 'publish: { deny: ["$JS.API.CONSUMER.CREATE.>"] }',
    "pull": 'publish: { deny: ["$JS.API.CONSUMER.MSG.NEXT.>"] }',
    "inbox": 'subscribe: { deny: ["_INBOX.>"] }',
}
USERS = "\n".join(
    f"{{ user: {n}, password: pw, permissions: {{ {p} }} }}" for n, p in DENIED.items()
)
CONFIG = f"""
authorization {{ users: [{{ user: admin, password: pw }}\n{USERS}] }}
no_auth_user: admin
"""


@pytest.fixture(params=["hook", "public"])
async def site(request, monkeypatch):
    if request.param == "public":
        monkeypatch.setattr(tap, "can_tap", lambda client: False)
    async with Server(config=CONFIG) as server, Site(server.url, "ORDERS") as site:
        yield site


async def follow(log):
    async with log.follow(after=2) as feed:
        await take(feed, 1)


async def test_a_denial_is_reported_with_its_subject(site, log):
    await put(log, "order.1", "order.2")
    cases = [
        ("writer", lambda log: put(log, "stock.Big"), "stock.Big"),
        ("writer", lambda log: commit(log, "stock.1", "order.a"), "stock.1"),
        ("writer", lambda log: commit(log, "order.a", "stock.2", "order.b"), "stock.2"),
        ("writer", lambda log: commit(log, "order.a", "stock.3"), "stock.3"),
        ("writer", lambda log: log.ingest([Message("stock.4", b"")]), "stock.4"),
        ("marker", lambda log: commit(log, "order.a", key="k"), "_natsoc.ORDERS.key."),
        ("info", None, "$JS.API.STREAM.INFO.ORDERS"),
        ("get", lambda log: log.head(), "$JS.API.STREAM.MSG.GET.ORDERS"),
        ("direct", lambda log: read(log.replay()), "$JS.API.DIRECT.GET.ORDERS"),
        ("consumer", follow, "$JS.API.CONSUMER.CREATE.ORDERS"),
        ("pull", follow, "$JS.API.CONSUMER.MSG.NEXT.ORDERS"),
        ("inbox", None, "_INBOX."),
    ]

    async def attempt(user, call, subject):
        nc = await site.client(user=user, password="pw")
        with pytest.raises(NatsocError) as caught:
            await call(await site.log(nc, timeout=2))
        assert subject in str(caught.value).partition("permission was denied")[2], caught.value

    await asyncio.gather(*(attempt(*case) for case in cases))
    assert await site.count() == 2


async def test_a_wrong_password_is_reported_without_waiting_and_is_not_shown(site):
    with pytest.raises(Unavailable, match="Authorization") as caught:
        await site.log(site.url.replace("//", "//writer:hunter2@"), timeout=3600)
    assert "hunter2" not in str(caught.value)
