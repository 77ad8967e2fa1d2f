"""A keyring's owners are apart for each tenant."""

import pytest

from natsoc import Event, EventStore, InvalidInput, context
from natsoc.privacy import Erased, Keyring
from tests.domain.support import on_one_node_and_three
from tests.domain.tenants.support import MASTER_KEY, SUBJECTS, Named


async def fill(service):
    for tenant in ("acme", "zeta"):
        await service.name(tenant, 7, f"Ann of {tenant}")


async def names(service):
    return [(await service.names_of(tenant, 7))[0] for tenant in ("acme", "zeta")]


@on_one_node_and_three
async def test_an_erasure_is_of_one_tenant_or_of_all(service, open_service):
    await fill(service)
    with context(tenant="acme"):
        await service.keyring.erase(7)
    assert await names(await open_service()) == ["", "Ann of zeta"]
    await service.name("acme", 7, "again")
    await service.keyring.erase(7, all_tenants=True)
    assert await names(service) == ["", ""]
    assert await service.names_of("acme", 7) == ("", "")
    with pytest.raises(InvalidInput, match="True or False"):
        await service.keyring.erase(7, all_tenants="no")


async def test_a_tenants_owner_is_not_taken_for_that_of_a_shared_store(service):
    staff = EventStore(service.log, "other", Named | Erased, keyring=service.keyring)
    await staff.append("ann", [Named(name="Ann of the staff")], expect=0)
    await service.name("acme", "ann", "Ann of acme")
    with context(tenant="acme"):
        with pytest.raises(InvalidInput, match="shared store other"):
            await service.keyring.erase("ann")
        assert await service.names_of("acme", "ann") == ("Ann of acme",)
        await service.keyring.erase("ann", stores=["person"])
    assert await service.names_of("acme", "ann") == ("",)
    assert (await staff.read("ann")).events[0].data.name == "Ann of the staff"
    await service.keyring.erase("ann", stores=[staff])
    assert (await staff.read("ann")).events[0].data.name == ""
    with context(tenant="acme"):
        assert await service.keyring.erase("ann") is None


async def test_a_keyring_that_lacks_the_tenants_store_erases_nothing(site, service):
    await fill(service)
    keyring = Keyring(await site.log(subjects=SUBJECTS), [MASTER_KEY])
    with pytest.raises(InvalidInput, match="store person"):
        await keyring.erase(7)
    assert await names(service) == ["Ann of acme", "Ann of zeta"]


@pytest.mark.parametrize("others", [0, 70], ids=["found by the search", "found by notes"])
async def test_values_from_before_the_mark_are_hidden_only_in_that_tenant(site, service, others):
    class Unmarked(Event, name="Named"):
        name: str

    old = EventStore(await site.log(subjects=SUBJECTS), "person", Unmarked, per_tenant=True)
    for tenant in ("acme", "zeta", *range(others)):
        with context(tenant=tenant):
            await old.append(7, [Unmarked(name=f"Ann of {tenant}")], expect=0)
    with context(tenant="acme"):
        await service.keyring.erase(7)
    assert await names(service) == ["", "Ann of zeta"]
    with context(tenant="zeta"):
        assert (await service.people.store.read(7, until=1)).events[0].data.name == "Ann of zeta"
