"""Keys that are lost, wrong, rotated or moved, and ciphertext that was tampered with."""

import asyncio
import json
from base64 import b64decode, b64encode
from pathlib import Path
from typing import Annotated

import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.keywrap import aes_key_unwrap

from natsoc import ANY, Conflict, DecodeError, Event, EventStore, Log, Unavailable, Unsupported
from natsoc._format.personal import KeyName
from natsoc.privacy import Erased, Keyring, Personal
from natsoc.testing import Server
from tests.deployments.support import back_up, restore
from tests.domain.support import on_one_node_and_three
from tests.privacy.support import (
    MASTER_KEY,
    NEW_MASTER_KEY,
    SUBJECTS,
    Paid,
    Placed,
    Registered,
    Shop,
    bucket_of,
    entries,
    live_keys,
    placed,
    value_of,
)
from tests.support import PATIENCE, api, client, in_state, running, soon, until

VECTORS = json.loads((Path(__file__).parents[2] / "docs" / "format-vectors.json").read_bytes())


async def fails_everywhere(shop, cause):
    async def feed():
        async with shop.customers.store.follow("c9") as events:
            await anext(events)

    for call in (
        lambda: shop.customer("c9"),
        lambda: shop.customer("c9", until=1),
        lambda: shop.customers.store.read("c9"),
        lambda: shop.register("c9", "new"),
        feed,
    ):
        with pytest.raises(DecodeError, match=cause) as failure:
            await call()
        assert failure.value.subject == "customer.c9.Registered"
    view, _ = shop.view()
    async with running(view):
        error = (await in_state(view, "failing")).error
    assert isinstance(error, DecodeError) and cause in str(error)


@on_one_node_and_three
async def test_a_lost_bucket_is_an_error_and_no_write_makes_a_new_key_in_its_place(
    shop, other, site
):
    await shop.register("c9", "zoe")
    await site.api("STREAM.DELETE", stream=f"KV_{bucket_of(site)}")
    await fails_everywhere(other, "is missing, and was not erased")
    with pytest.raises(DecodeError, match="is missing, and was not erased"):
        await other.customers.store.append("c9", [Registered(email="new")], expect=1)
    with pytest.raises(DecodeError, match="is missing"):
        await shop.customer("c9", until=1)
    for call in (lambda: other.keyring.erase("c9"), other.keyring.rotate):
        with pytest.raises(DecodeError, match="does not exist; restore the bucket"):
            await call()


async def test_a_stale_writer_makes_no_key_in_place_of_a_lost_one(shop, other, site):
    await other.place("o1", "c7", "Oak St")
    await shop.place("o1", "c9", "Elm St")
    await site.api("STREAM.DELETE", stream=f"KV_{bucket_of(site)}")
    await shop.register("new", "mail")
    with pytest.raises(Conflict):
        await other.orders.store.append("o1", [placed("c9", "Ash St")], expect=0)
    with pytest.raises(DecodeError, match="is missing"):
        await other.place("o1", "c9", "Ash St")
    assert await live_keys(site) == {"new.customer.new.0"}


@pytest.mark.parametrize(
    ("value", "cause"), [(b"", "is missing, and was not erased"), (b"{}", "is damaged")]
)
async def test_a_key_that_was_deleted_or_damaged_is_no_tombstone(shop, other, site, value, cause):
    await shop.register("c9", "zoe")
    await site.foreign(f"$KV.{bucket_of(site)}.c9.customer.c9.0", value)
    await fails_everywhere(other, cause)
    await other.keyring.erase("c9")
    assert await other.customer("c9", until=1) == ("",)


async def test_a_wrong_master_key_is_an_error_and_can_still_erase(shop, open_shop):
    await shop.register("c9", "zoe")
    wrong = await open_shop(masters=[NEW_MASTER_KEY])
    await fails_everywhere(wrong, "another master key")
    await wrong.keyring.erase("c9")
    assert await shop.customer("c9") == ("", "Erased")


def flip(header):
    name, text = header.split()
    data = bytearray(b64decode(text))
    data[15] ^= 1
    return f"{name} {b64encode(data).decode()}"


@pytest.mark.parametrize(
    ("source", "change", "cause"),
    [
        ("c9", flip, "were changed"),
        ("c9", lambda header: header[:-8], "were changed"),
        ("c9", lambda header: header.split()[0], "were changed"),
        ("c9", lambda header: header + "!", "were changed"),
        ("c9", lambda header: "c9.> " + header.split()[1], "were changed"),
        ("c9", lambda header: None, "their header is gone"),
        ("c7", lambda header: header, "moved from another aggregate"),
        ("c7", lambda header: header.replace("c7.customer.c7", "c9.customer.c9"), "were changed"),
    ],
    ids=["a bit", "cut", "empty", "no base64", "no name", "removed", "moved", "moved and renamed"],
)
async def test_ciphertext_that_was_changed_or_moved_is_an_error(shop, site, source, change, cause):
    done = {id: await shop.register(id, f"{id}@example.com") for id in ("c9", "c7")}
    _, data, stored = await site.message(done[source].position.sequence)
    await site.api("STREAM.DELETE")
    other = Shop(await site.log(subjects=SUBJECTS))
    headers = {
        "Natsoc-Revision": "1 personal",
        "Natsoc-Personal": change(stored["Natsoc-Personal"]),
    }
    await site.foreign("customer.c9.Registered", data, {k: v for k, v in headers.items() if v})
    await fails_everywhere(other, cause)


