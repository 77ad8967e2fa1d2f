"""Records as a table that is written as they come."""

import shutil
import sys
from collections.abc import Iterator, Sequence

from rich.cells import cell_len, set_cell_size

from natsoc._cli.terminal import printable
from natsoc._format.commits import read_stamp, same_commit
from natsoc._format.events import VERSION
from natsoc._format.headers import needle
from natsoc._format.record import Record, find_header

_TITLES = ("COMMIT", "SEQUENCE", "TIME (UTC)", "SUBJECT", "VERSION", "DATA")
_WIDEST = 60
_VERSION = needle(VERSION)


class Table:
    def __init__(self) -> None:
        self._columns = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
        self._widths = [0] * (len(_TITLES) - 1)
        self._previous: Record | None = None

    def lines(self, records: Sequence[Record]) -> Iterator[str]:
        rows: list[Sequence[str]] = [_TITLES] if records and not self._previous else []
        for record in records:
            rows.append(self._cells(record))
            self._previous = record
        for at, width in enumerate(self._widths):
            self._widths[at] = min(max([width, *(cell_len(row[at]) for row in rows)]), _WIDEST)
        for *cells, data in rows:
            start = "".join(
                f"{cell}{' ' * (width - cell_len(cell))}  "
                for cell, width in zip(cells, self._widths, strict=True)
            )
            if self._columns and cell_len(data) > (
                room := max(self._columns - cell_len(start), 20)
            ):
                data = f"{set_cell_size(data, room - 3)}..."
            yield f"{start}{data}".rstrip()

    def _cells(self, record: Record) -> Sequence[str]:
        if self._previous and same_commit(self._previous, record):
            commit = "  +"
        else:
            commit = stamp.commit[:8] if (stamp := read_stamp(record)) else "-"
        try:
            data = record.data.decode()[: self._columns and self._columns + 20]
        except UnicodeDecodeError:
            data = f"<{len(record.data):,} bytes: {record.data[:16].hex(' ')}>"
        time = record.time.isoformat(" ", "milliseconds")[:23]
        version = (find_header(record, _VERSION) or b"-").decode(errors="replace")[:20]
        cells = (commit, str(record.sequence), time, record.subject, version, data)
        return [printable(cell) for cell in cells]
