"""A reload of the server's configuration turns a connection away, and a second one undoes that."""

import signal

import pytest

from natsoc import Unavailable
from natsoc.testing import Server
from tests.deployments.support import new_log
from tests.support import client, eventually, soon, until

GOOD = "authorization { user: app, password: first }"
LOGIN = {"user": "app", "password": "first"}


def reload(server, config):
    server._config = config
    (server._process.folder / "server.conf").write_text(server._config_text())
    server._process.signal(signal.SIGHUP)


async def fails_with(log, words):
    async def attempt():
        try:
            await log.head()
        except Unavailable as error:
            return words in str(error)

    await until(attempt)


async def test_work_resumes_after_a_password_was_changed_and_changed_back():
    async with Server(config=GOOD) as server:
        async with new_log(timeout=2).connect(server.url, **LOGIN) as log, log.follow() as feed:
            reload(server, GOOD.replace("first", "second"))
            await fails_with(log, "authorization violation")
            reload(server, GOOD)
            await eventually(log.head, Unavailable)
            position = await log.publish("order.1", b"", expect=None)
            assert (await soon(anext(feed))).position == position


async def test_work_resumes_after_the_limit_of_connections_was_lowered_and_raised():
    """The server closes whichever connections it likes, so one of two logs is turned away."""
    async with Server() as server:
        async with new_log(timeout=2).connect(server.url) as one:
            async with new_log(timeout=2).connect(server.url) as other:
                reload(server, "max_connections: 1")

                async def one_is_turned_away():
                    for log in (one, other):
                        try:
                            await log.head()
                        except Unavailable as error:
                            return "maximum connections exceeded" in str(error)

                await until(one_is_turned_away)
                reload(server, "")
                for log in (one, other):
                    await eventually(log.head, Unavailable)


async def test_an_error_after_which_the_server_keeps_the_connection_costs_no_reconnect():
    async with (
        Server(config="max_subscriptions: 1") as server,
        new_log().connect(server.url) as log,
    ):
        session = log._connected()
        await session.connection.subscribe("one.too.many", lambda *_: None)
        await until(lambda: session.connection.client.refusal)
        await log.publish("order.1", b"", expect=None)
        assert session.connection.stats["reconnects"] == 0


async def test_a_borrowed_client_that_the_server_has_closed_gives_the_reason():
    async with Server(config=GOOD) as server, client(server.url, **LOGIN) as nc:
        async with new_log().connect(nc) as log:
            reload(server, GOOD.replace("first", "second"))
            await until(lambda: nc.is_closed)
            # nats-py closes at the server's error, or gives up later if it saw the link end first.
            with pytest.raises(Unavailable, match=r"(?i)closed \((authorization|no servers)"):
                await log.head()
