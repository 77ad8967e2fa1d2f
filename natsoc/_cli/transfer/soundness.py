"""What a server would store, but natsoc could not read as it was meant. `import` refuses it."""

import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from natsoc._cli.shared.aggregates import Aggregates
from natsoc._cli.transfer.versions import Fault, check_versions
from natsoc._errors import DecodeError
from natsoc._format.commits import COMMIT, ID, event_id, read_stamp
from natsoc._format.events import METADATA, REVISION, TYPE, VERSION, stored_metadata, stored_version
from natsoc._format.headers import needle
from natsoc._format.keys import KEY, PERMANENT
from natsoc._format.personal import MARKED, PERSONAL
from natsoc._format.record import TIME, Record, find_header
from natsoc._format.removals import REMOVED, is_removal
from natsoc._format.tenants import PER_TENANT, is_per_tenant
from natsoc._format.zones import ZONES

_NAMES = {
    name.lower(): name
    for name in (
        COMMIT,
        ID,
        KEY,
        MARKED,
        METADATA,
        PER_TENANT,
        PERSONAL,
        REMOVED,
        REVISION,
        TIME,
        TYPE,
        VERSION,
        ZONES,
    )
}
_KEY = re.compile(rf"[0-9a-f]{{24}}|[0-9a-f]{{32}}( {PERMANENT})?")
_KEY_HEADER = needle(KEY)
_ROWS = "SELECT place, subject, version, is_removal FROM messages ORDER BY place"
_OTHER_COMMIT = "SELECT place FROM keys WHERE id = ? AND commit_id != ?"
_FIRST_REPEAT = """
    SELECT place, id FROM messages
    JOIN (SELECT id, min(place) AS first FROM messages GROUP BY id HAVING count(*) > 1) USING (id)
    WHERE place > first ORDER BY place LIMIT 1
"""


class Soundness:
    """Takes a file's commits in order, and judges at the end, when all its layouts are learnt.

    Until then it notes each message in a temporary database, so that memory does not grow. A
    message's *place* is its line number in an import, and its sequence in an export.
    """

    def __init__(self, aggregates: Aggregates, notes: sqlite3.Connection) -> None:
        self.other_layouts: list[str] = []
        """First tokens under which the versions fit only a layout that nothing names."""
        self._aggregates = aggregates
        self._notes = notes
        self._faults: list[Fault] = []
        self._has_index = False
        notes.execute(
            "CREATE TABLE messages (place INTEGER PRIMARY KEY, subject, version, is_removal, id)"
        )
        notes.execute("CREATE TABLE keys (id PRIMARY KEY, place, commit_id) WITHOUT ROWID")

    def add(self, commit: Sequence[Record], places: Sequence[int]) -> None:
        self._aggregates.learn(commit)
        for record, place in zip(commit, places, strict=True):
            cause = None if self._faults else _header_fault(record)
            if cause:
                self._faults.append(Fault(place, cause))
            row = (
                place,
                record.subject,
                stored_version(record),
                is_removal(record),
                event_id(record),
            )
            self._notes.execute("INSERT INTO messages VALUES (?, ?, ?, ?, ?)", row)
        key = _permanent_key(commit[0]) if commit else None
        if key:
            key_id, commit_id = key
            self._notes.execute(
                "INSERT OR IGNORE INTO keys VALUES (?, ?, ?)", (key_id, places[0], commit_id)
            )

    def find_clash(self, stored: Record) -> Fault | None:
        """Find a message of the file with the same event id as `stored`, or the same key.

        `stored` is a message that the stream has and the file lacks. Add the whole file first.
        """
        notes = self._notes
        if not self._has_index:
            notes.execute("CREATE INDEX ids ON messages (id)")
            self._has_index = True
        id = event_id(stored)
        there = f"the stream has, at sequence {stored.sequence},"
        for (place,) in notes.execute("SELECT place FROM messages WHERE id = ?", (id,)):
            return Fault(place, f"{there} another message with the id {id!r:.80}; make it unique")
        if key := _permanent_key(stored):
            for (place,) in notes.execute(_OTHER_COMMIT, key):
                return Fault(place, f"{there} another commit with this one's key; leave this out")
        return None

    def first_fault(self) -> Fault | None:
        faults, self.other_layouts = check_versions(
            lambda: self._notes.execute(_ROWS), self._aggregates
        )
        for place, id in self._notes.execute(_FIRST_REPEAT):
            faults.append(Fault(place, f"an earlier message has the id {id!r:.80}; make it unique"))
        return min([*self._faults, *faults], key=lambda fault: fault.place, default=None)


@contextmanager
def open_soundness(aggregates: Aggregates) -> Iterator[Soundness]:
    try:
        # With no name, SQLite makes a private file once its cache is full, and removes it again.
        with closing(sqlite3.connect("")) as notes:
            yield Soundness(aggregates, notes)
    except sqlite3.Error as error:
        raise OSError(f"cannot use a temporary file: {error}; set TMPDIR") from None


def _permanent_key(record: Record) -> tuple[bytes, str] | None:
    """The permanent key that the record carries, if any, and the id of its commit."""
    key = find_header(record, _KEY_HEADER)
    stamp = read_stamp(record) if key and key.endswith(PERMANENT.encode()) else None
    return (key, stamp.commit) if key and stamp else None


def _header_fault(record: Record) -> str | None:
    headers = record.stored_headers
    for name in headers:
        proper = _NAMES.get(name.lower(), name)
        if proper != name:
            return f"header {name} would be ignored; spell it {proper}"
    if KEY in headers and not _KEY.fullmatch(headers[KEY]):
        return f"header {KEY} is {headers[KEY]!r:.60}, not a key's id in lower-case hex; correct it"
    if REMOVED in headers and not is_removal(record):
        return f"header {REMOVED} does not name this message's aggregate; correct its filters"
    if PER_TENANT in headers and not is_per_tenant(record):
        return f"header {PER_TENANT} does not fit this message's subject; correct its filter"
    if METADATA in headers:
        try:
            stored_metadata(record)
        except DecodeError:
            return f"header {METADATA} is not a JSON object; correct it"
    return None
