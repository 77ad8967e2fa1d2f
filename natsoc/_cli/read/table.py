"""The table of messages that `natsoc read` prints."""

import json
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, repeat

from rich.cells import cell_len, set_cell_size

from natsoc._cli.shared.terminal import align, printable
from natsoc._format.commits import read_stamp, same_commit
from natsoc._format.events import METADATA, VERSION, is_encrypted
from natsoc._format.headers import needle
from natsoc._format.record import Record, find_header

_TITLES = ("COMMIT", "SEQUENCE", "TIME (UTC)", "SUBJECT", "VERSION")
_WIDEST = 60
"""A column grows no wider than this. A longer cell pushes the rest of its own row aside."""
_LEAST_DATA = 20
"""The data gets this many columns even where the terminal has no room for them."""
_VERSION = needle(VERSION)
_METADATA = needle(METADATA)


class Table:
    """Formats messages as they come, so its columns widen when later rows need it.

    On a terminal, the data is cut to fit the line.
    """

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
        for column, width in enumerate(self._widths):
            needed = max((cell_len(row[column]) for row in rows), default=0)
            self._widths[column] = min(max(width, needed), _WIDEST)
        for *cells, data in rows:
            start = align(cells, self._widths)
            if self._columns:
                room = max(self._columns - cell_len(start), _LEAST_DATA)
                if cell_len(data) > room:
                    data = f"{set_cell_size(data, room - 3)}..."
            yield f"{start}{data}".rstrip()

    def _cells(self, record: Record, branch: str) -> Sequence[str]:
        if self._previous and same_commit(self._previous, record):
            commit = "  +"
        elif stamp := read_stamp(record):
            commit = stamp.commit[:8]
        else:
            commit = "-"
        try:
            data = record.data.decode()
            if self._columns is not None:  # Spare `printable` what will be cut anyway.
                data = data[: self._columns + _LEAST_DATA]
        except UnicodeDecodeError:
            data = f"<{len(record.data):,} bytes: {record.data[:16].hex(' ')}>"
        if is_encrypted(record):  # The payload has replacements for the personal values.
            data = f"<encrypted> {data}"
        time = record.time.isoformat(" ", "milliseconds")[:23]
        version = (find_header(record, _VERSION) or b"-").decode(errors="replace")[:20]
        cells = [commit, str(record.sequence), time, branch + record.subject, version]
        if self._shows_metadata:
            cells.append(_metadata(record))
        return [printable(cell) for cell in (*cells, data)]


def _metadata(record: Record) -> str:
    """Metadata is stored as JSON in ASCII. Show its escapes as letters, as the data has them."""
    stored = (find_header(record, _METADATA) or b"-").decode(errors="replace")
    try:
        return json.dumps(json.loads(stored), ensure_ascii=False, separators=(",", ":"))
    except (ValueError, RecursionError):
        return stored