async def test_a_store_with_no_keyring_does_not_take_a_replacement_for_the_value(shop, site):
    class Unmarked(Event, name="Registered"):
        email: str

    await shop.register("c9", "zoe")
    assert (await site.message(1))[1] == b'{"email":"","plan":"free"}'
    with pytest.raises(DecodeError, match="its store has no keyring"):
        await EventStore(await site.log(subjects=SUBJECTS), "customer", Unmarked).read("c9")


async def test_a_projection_goes_on_once_the_bucket_is_restored(shop, other, site):
    await shop.register("c9", "zoe")
    stream = f"KV_{bucket_of(site)}"
    backup = await back_up(site.nc, stream)
    await site.api("STREAM.DELETE", stream=stream)
    view, seen = other.view()
    async with running(view):
        await in_state(view, "failing")
        await restore(site.nc, backup)
        await view.caught_up(PATIENCE)
    assert seen == ["zoe"]


@pytest.mark.parametrize("concurrency", [1, 4])
async def test_keys_that_are_out_of_reach_for_a_while_lose_and_park_no_event(
    shop, open_shop, site, proxy, caplog, concurrency
):
    await shop.register("c9", "zoe")
    await shop.place("o1", "c9", "Elm St")
    far = await open_shop(proxy.url, timeout=3)
    outage = proxy.drop_request(f"KV_{bucket_of(site)}", count=10**6)
    view, seen = far.view(concurrency=concurrency, park_after=1)
    async with running(view), far.orders.store.follow() as feed:
        with pytest.raises(Unavailable):
            await far.customer("c9")
        waiting = asyncio.ensure_future(anext(feed))
        await until(lambda: "will try again" in caplog.text and "still following" in caplog.text)
        waiting.cancel()
        await asyncio.wait([waiting])
        outage.cancel()
        assert value_of((await soon(anext(feed))).data) == "Elm St"
        await until(lambda: seen == ["zoe", "Elm St"])
    assert "parks" not in caplog.text


@on_one_node_and_three
async def test_after_a_rotation_the_old_master_key_is_not_needed(shop, open_shop, site):
    assert await shop.keyring.rotate() == 0
    await asyncio.gather(*(shop.register(n, f"mail {n}") for n in range(300)))
    await shop.keyring.erase(0)
    both = await open_shop(masters=[NEW_MASTER_KEY, MASTER_KEY])
    await both.register("new", "mail")
    assert await both.customer(1) == ("mail 1",)
    assert [await both.keyring.rotate(), await both.keyring.rotate()] == [299, 0]
    expected = {"", "Erased", "mail", *(f"mail {n}" for n in range(1, 300))}
    assert set(await (await open_shop(masters=[NEW_MASTER_KEY])).project()) == expected
    with pytest.raises(DecodeError, match="another master key"):
        await (await open_shop()).customer(1)


async def test_a_rotation_does_what_it_can_and_names_a_key_that_it_cannot_unwrap(shop, open_shop):
    await shop.register("c9", "zoe")
    await (await open_shop(masters=[bytes(32), MASTER_KEY])).register("c7", "lost")
    both = await open_shop(masters=[NEW_MASTER_KEY, MASTER_KEY])
    with pytest.raises(DecodeError, match=r"another master key.*\(c7.customer.c7.0\)"):
        await both.keyring.rotate()
    assert await (await open_shop(masters=[NEW_MASTER_KEY])).customer("c9") == ("zoe",)


@pytest.mark.parametrize(
    "setting", [{"max_msgs_per_subject": 5}, {"max_age": 10**15}, {"storage": "memory"}], ids=str
)
async def test_a_bucket_that_could_lose_or_keep_keys_is_refused(shop, site, setting):
    name = bucket_of(site)
    config = {"name": f"KV_{name}", "subjects": [f"$KV.{name}.>"], "max_msgs_per_subject": 1}
    await site.api("STREAM.CREATE", config | {"discard": "new"} | setting, stream=f"KV_{name}")
    for call in (lambda: shop.register("c9", "zoe"), lambda: shop.keyring.erase("c9")):
        with pytest.raises(Unsupported, match="could lose a key, or keep a destroyed one"):
            await call()
    assert await site.count() == 0


