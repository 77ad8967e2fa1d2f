"""`natsoc parked` and `natsoc skip`."""

from collections.abc import Sequence
from typing import Annotated

import typer

from natsoc._checks import check_seconds
from natsoc._cli.projections.options import BucketName, ProjectionName
from natsoc._cli.shared.checkpoints import stored_checkpoint
from natsoc._cli.shared.connection import ServerOptions
from natsoc._cli.shared.options import A_PLACE, JsonOption, StreamName, WaitOption, Yes, parse_place
from natsoc._cli.shared.terminal import confirm, print_json, print_table, say
from natsoc._errors import InvalidInput, Unavailable
from natsoc._format.buckets import check_bucket_name
from natsoc._format.subjects import check_name
from natsoc._projections.live import ask_for_checkpoint
from natsoc._projections.parked import Parked, list_parked, skip_parked

_TITLES = ("STORE", "AGGREGATE", "POSITION", "EVENTS", "ATTEMPTS", "SINCE (UTC)", "ERROR")


async def parked(
    options: ServerOptions,
    stream: StreamName,
    name: ProjectionName,
    wait: WaitOption = 1.0,
    bucket: BucketName = None,
    json: JsonOption = False,
) -> None:
    """List the aggregates of which a projection has parked events."""
    check_name("projection", name)
    check_seconds("--wait", wait)
    check_bucket_name(bucket)
    async with options.open_stream(stream) as session:
        stored = await ask_for_checkpoint(session, name, wait)
        if stored is None:
            stored = await stored_checkpoint(session, bucket, name)
        if stored is None:
            raise Unavailable(
                f"no worker of projection {name} answered within {wait:g} s, and it has no "
                "checkpoint in the bucket; check the name with `natsoc projections`, or start one"
            )
        found = list_parked(session, stored)
    if json:
        for each in found:
            print_json(_json_fields(each))
    elif found:
        _print_parked(found)
    else:
        say(f"Projection {name} has nothing parked.")


def _json_fields(parked: Parked) -> dict[str, object]:
    tenant = {} if parked.tenant is None else {"tenant": parked.tenant}
    return {
        "store": parked.store,
        "aggregate_id": parked.aggregate_id,
        **tenant,
        "position": str(parked.position),
        "sequence": parked.position.sequence,
        "error": parked.error,
        "attempts": parked.attempts,
        "since": parked.since.isoformat(),
        "count": parked.count,
    }


def _print_parked(found: Sequence[Parked]) -> None:
    has_tenants = any(each.tenant for each in found)
    rows = []
    for each in found:
        row = [
            each.store,
            each.aggregate_id,
            each.position.sequence,
            each.count,
            each.attempts,
            f"{each.since:%Y-%m-%d %H:%M:%S}",
            each.error or None,
        ]
        rows.append([each.tenant, *row] if has_tenants else row)
    print_table(("TENANT", *_TITLES) if has_tenants else _TITLES, rows)


async def skip(
    options: ServerOptions,
    stream: StreamName,
    name: ProjectionName,
    position: Annotated[str, typer.Argument(metavar="POSITION", help=f"The event: {A_PLACE}.")],
    yes: Yes = False,
    json: JsonOption = False,
) -> None:
    """Have a projection's worker drop one parked event for good."""
    check_name("projection", name)
    place = parse_place("POSITION", position)
    async with options.open_stream(stream) as session:
        sequence = session.stream.check_place("POSITION", place)
        stored = await ask_for_checkpoint(session, name, session.connection.timeout)
        if stored is None:
            raise Unavailable(
                f"no worker of projection {name} answers; check the name with "
                "`natsoc projections`, or start one"
            )
        if not stored.is_parked(sequence):
            raise InvalidInput(
                f"projection {name} has not parked sequence {sequence}, so nothing was skipped; "
                "`natsoc parked` lists what it has"
            )
        record = await session.reader.record_at(sequence, session.deadline(), 0)
    what = f"sequence {sequence} ({record.subject if record else 'deleted from the stream'})"
    if not yes:
        confirm(f"Projection {name} will never handle {what}. Skip it?", "nothing was skipped")
    async with options.open_stream(stream) as session:

        async def is_parked() -> bool:
            stored = await ask_for_checkpoint(session, name, session.connection.max_silence)
            return stored is None or stored.is_parked(sequence)

        await skip_parked(session, name, sequence, is_parked)
    if json:
        print_json(
            {
                "name": name,
                "position": str(session.position(sequence)),
                "sequence": sequence,
                "subject": record.subject if record else None,
            }
        )
    else:
        say(f"Projection {name} no longer has {what} parked.")
