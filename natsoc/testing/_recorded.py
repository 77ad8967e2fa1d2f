"""Events as a handler gets them, made with no server."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from natsoc._checks import check_count, check_time
from natsoc._domain.context import event_headers
from natsoc._domain.event import E, Event, Recorded
from natsoc._domain.values.payload import Payload
from natsoc._errors import InvalidInput
from natsoc._format import headers
from natsoc._format.commits import COMMIT, new_commit_id
from natsoc._format.events import VERSION
from natsoc._format.ids import Id, escape, id_text
from natsoc._format.record import Record
from natsoc._format.tenants import SEPARATOR, full_id
from natsoc._format.times import to_nanoseconds
from natsoc._format.tokens import Origin

_NAME = "test"


def recorded(
    event: E,
    *,
    aggregate_id: Id = "1",
    tenant: Id | None = None,
    version: int = 1,
    metadata: Mapping[str, Any] | None = None,
    time: datetime | None = None,
) -> Recorded[E]:
    """`event` as a handler would get it from a store named `test`, with a new event id.

    The event goes through JSON, and takes the present `context`, as it would in a store. Its
    sequence is `version`, and `time` defaults to now. With a `tenant`, the store is `per_tenant`.
    """
    if not isinstance(event, Event):
        raise InvalidInput(f"recorded takes an Event, not {event!r:.60}")
    tenant_id = None if tenant is None else id_text(tenant, "a tenant")
    id = full_id(tenant_id, id_text(aggregate_id))
    version = check_count("version", version, least=1)
    stored_at = to_nanoseconds(datetime.now(UTC) if time is None else check_time("time", time))
    fields = {COMMIT: f"{new_commit_id()} 1 1", VERSION: str(version)}
    fields |= headers.from_lines(event_headers(metadata))
    data, as_read, _ = Payload(type(event)).write(event)
    subject = ".".join([_NAME, *map(escape, id.split(SEPARATOR)), event.__event_name__])
    block = headers.render(fields)
    record = Record(Origin.of(_NAME, None), subject, data, version, block, stored_at)
    return Recorded(record, as_read, _NAME, id, version)
