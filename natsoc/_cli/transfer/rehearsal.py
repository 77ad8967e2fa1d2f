"""What `import` will say of the file that `export` is writing."""

import sqlite3
from collections.abc import Iterator

from natsoc._cli.shared.export_file import lines
from natsoc._cli.shared.terminal import plural
from natsoc._cli.transfer.soundness import Soundness
from natsoc._format.commits import read_stamp
from natsoc._format.headers import needle
from natsoc._format.record import Record, check_headers, find_header
from natsoc._format.subjects import check_subject, matcher


class Rehearsal:
    """Takes the exported commits in order, makes import's checks, and gives warnings at the end."""

    def __init__(self, subjects: list[str], soundness: Soundness) -> None:
        self._is_inside = matcher(subjects)
        self._soundness = soundness
        self._outside = ""
        """The first subject that is not among the stream's own."""
        self._odd = 0
        """How many messages cannot be imported exactly."""
        self._why_odd = ""
        self._why_unchecked = ""

    def add(self, commit: list[Record]) -> None:
        readable = [record for record in commit if self._is_readable(record)]
        for record in commit:
            if not self._outside and not self._is_inside(record.subject):
                self._outside = record.subject
        try:
            if not self._why_unchecked:
                self._soundness.add(readable, [record.sequence for record in readable])
        except sqlite3.Error as error:  # A full temporary folder must not cost a backup.
            self._why_unchecked = str(error)

    def warnings(self) -> Iterator[str]:
        if self._odd:
            yield f"{plural(self._odd, 'message')} cannot be imported exactly; {self._why_odd}"
        if self._outside:
            yield (
                f"import will need --subject to create the stream, since {self._outside} is not "
                "among this one's subjects"
            )
        try:
            fault = None if self._why_unchecked else self._soundness.first_fault()
            if fault:
                yield (
                    "import will refuse this file without --as-is; at sequence "
                    f"{fault.place}, {fault.cause}"
                )
        except sqlite3.Error as error:
            self._why_unchecked = str(error)
        if self._why_unchecked:
            yield f"versions and ids were not checked: {self._why_unchecked}; set TMPDIR"

    def _is_readable(self, record: Record) -> bool:
        """The server stores some subjects and headers that an import would not write."""
        try:
            lines.check_readable(record)
            if read_stamp(record) is None:
                check_subject(record.subject)
                check_headers(record)
                _check_not_joined(record)
        except ValueError as error:
            cause = "a header is not UTF-8" if isinstance(error, UnicodeError) else error
            self._odd += 1
            if not self._why_odd:
                self._why_odd = f"at sequence {record.sequence}, {cause}"
            return False
        return True


def _check_not_joined(record: Record) -> None:
    """natsoc reads the first value of a repeated header, but a file has them all, joined."""
    for name, value in record.stored_headers.items():
        if name.startswith("Natsoc-") and find_header(record, needle(name)) != value.encode():
            raise ValueError(f"header {name} is repeated")
