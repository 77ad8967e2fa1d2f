"""For the data of the service's first release. A new service needs none of this."""

from hashlib import sha256
from typing import Any

import sqlalchemy as sa

from natsoc import EventStore, KeyReused, Position


async def check_repeat(
    store: EventStore[Any], id: str, position: Position | None, fingerprint: str
) -> None:
    """Raise `KeyReused` if the first release stored the command at `position` with another body.

    That release gave natsoc no fingerprint. It kept a digest of the body in the event's metadata.
    """
    (event,) = (await store.read(id, until=position, last=1)).events
    stored = event.metadata.get("request")
    if stored is not None and stored != sha256(fingerprint.encode()).hexdigest()[:32]:
        raise KeyReused("the key was first used with another body")


def add_columns(db: sa.Connection) -> None:
    """Add the columns that the first release's table lacks."""
    present = {column["name"] for column in sa.inspect(db).get_columns("orders")}
    for name in ("pay_by", "address"):
        if name not in present:
            db.exec_driver_sql(f"ALTER TABLE orders ADD COLUMN {name} TEXT")
