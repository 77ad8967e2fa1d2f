"""`--tenant`: picking one tenant's events out of a stream, without the application's code."""

from collections.abc import Sequence
from typing import Annotated

import typer

from natsoc._cli.shared.aggregates import ANY_STORE, given_layout
from natsoc._cli.shared.terminal import plural, tell
from natsoc._format.events import has_version
from natsoc._format.ids import id_text
from natsoc._format.record import Record
from natsoc._format.subjects import matches
from natsoc._format.tenants import TenantFilter, read_tenant_filter

Tenant = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Only this tenant's events, and none of a shared store."),
]
TenantLayouts = Annotated[
    list[str] | None,
    typer.Option(
        "--layout",
        help="With --tenant: a layout that other programs write, such as "
        "'order.{tenant}.{id}.{type}'. Repeat it for several.",
    ),
]


class TenantsEvents:
    """Tells one tenant's events from all other messages of a stream.

    An event that natsoc wrote has a header that says which token of its subject is the tenant.
    Another program's event is judged by the layouts that such headers have shown so far, and by
    those given with `--layout`.
    """

    def __init__(self, tenant: str, templates: Sequence[str], stream: str) -> None:
        self._tenant = id_text(tenant, "--tenant")
        self._filters: dict[TenantFilter, None] = {}  # a set that keeps its order
        for template in templates:
            filter = given_layout(template, stream).tenant_filter
            if filter is None:
                raise typer.BadParameter(f"--layout {template} has no {{tenant}} before {{id}}")
            self._filters[TenantFilter(filter.template.replace(ANY_STORE, "*"))] = None
        self.keys_left_out = 0
        """Counts the keys of purged commits, whose markers do not name a tenant."""
        self._found = 0
        self._unknown = 0

    def has(self, record: Record) -> bool:
        if filter := read_tenant_filter(record):
            self._filters[filter] = None
        else:
            filter = next((f for f in self._filters if matches(f.every, record.subject)), None)
        if filter is None:
            if not has_version(record):  # natsoc did not write it, so it could be a tenant's.
                self._unknown += 1
            return False
        if filter.tenant_in(record.subject) != self._tenant:
            return False
        self._found += 1
        return True

    def report(self) -> None:
        """Warn of what may have been the tenant's and was left out, and of an empty result."""
        if self._unknown:
            tell(
                f"warning: left out {plural(self._unknown, 'message')} with no sign of a tenant; "
                "if another program writes tenants' events, give its --layout"
            )
        if self.keys_left_out:
            tell(
                f"warning: left out {plural(self.keys_left_out, 'key')} of any tenant's purged "
                "commits; a copy would not recognise their repeats"
            )
        if not self._found:
            tell(f"warning: found no event of tenant {self._tenant!r} among the messages read")


def choose_tenant(
    tenant: str | None, templates: Sequence[str] | None, stream: str
) -> TenantsEvents | None:
    """Interpret `--tenant` and `--layout`. `None` means that no message is to be left out."""
    if tenant is None and templates:
        raise typer.BadParameter("--layout needs --tenant")
    return None if tenant is None else TenantsEvents(tenant, templates or (), stream)
