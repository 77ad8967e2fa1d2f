"""What tenants and unique values store is what `docs/format.md` says."""

import json

import pytest

from natsoc import Owner, Unique, context
from natsoc._format.buckets import key_token, token_text
from natsoc._format.keys import make_key, unit_scope
from natsoc._format.layout import Layout
from natsoc._format.tenants import full_id
from tests.domain.tenants.support import claim, release
from tests.format.test_stream import VECTORS


@pytest.mark.parametrize("vector", VECTORS["tenants"])
def test_tenant_vectors(vector):
    layout = Layout(vector["layout"], vector["store"], "S", per_tenant=True)
    id = full_id(vector["tenant"], vector["id"])
    assert layout.subject(id, "Placed", None) == vector["subject"]
    assert layout.id_in(vector["subject"]) == id
    assert layout.filter(id) == vector["filter"]
    assert layout.tenant_filter.line == f"Natsoc-Per-Tenant: {vector['header']}\r\n"
    assert layout.tenant_filter.tenant_in(vector["subject"]) == vector["tenant"]
    assert key_token(id) == vector["bucket_token"] and token_text(vector["bucket_token"]) == id
    assert make_key(vector["key"], unit_scope(vector["tenant"])).id == vector["key_id"]


@pytest.mark.parametrize("vector", VECTORS["unique"])
async def test_unique_vectors(site, vector):
    tenant = vector["tenant"]
    owner = vector["owner"]
    log = await site.log(subjects=["email.>"])
    secret = bytes.fromhex(vector["secret"])
    emails = Unique(log, vector["name"], secret=secret, per_tenant=tenant is not None)
    with context(tenant=tenant):
        await claim(emails, vector["value"], owner)
        assert await emails.owner(vector["value"]) == Owner(tenant=tenant, id=owner)
        await release(emails, None, owner)
    start = "email.a%2Eb" if tenant else "email"
    value = vector["value_id"]
    holder = vector["owner_id"]
    assert {record.subject: json.loads(record.data) async for record in log.replay()} == {
        "email.secret": {"check": vector["check"], "in_tenant": tenant is not None},
        f"{start}.{value}.Claimed": {"tenant": tenant, "owner": owner},
        f"{start}.{holder}.Gained": {"value": value},
        f"{start}.{value}.Released": {},
        f"{start}.{holder}.Lost": {"values": [value]},
    }
