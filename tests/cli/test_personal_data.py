"""The command line, on a stream with encrypted fields."""

import pytest

from natsoc import Log
from tests.cli.test_check_with import check, errors, shop  # noqa: F401
from tests.privacy.support import MASTER_KEY, NEW_MASTER_KEY, SUBJECTS, Shop
from tests.support import PATIENCE, api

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


async def test_check_decrypts_and_lists_the_events_that_are_in_the_clear(people, shop, check):  # noqa: F811
    shop(CODE.format(MASTER_KEY))
    assert "0 errors, 0 warnings" in (await check("customers")).ok()
    for id in ("a", "b"):
        guard = await people.log.guard(f"customer.{id}.>")
        await people.log.publish(f"customer.{id}.Registered", b'{"email":"bare"}', expect=guard)
    out = (await check("customers")).ok()
    assert "store customer has Registered.email in the clear in 2 events, at sequence 4, 5" in out
    assert "bare" not in out and "0 of 4 aggregates cannot be loaded" in out


async def test_check_names_a_wrong_master_key(people, shop, check):  # noqa: F811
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
