"""Tables. That of records is written as they come."""

import json
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, repeat

from rich.cells import cell_len, set_cell_size

from natsoc._cli.shared.terminal import printable
from natsoc._format.commits import read_stamp, same_commit
from natsoc._format.events import METADATA, VERSION, is_encrypted
from natsoc._format.headers import needle
from natsoc._format.record import Record, find_header

_TITLES = ("COMMIT", "SEQUENCE", "TIME (UTC)", "SUBJECT", "VERSION")
_WIDEST = 60
_VERSION, _METADATA = needle(VERSION), needle(METADATA)


class Table:
    def __init__(self, shows_metadata: bool) -> None:
        self._shows_metadata = shows_metadata
        self._columns = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
        self._titles = (*_TITLES, "METADATA", "DATA") if shows_metadata else (*_TITLES, "DATA")
        self._widths = [0] * (len(self._titles) - 1)
        self._previous: Record | None = None

    def lines(self, records: Sequence[Record], branches: Iterable[str] = ()) -> Iterator[str]:
        """`branches` has what to draw before each record's subject."""
        rows: list[Sequence[str]] = [self._titles] if records and not self._previous else []
        for record, branch in zip(records, chain(branches, repeat("")), strict=False):
            rows.append(self._cells(record, branch))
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

    def _cells(self, record: Record, branch: str) -> Sequence[str]:
        if self._previous and same_commit(self._previous, record):
            commit = "  +"
        else:
            commit = stamp.commit[:8] if (stamp := read_stamp(record)) else "-"
        try:
            data = record.data.decode()[: self._columns and self._columns + 20]
        except UnicodeDecodeError:
            data = f"<{len(record.data):,} bytes: {record.data[:16].hex(' ')}>"
        if is_encrypted(record):  # Its payload has only the replacements.
            data = f"<encrypted> {data}"
        time = record.time.isoformat(" ", "milliseconds")[:23]
        version = (find_header(record, _VERSION) or b"-").decode(errors="replace")[:20]
        cells = [commit, str(record.sequence), time, branch + record.subject, version]
        if self._shows_metadata:
            cells.append(_metadata(record))
        return [printable(cell) for cell in (*cells, data)]


def _metadata(record: Record) -> str:
    """It is stored in ASCII, and shown with its own letters, like the data."""
    stored = (find_header(record, _METADATA) or b"-").decode(errors="replace")
    try:
        return json.dumps(json.loads(stored), ensure_ascii=False, separators=(",", ":"))
    except (ValueError, RecursionError):
        return stored
