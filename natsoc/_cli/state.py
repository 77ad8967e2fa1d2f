"""`natsoc state`."""

import json as json_text
from typing import Annotated, Any

import typer
from pydantic_core import to_jsonable_python

from natsoc._cli.shared.application import find_repository
from natsoc._cli.shared.connection import ServerOptions
from natsoc._cli.shared.options import A_TIME, JsonOption, StreamName, parse_until
from natsoc._cli.shared.terminal import print_json, printable, say
from natsoc._domain.history.events import open_history
from natsoc._domain.history.loading import replay
from natsoc._domain.removal import purged, removed
from natsoc._errors import InvalidInput
from natsoc._format.ids import id_text
from natsoc._format.tenants import full_id, own_id, quoted
from natsoc._format.tokens import Position

_AN_END = f"a version, a position token, or {A_TIME}"


async def state(
    options: ServerOptions,
    stream: StreamName,
    id: Annotated[str, typer.Argument(metavar="ID", help="The aggregate's id, not escaped.")],
    target: Annotated[
        str, typer.Option("--with", metavar="MODULE:NAME", help="The Repository that folds it.")
    ],
    until: Annotated[str | None, typer.Option(help=f"Show it as of {_AN_END}.")] = None,
    tenant: Annotated[
        str | None, typer.Option(metavar="NAME", help="Whose it is, in a per_tenant store.")
    ] = None,
    json: JsonOption = False,
) -> None:
    """Show an aggregate's state, folded from its events by the application's code."""
    end = None if until is None else parse_until(until, _AN_END)
    states = find_repository(target, stream)
    store = states.codec.store
    per_tenant = states.codec.tenancy.per_tenant
    if per_tenant and tenant is None:
        raise typer.BadParameter(f"store {store} is per_tenant, so give --tenant")
    if not per_tenant and tenant is not None:
        raise typer.BadParameter(f"store {store} is shared, so leave out --tenant")
    tenant_id = None if tenant is None else id_text(tenant, "--tenant")
    id = full_id(tenant_id, id_text(id))
    filter = states.codec.layout.filter(id)
    async with options.open_stream(stream) as session:
        floor = session.stream.check_position(end) if isinstance(end, Position) else 0
        history = await open_history(session, filter, session.deadline(), floor)
        await states.codec.check_found(session, id, history.head, session.deadline())
        if history.head is None:
            raise InvalidInput(f"{store} {quoted(id)} has no events; check the id")
        if history.is_removed and end is None:
            error = removed(store, id)
            error.add_note("--until shows an earlier state")
            raise error
        version, records = await history.select(0, end, None)
        if history.is_purged:
            raise purged(store, id)
        value = to_jsonable_python(
            await replay(states, session, records, session.deadline()),
            fallback=_members,
            bytes_mode="base64",
            inf_nan_mode="strings",
        )
    position = str(records[-1][1].position) if records else None
    if json:
        names = {"store": store, "tenant": tenant, "id": own_id(id)}
        print_json({**names, "version": version, "position": position, "state": value})
    else:
        say(f"{store} {quoted(id)} at version {version}:")
        for line in json_text.dumps(value, indent=2, ensure_ascii=False).split("\n"):
            print(printable(line))


def _members(value: Any) -> object:
    """What to show of an object that pydantic cannot serialise."""
    return getattr(value, "__dict__", None) or repr(value)
