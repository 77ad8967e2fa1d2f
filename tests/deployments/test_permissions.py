"""The permissions in docs/operations.md are enough, and each of them is needed."""

import asyncio
import json
import logging
import re
from contextlib import asynccontextmanager

import pytest

from natsoc import NatsocError
from natsoc.testing import Server
from tests.deployments.support import (
    PAGE,
    STREAM,
    Shop,
    new_log,
    pay,
    use_checkpoints,
    use_everything,
    use_follow,
    use_keyring,
    use_sagas,
    use_snapshots,
    use_timers,
    use_writes,
)
from tests.support import api, as_rival, client, running, until


def read_table():
    """By row: its (verb, subject) pairs."""
    table = re.search(
        r"^\| to \| publish \| subscribe \|\n.*\n((?:\|.*\n)+)", PAGE.read_text(), re.M
    )
    rows = {}
    for line in table[1].splitlines():
        name, *cells = (cell.strip() for cell in line.split("|")[1:-1])
        rows[name.replace("`", "")] = {
            (verb, subject)
            for verb, cell in zip(("publish", "subscribe"), cells, strict=True)
            for subject in re.findall(r"`(.+?)`", cell)
        }
        for other in re.findall(r"those of (\w+)", line):
            rows[name] |= rows[other]
    return rows


ROWS = read_table()
ALL = set().union(*ROWS.values())


def granted(*rows):
    return ROWS["read"].union(*(ROWS[row] for row in rows))


def account(name, permissions):
    """An account with a limited user of that name, and a user `<name>-admin`."""
    allowed = {
        verb: {"allow": [s for v, s in permissions if v == verb] or ["nothing"]}
        for verb in ("publish", "subscribe")
    }
    limited = {"user": name, "password": "x", "permissions": allowed | {"allow_responses": True}}
    admin = {"user": f"{name}-admin", "password": "x"}
    return f"{name}: {json.dumps({'jetstream': 'enabled', 'users': [limited, admin]})}"


def server_with(users, config="", **options):
    accounts = "\n".join(account(name, permissions) for name, permissions in users.items())
    return Server(config=f"accounts {{\n{accounts}\n}}\n{config}", **options)


@asynccontextmanager
async def connected(server, user, denials, **options):
    async def note(error):
        denials.append(str(error))

    async with client(server.url, user=user, password="x", error_cb=note) as nc:
        async with new_log(**options).connect(nc) as log:
            yield log


async def test_everything_works_with_exactly_the_listed_permissions(no_fallback):
    denials = []
    async with server_with({"shop": ALL}) as server:
        async with connected(server, "shop", denials) as log:
            await use_everything(log)
    assert denials == []


async def test_behind_a_leaf_node_the_permissions_take_the_domains_prefix(no_fallback):
    def in_domain(subject):
        return re.sub(r"^\$JS\.API\.|^(?=\$KV\.)", "$JS.hub.API.", subject)

    denials, permissions = [], {(verb, in_domain(subject)) for verb, subject in ALL}
    async with Server(config="jetstream { domain: hub }", leafnodes=True) as hub:
        config = f"""jetstream {{ domain: edge }}
            leafnodes {{ remotes: [{{ url: "{hub.leafnode_url}", account: shop }}] }}"""
        async with server_with({"shop": permissions}, config) as leaf:
            async with connected(leaf, "shop", denials, domain="hub") as log:
                await use_everything(log)
    assert denials == []


async def use_reads(shop):
    assert len([record async for record in shop.log.replay()]) == 3
    assert (await shop.orders.load("old")).state.cents == 6
    assert [id async for id in shop.store.ids()] == ["old"]


async def use_memory_projection(shop):
    view, seen = shop.view()
    async with running(view):
        await view.caught_up()
        await view.stop()
    assert len(seen) == 3


