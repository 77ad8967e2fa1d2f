"""Reading an export file, as often as an import needs to."""

import asyncio
import io
import json
import os
import re
import stat
import sys
import tempfile
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import IO, Any, NamedTuple

from pydantic_core import from_json

from natsoc._cli.shared.export_file import lines
from natsoc._cli.shared.terminal import progress
from natsoc._errors import InvalidInput
from natsoc._format.record import Record
from natsoc._log.read.commits import Grouper

_ESCAPED = len(r"\u0000")
"""The most characters that one byte of a message can take in JSON."""
_LARGEST_PAYLOAD = 64 * 2**20


class FileCommit(NamedTuple):
    """A commit of the file, with the line number of each of its messages."""

    records: list[Record]
    lines: list[int]


class Archive:
    """An open export file. Each pass over it begins at its start, and checks every line."""

    def __init__(self, name: str, file: IO[bytes]) -> None:
        self.name = name
        self.max_message = _LARGEST_PAYLOAD
        self._file = file
        self._size, self._modified = self._stat()
        encoding = json.detect_encoding(file.read(4))
        self._text = io.TextIOWrapper(file, encoding, errors="surrogateescape")

    def fault(self, line: int, cause: object) -> InvalidInput:
        return InvalidInput(f"{self.name}, line {line}: {cause}")

    def check_unchanged(self) -> None:
        if self._stat() != (self._size, self._modified):
            raise InvalidInput(f"{self.name} changed during the import")

    def opening(self) -> lines.Opening:
        for number, fields in self._objects():
            version = fields.get("natsoc_export")
            if version is None:
                raise self.fault(number, "this is not the first line of a natsoc export")
            if type(version) is int and version != lines.FORMAT:
                raise self.fault(number, f"export format {version} is unknown; upgrade natsoc")
            try:
                return lines.validate(lines.Opening, fields)
            except InvalidInput as error:
                raise self.fault(number, error) from None
        raise InvalidInput(f"{self.name} is empty; give a file that natsoc export wrote")

    @contextmanager
    def reading(self, action: str) -> Iterator[AsyncIterator[FileCommit]]:
        """Pass over the file's commits. Only a pass that runs to its end shows that it is whole."""
        with progress(action, self._size) as reach:
            yield self._commits(reach)

    async def _commits(self, reach: Callable[[int], None]) -> AsyncIterator[FileCommit]:
        grouper = Grouper()
        numbers = deque[int]()

        def numbered(records: list[Record]) -> FileCommit:
            return FileCommit(records, [numbers.popleft() for _ in records])

        for index, (number, record) in enumerate(self.records()):
            numbers.append(number)
            for records in grouper.add(record):
                yield numbered(records)
            if index % 200 == 0:
                reach(self._file.tell())
                await asyncio.sleep(0)  # Let the loop answer the server's pings, and cancel us.
        for records in grouper.flush():
            yield numbered(records)

    def records(self) -> Iterator[tuple[int, Record]]:
        """Each message of the file, with its line number."""
        objects = self._objects()
        sequence = 0
        number, _ = next(objects, (0, None))  # `opening` checks the first line.
        for messages_before, (number, fields) in enumerate(objects):
            try:
                if "natsoc_end" in fields:
                    _check_count(lines.validate(lines.Closing, fields).messages, messages_before)
                    break
                record = lines.parse_record(fields)
                if record.sequence <= sequence:
                    raise InvalidInput(
                        f"sequence {record.sequence} comes after {sequence}, so lines were "
                        "repeated or reordered"
                    )
            except InvalidInput as error:
                raise self.fault(number, error) from None
            sequence = record.sequence
            yield number, record
        else:
            raise self.fault(number, "the file ends without its closing line, so it was cut short")
        for number, _ in objects:
            raise self.fault(number, "there is more after the closing line; import one export")

    def _objects(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """The JSON object on each line that is not blank, with the line's number."""
        limit = _ESCAPED * self.max_message + 2**16
        self._text.seek(0)
        for number in count(1):
            try:
                line = self._text.readline(limit)
                _check_one_object(line)
                if len(line) == limit:
                    raise InvalidInput(
                        f"the line is too long for a message of at most {self.max_message:,} "
                        "bytes (max_payload or max_msg_size)"
                    )
                if not line:
                    return
                if line.isspace():
                    continue
                fields = from_json(line.rstrip().encode(), allow_inf_nan=False)
            except UnicodeError:
                raise self.fault(number, "this is not UTF-8 text; is it compressed?") from None
            except InvalidInput as error:
                raise self.fault(number, error) from None
            except ValueError as error:
                cause = str(error).replace("line 1 ", "")
                if not line.lstrip().startswith("{"):
                    cause = f"it starts with {line.lstrip()[0]!r}; remove comments and other text"
                raise self.fault(number, f"this is not one whole JSON object: {cause}") from None
            if not isinstance(fields, dict):
                raise self.fault(number, "this is not a JSON object")
            yield number, fields

    def _stat(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns


def _check_one_object(line: str) -> None:
    """Recognise the two other forms in which tools save JSON, and say how to convert them."""
    text = line.strip()
    if re.match(r"\[\s*([{\]]|$)", text):
        form = "is a JSON array"
        cure = "jq -c '.[]'"
    elif text.startswith("{") and text.endswith(("{", "[", ",")) and line.endswith("\n"):
        form = "is not one whole JSON object, as in pretty-printed JSON"
        cure = "jq -c ."
    else:
        return
    raise InvalidInput(
        f"this {form}, but an export has one object on each line; give the file as natsoc export "
        f"wrote it, or convert it with: {cure} FILE"
    )


def _check_count(promised: int, found: int) -> None:
    if promised != found:
        raise InvalidInput(
            f"the closing line counts {promised:,} messages but the file has {found:,}; if it was "
            "edited on purpose, correct that count"
        )


@contextmanager
def open_archive(name: str) -> Iterator[Archive]:
    """Open a file, or standard input for `-`. A pipe can be read only once, so it is copied."""
    with ExitStack() as stack:
        file: IO[bytes] = sys.stdin.buffer if name == "-" else stack.enter_context(open(name, "rb"))
        if name == "-" or not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            copy = stack.enter_context(tempfile.TemporaryFile())
            _copy_pipe(file, copy)
            file = copy
        yield Archive("standard input" if name == "-" else name, file)


def _copy_pipe(pipe: IO[bytes], copy: IO[bytes]) -> None:
    """Stop at a line that is too long for any message, since such input may never end."""
    since_line_end = 0
    while since_line_end < _ESCAPED * _LARGEST_PAYLOAD:
        block = pipe.read(2**20)
        if not block:
            break
        copy.write(block)
        since_line_end = 0 if b"\n" in block else since_line_end + len(block)
    copy.seek(0)
