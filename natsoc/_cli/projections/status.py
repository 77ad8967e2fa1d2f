"""`natsoc projections`."""

from time import time_ns
from typing import Annotated, Any

import typer

from natsoc._checks import check_seconds
from natsoc._cli.projections.options import BucketName
from natsoc._cli.shared.checkpoints import stored_reports
from natsoc._cli.shared.connection import ServerOptions
from natsoc._cli.shared.durations import format_duration
from natsoc._cli.shared.options import JsonOption, StreamName, WaitOption
from natsoc._cli.shared.terminal import print_json, print_table, say
from natsoc._format.buckets import check_bucket_name, default_bucket
from natsoc._format.record import stored_time
from natsoc._format.times import to_datetime
from natsoc._log.session import Session
from natsoc._projections.live import Report, survey

_PURPOSES = ("checkpoints", "timers")
_TITLES = ("NAME", "WORKER", "STATE", "POSITION", "LAG", "BEHIND", "PARKED", "LAST ERROR")


async def projections(
    options: ServerOptions,
    stream: StreamName,
    wait: WaitOption = 1.0,
    all: Annotated[
        bool, typer.Option("--all", help="Also list those in the bucket that nobody runs.")
    ] = False,
    bucket: BucketName = None,
    check: Annotated[
        bool,
        typer.Option(
            "--check", help="As --all, and exit 1 if one is failing, lost or has parked events."
        ),
    ] = False,
    json: JsonOption = False,
) -> int:
    """List the projections that are running on a stream."""
    check_seconds("--wait", wait)
    all |= check
    if check_bucket_name(bucket) and not all:
        raise typer.BadParameter("--bucket needs --all")
    async with options.open_stream(stream) as session:
        # The head comes first, or what is written during the wait would count as lag.
        head, _ = await session.head(">", session.deadline())
        asked_at = time_ns()
        reports = await survey(session, wait)
        if all:
            running = {report.name for report in reports}
            defaults = [default_bucket(purpose, stream) for purpose in _PURPOSES]
            buckets = [bucket] if bucket else defaults
            for name in buckets:
                reports += await stored_reports(session, name, running)
        reports.sort(key=lambda each: (each.name, each.state == "standby", each.worker or ""))
        rows = [await _row(session, report, head, asked_at) for report in reports]
    if json:
        for row in rows:
            print_json(row)
    elif rows:
        _print(rows, reports)
    else:
        stored = ", and none has a checkpoint in the bucket" if all else ""
        say(f"No projection on {stream} answered within {wait:g} s{stored}.")
    return 1 if check and any(map(_is_in_trouble, reports)) else 0


def _is_in_trouble(report: Report) -> bool:
    return report.state in ("failing", "lost") or bool(report.error or report.parked)


async def _row(session: Session, report: Report, head: int, now: int) -> dict[str, Any]:
    """One worker's status, as `--json` gives it."""
    position = report.position
    stuck = report.stuck
    seconds = await _seconds_behind(session, position.sequence, head, now) if position else None
    return {
        "name": report.name,
        "worker": report.worker,
        "state": report.state,
        "position": str(position) if position else None,
        "sequence": position.sequence if position else None,
        "lag": max(0, head - position.sequence) if position else None,
        "error": report.error,
        "lag_seconds": seconds,
        "parked": report.parked,
        "stuck_subject": stuck.subject if stuck else None,
        "stuck_sequence": stuck.sequence if stuck and stuck.sequence else None,
        "stuck_since": to_datetime(stuck.since).isoformat() if stuck else None,
        "warning": report.warning,
    }


async def _seconds_behind(session: Session, sequence: int, head: int, now: int) -> float | None:
    """The age of the first message after the checkpoint at `sequence`."""
    if sequence >= head:
        return 0.0
    following = await session.reader.next_match(">", sequence, session.deadline(), head)
    if following is None:
        return None
    return round(max(0, now - stored_time(following)) / 1e9, 3)


def _print(rows: list[dict[str, Any]], reports: list[Report]) -> None:
    lines = []
    for row in rows:
        first = [row[field] for field in ("name", "worker", "state", "sequence", "lag")]
        behind = None if row["lag_seconds"] is None else format_duration(row["lag_seconds"])
        lines.append([*first, behind, row["parked"], row["error"]])
    print_table(_TITLES, lines)
    for report in reports:
        if stuck := report.stuck:
            since = to_datetime(stuck.since)
            age = max(0, time_ns() - stuck.since) / 1e9
            place = f" at sequence {stuck.sequence}" if stuck.sequence else ""
            say(
                f"{report.name} is stuck on {stuck.subject}{place}, since "
                f"{since:%Y-%m-%d %H:%M:%S} UTC ({format_duration(age)})."
            )
    for warning in dict.fromkeys(report.warning for report in reports if report.warning):
        say(warning, "warning: ", "yellow")