@pytest.mark.parametrize(
    ("rows", "use"),
    [
        ([], use_reads),
        (["write"], use_writes),
        (["write", "follow"], use_follow),
        (["project"], use_memory_projection),
        (["write", "use Snapshots"], use_snapshots),
        (["write", "project", "use KvCheckpoint"], use_checkpoints),
        (["write", "project", "use KvCheckpoint"], use_sagas),
        (["write", "project", "use Timer"], use_timers),
        (["write", "use Keyring"], use_keyring),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
async def test_a_process_needs_only_its_own_rows(rows, use, no_fallback):
    denials = []
    async with server_with({"shop": granted(*rows)}) as server:
        async with connected(server, "shop-admin", denials) as log:
            await Shop(log).orders.execute("old", pay(1, 2, 3))
        async with connected(server, "shop", denials) as log:
            await use(Shop(log))
    assert denials == []


async def test_every_permission_is_needed_and_its_denial_is_named(caplog):
    """In an error or a warning; but wake-ups and deleting a consumer can be denied in silence."""
    harmless = re.compile(r"_natsoc-live|CONSUMER\.DELETE")
    missing = {f"u{n}": permission for n, permission in enumerate(sorted(ALL))}
    caplog.set_level(logging.WARNING)

    async def fault(server, user):
        subject, denials, errors = missing[user][1], [], []
        named = re.compile(f"permission was denied for a \\w+ to {re.escape(subject.rstrip('*>'))}")

        async def work():
            try:
                async with connected(server, user, denials, timeout=6) as log:
                    await use_everything(log)
            except NatsocError as error:
                errors.append(f"{error} {error.__cause__}")

        def is_told():
            return harmless.search(subject) or named.search(" ".join([*errors, caplog.text]))

        async def has_ended():
            return task.done() or (denials and is_told())

        task = asyncio.create_task(work())
        await until(has_ended, 100)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        return None if denials and is_told() else (subject, denials[:1], errors)

    async with server_with({user: ALL - {missing[user]} for user in missing}) as server:
        faults = await asyncio.gather(*(fault(server, user) for user in missing))
    assert list(filter(None, faults)) == []


async def test_a_projection_that_may_not_have_a_consumer_never_looks_healthy_again(caplog):
    permissions = {each for each in ALL if "CONSUMER.CREATE" not in each[1]}
    named = re.compile(r"projection totals .*permission was denied.*CONSUMER\.CREATE")
    errors = []
    async with server_with({"shop": permissions}) as server:
        async with connected(server, "shop", []) as log:
            shop = Shop(log)
            await shop.orders.execute("old", pay(1, 2, 3))
            view, seen = shop.view()
            async with running(view):
                await until(lambda: named.search(caplog.text))

                async def has_tried_again():
                    errors.append(str((await view.status()).error))
                    return len(named.findall(caplog.text)) >= 3

                await until(has_tried_again)
                await view.stop()
    assert all("CONSUMER.CREATE" in error for error in errors)
    assert len(seen) == 3


async def test_the_listed_permissions_cannot_erase_history():
    denials = []
    async with server_with({"shop": ALL}) as server:
        async with connected(server, "shop", denials) as log:
            position = await log.publish("order.1", b"", expect=None)

        async def note(error):
            denials.append(error)

        async def all_are_denied():
            return len(denials) == 4

        async with client(server.url, user="shop", password="x", error_cb=note) as nc:
            for verb in ("PURGE", "DELETE", "MSG.DELETE", "UPDATE"):
                await nc.publish(f"$JS.API.STREAM.{verb}.{STREAM}", b'{"seq":1}', nc.new_inbox())
            await until(all_are_denied)
            state = (await api(nc, f"STREAM.INFO.{STREAM}"))["state"]
    assert (state["messages"], state["last_seq"]) == (1, position.sequence)


async def test_writers_that_may_not_take_turns_lose_no_update_and_say_so(caplog):
    denials = []
    permissions = {each for each in granted("create the stream", "write") if "-live" not in each[1]}
    async with (
        server_with({"shop": permissions}) as server,
        connected(server, "shop", denials, timeout=30) as log,
        connected(server, "shop", denials, timeout=30) as other,
    ):
        orders, rival, runs = Shop(log).orders, Shop(other).orders, []

        async def decide(order):
            if "cannot take turns" not in caplog.text:
                runs.append(await as_rival(rival.execute("a", pay(1))))
            return pay(100)(order)

        assert (await orders.execute("a", decide)).state.cents == 100 + len(runs)
    assert "permission was denied" in caplog.text and "_natsoc-live.ORDERS.turns" in caplog.text