async def test_a_stream_and_its_keys_read_as_before_on_another_server(shop, site):
    """By the steps in docs/personal-data.md, with an erasure between the two backups."""
    for id in ("c7", "c8", "c9"):
        await shop.register(id, f"{id}@example.com")
    await shop.keyring.erase("c7")
    backups = [await back_up(site.nc, site.stream)]
    await shop.keyring.erase("c8")
    backups.append(await back_up(site.nc, f"KV_{bucket_of(site)}"))
    async with Server() as server, client(server.url) as nc:
        for backup in backups:
            await restore(nc, backup)
        async with Log(site.stream, timeout=PATIENCE).connect(server.url) as log:
            moved = Shop(log)
            assert await moved.project() == ["", "", "c9@example.com", "Erased"]
            await moved.keyring.erase("c8")
            await moved.register("c8", "again")
            await moved.keyring.erase("c9")
            assert await moved.customer("c8") == ("", "Erased", "again")
            assert await moved.customer("c9") == ("", "Erased")


async def test_a_write_to_a_stream_from_before_an_erasure_is_kept(shop, site):
    await shop.register("c9", "old")
    backup = await back_up(site.nc, site.stream)
    await shop.keyring.erase("c9")
    await site.api("STREAM.DELETE")
    await restore(site.nc, backup)
    await Shop(await site.log(subjects=SUBJECTS)).register("c9", "new")
    cold = Shop(await site.log(subjects=SUBJECTS))
    assert await cold.customer("c9") == ("", "new")
    await cold.keyring.erase("c9")
    assert not await live_keys(site)


async def test_a_repeat_destroys_a_key_that_an_old_backup_brought_back(shop, open_shop, site):
    await shop.register("c9", "zoe")
    stream = f"KV_{bucket_of(site)}"
    backup = await back_up(site.nc, stream)
    await shop.keyring.erase("c9")
    await api(site.nc, f"STREAM.DELETE.{stream}")
    await restore(site.nc, backup)
    cold = await open_shop()
    assert await cold.customer("c9") == ("", "Erased")
    assert await cold.keyring.erase("c9") and await cold.customer("c9", until=1) == ("",)


def decrypt_by_the_page(master_key, bucket, header, payload):
    """Only what docs/format.md says, and no code of natsoc's."""
    for part in header.split(","):
        name, text = part.split(" ")
        wrapped = bucket[name]
        if wrapped is not None:
            key = aes_key_unwrap(master_key, b64decode(wrapped))
            data = b64decode(text)
            payload = payload | json.loads(AESGCM(key).decrypt(data[:12], data[12:], name.encode()))
    return payload


async def test_what_is_written_can_be_decrypted_by_the_page_and_no_nonce_repeats(shop, site):
    await shop.orders.store.append("o.1", [placed("Zoë", "Elm St")] * 2, expect=ANY)
    stored = [await site.message(n) for n in (1, 2)]
    bucket = await entries(site)
    assert list(bucket) == ["Zo=C3=AB.order.o=2E1.0"]
    for _, data, headers in stored:
        assert headers["Natsoc-Revision"] == "1 personal"
        whole = decrypt_by_the_page(
            MASTER_KEY, bucket, headers["Natsoc-Personal"], json.loads(data)
        )
        assert whole == {"customer": "Zoë", "address": {"street": "Elm St"}}
    assert len({b64decode(h["Natsoc-Personal"].split()[1])[:12] for _, _, h in stored}) == 2


@pytest.mark.parametrize("vector", VECTORS["personal"], ids=lambda vector: vector["subject"])
async def test_the_vectors_read_by_the_page_and_by_natsoc(site, vector):
    class Gift(Placed, name="Placed", revision=2):
        note: Annotated[str, Personal("")] = ""

    master_key = bytes.fromhex(vector["master_key"])
    headers = vector["headers"]
    bucket = {key["name"]: key["value"]["wrapped"] for key in vector["keys"]}
    whole = decrypt_by_the_page(master_key, bucket, headers["Natsoc-Personal"], vector["payload"])
    assert whole == vector["event"]

    log = await site.log(subjects=SUBJECTS)
    keyring = Keyring(log, [master_key])
    store = EventStore(log, "order", Gift | Paid | Erased, keyring=keyring)
    await store.append("first", [Gift(customer="a", address=None)], expect=0)  # for the bucket
    for key in vector["keys"]:
        assert str(KeyName(key["owner"], "order", vector["id"], key["generation"])) == key["name"]
        await site.foreign(f"$KV.{bucket_of(site)}.{key['name']}", key["value"])
    await site.foreign(vector["subject"], vector["payload"], headers)
    assert (await store.read(vector["id"])).events[0].data.model_dump() == vector["event"]
