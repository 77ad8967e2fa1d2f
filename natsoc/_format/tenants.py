"""How a tenant becomes a part of an aggregate's identity.

Where an id comes in, it is joined to its tenant. The result is a *full id*: one text, by which
caches, buckets and projections name the aggregate without knowing of tenants. In a shared store
the full id is the id itself. It is split again where it leaves: in a subject, a key, a message or
a value that the application gets.
"""

from typing import NamedTuple

from natsoc._format.headers import needle
from natsoc._format.ids import escape, unescape
from natsoc._format.record import Record, find_header
from natsoc._format.subjects import matches

SEPARATOR = "\ud800"
"""Half of a surrogate pair. No tenant or id has one, and a text with one cannot be stored."""

PER_TENANT = "Natsoc-Per-Tenant"

_PER_TENANT = needle(PER_TENANT)


def full_id(tenant: str | None, id: str) -> str:
    return id if tenant is None else f"{tenant}{SEPARATOR}{id}"


def tenant_of(full: str) -> str | None:
    return full.rpartition(SEPARATOR)[0] or None


def own_id(full: str) -> str:
    """The id as the application knows it."""
    return full.rpartition(SEPARATOR)[2]


def quoted(full: str) -> str:
    """A full id in words, for an error or a log line."""
    tenant = tenant_of(full)
    return repr(full) if tenant is None else f"{own_id(full)!r} of tenant {tenant!r}"


def as_text(full: str) -> str:
    """A full id in a form that can be stored. A store's aggregates are put in order by this."""
    tenant = tenant_of(full)
    return full if tenant is None else f"{escape(tenant)}.{own_id(full)}"


class TenantFilter(NamedTuple):
    """The header by which a reader that lacks the store finds the tenant in an event's subject."""

    template: str
    """An aggregate's filter, with `{tenant}` and `{id}` in place of those."""

    @property
    def line(self) -> str:
        return f"{PER_TENANT}: {self.template}\r\n"

    @property
    def every(self) -> str:
        return self.template.replace("{tenant}", "*").replace("{id}", "*")

    def tenant_in(self, subject: str) -> str:
        place = self.template.split(".").index("{tenant}")
        return unescape(subject.split(".")[place])


def is_per_tenant(record: Record) -> bool:
    return _PER_TENANT in record._block and read_tenant_filter(record) is not None


def read_tenant_filter(record: Record) -> TenantFilter | None:
    """A header that is damaged, or does not fit the record's subject, counts as none."""
    value = find_header(record, _PER_TENANT)
    if not value:
        return None
    found = TenantFilter(value.decode(errors="replace"))
    placeholders = [token for token in found.template.split(".") if "{" in token]
    is_valid = placeholders == ["{tenant}", "{id}"] and ">" not in found.template[:-1]
    return found if is_valid and matches(found.every, record.subject) else None
