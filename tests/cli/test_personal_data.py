"""The command line, on a stream with encrypted fields."""

# ruff: noqa: F811

import re
from typing import Annotated

import pytest

from natsoc import Event, EventStore, Log, Repository, Snapshots
from natsoc.privacy import Erased, Keyring, Personal
from tests.cli.test_check_with import check, errors, shop  # noqa: F401
from tests.privacy.support import MASTER_KEY, NEW_MASTER_KEY, SUBJECTS, Paid, Shop
from tests.support import PATIENCE, api, ask, until

CODE = """
    from tests.privacy.support import Shop
    customers = Shop(log, [{!r}]).customers
"""


@pytest.fixture
def natsoc_subjects():
    return SUBJECTS


@pytest.fixture
async def people(natsoc_log, nc):
    people = Shop(natsoc_log)
    await people.register("c7", "ann@example.com")
    await people.register("c9", "zoe@example.com")
    await people.keyring.erase("c7")
    yield people
    await api(nc, f"STREAM.DELETE.KV_natsoc-keys-{natsoc_log.stream}")


async def test_check_fails_while_a_marked_value_is_on_disk_in_the_clear(people, shop, check, nc):
    shop(CODE.format(MASTER_KEY))
    assert "0 errors, 0 warnings" in (await check("customers")).ok()
    for id in ("a", "b"):
        guard = await people.log.guard(f"customer.{id}.>")
        await people.log.publish(f"customer.{id}.Registered", b'{"email":"bare"}', expect=guard)
    await people.keyring.erase("a")
    ran = await check("customers")
    assert errors(ran) == [
        "store customer has Registered.email in the clear in 2 events, at sequence 4, 5"
    ]
    assert "bare" not in ran.out and "0 of 4 aggregates cannot be loaded" in ran.out
    for id in ("a", "b"):
        await api(nc, f"STREAM.PURGE.{people.log.stream}", {"filter": f"customer.{id}.>"})
    assert "in the clear" not in (await check("customers")).out


async def test_check_does_not_take_an_old_replacement_for_a_value(people, shop, check, natsoc_url):
    class Old(Event, name="Registered"):
        email: Annotated[str, Personal("gone")]

    async with Log(people.log.stream, timeout=PATIENCE).connect(natsoc_url) as log:
        keyring = Keyring(log, [MASTER_KEY])
        store = EventStore(log, "customer", Old | Erased, keyring=keyring)
        for id in ("kept", "erased"):
            await store.append(id, [Old(email="bob@example.com")], expect=0)
        await keyring.erase("erased")
    shop(CODE.format(MASTER_KEY))
    assert "0 errors, 0 warnings" in (await check("customers")).ok()


async def test_check_fails_on_snapshots_from_before_a_store_had_a_keyring(
    people, shop, check, nc, natsoc_url
):
    stream = f"KV_natsoc-snapshots-{people.log.stream}"
    async with Log(people.log.stream, timeout=PATIENCE).connect(natsoc_url) as log:
        store = EventStore(log, "customer", Paid)
        snapshots = Snapshots(int, every=1)
        old = Repository(store, initial=int, evolve=lambda n, _: n + 1, snapshots=snapshots)
        await old.execute("old", lambda _: Paid())
        await old.load("old")

        async def is_saved():
            return (await ask(nc, f"STREAM.INFO.{stream}")).get("state", {}).get("messages")

        await until(is_saved)
    await api(nc, f"STREAM.PURGE.{people.log.stream}", {"filter": "customer.old.>"})
    shop(CODE.format(MASTER_KEY))
    ran = await check("customers")
    assert "has snapshots of store customer, with its values in the clear" in " ".join(errors(ran))
    (subject,) = re.findall(f"nats stream purge {stream} --subject '(.*)'", ran.out)
    await api(nc, f"STREAM.PURGE.{stream}", {"filter": subject})
    assert "has snapshots" not in (await check("customers")).out
    await api(nc, f"STREAM.DELETE.{stream}")


async def test_check_names_a_wrong_master_key(people, shop, check):
    shop(CODE.format(NEW_MASTER_KEY))
    (error,) = errors(await check("customers"))
    assert "(1 event, first at sequence 2)" in error and "another master key" in error


async def test_an_export_under_another_name_reads_with_the_same_keys(
    people, natsoc, natsoc_url, nc, other, tmp_path
):
    stream = people.log.stream
    (await natsoc("export", stream, tmp_path / "shop.jsonl")).ok()
    await api(nc, f"STREAM.UPDATE.{stream}", await without_subjects(nc, stream))
    (await natsoc("import", other, tmp_path / "shop.jsonl")).ok()
    async with Log(other, timeout=PATIENCE).connect(natsoc_url) as log:
        copy = Shop(log, bucket=f"natsoc-keys-{stream}")
        assert await copy.project() == ["", "zoe@example.com", "Erased"]
        await copy.register("c7", "again")
        await copy.keyring.erase("c9")
        assert await copy.customer("c7") == ("", "Erased", "again")
        assert await copy.customer("c9") == ("", "Erased")


async def without_subjects(nc, stream):
    return (await api(nc, f"STREAM.INFO.{stream}"))["config"] | {"subjects": [f"spare.{stream}"]}
