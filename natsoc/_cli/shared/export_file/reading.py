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
_LARGEST_PAYLOAD = 64 * 2**20


class FileCommit(NamedTuple):
    records: list[Record]
    lines: list[int]


class Archive:
    def __init__(self, name: str, file: IO[bytes]) -> None:
        self.name = name
        self.max_message = _LARGEST_PAYLOAD
        self._file = file
        self._state = self._stat()
        encoding = json.detect_encoding(file.read(4))
        self._text = io.TextIOWrapper(file, encoding, errors="surrogateescape")

    def fault(self, line: int, cause: object) -> InvalidInput:
        return InvalidInput(f"{self.name}, line {line}: {cause}")

    def check_unchanged(self) -> None:
        if self._stat() != self._state:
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
        """One pass over the file. Only its normal end shows that the file is whole."""
        with progress(action, self._state[0]) as reach:
            yield self._commits(reach)

    async def _commits(self, reach: Callable[[int], None]) -> AsyncIterator[FileCommit]:
        grouper, numbers = Grouper(), deque[int]()

        def numbered(records: list[Record]) -> FileCommit:
            return FileCommit(records, [numbers.popleft() for _ in records])

        for index, (number, record) in enumerate(self.records()):
            numbers.append(number)
            for records in grouper.add(record):
                yield numbered(records)
            if index % 200 == 0:
                reach(self._file.tell())
                await asyncio.sleep(0)  # for the server's pings, and for signals
        for records in grouper.flush():
            yield numbered(records)

    def records(self) -> Iterator[tuple[int, Record]]:
        """Each after its line's number."""
        objects, messages, sequence = self._objects(), 0, 0
        number, _ = next(objects, (0, None))
        for number, fields in objects:
            try:
                if "natsoc_end" in fields:
                    _check_count(lines.validate(lines.Closing, fields).messages, messages)
                    break
                record = lines.parse_record(fields)
                if record.sequence <= sequence:
                    raise InvalidInput(
                        f"sequence {record.sequence} comes after {sequence}, so lines were "
                        "repeated or reordered"
                    )
            except InvalidInput as error:
                raise self.fault(number, error) from None
            messages, sequence = messages + 1, record.sequence
            yield number, record
        else:
            raise self.fault(number, "the file ends without its closing line, so it was cut short")
        for number, _ in objects:
            raise self.fault(number, "there is more after the closing line; import one export")

    def _objects(self) -> Iterator[tuple[int, dict[str, Any]]]:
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
    """Name the two forms in which other tools save JSON."""
    text = line.strip()
    if re.match(r"\[\s*([{\]]|$)", text):
        form, cure = "is a JSON array", "jq -c '.[]'"
    elif text.startswith("{") and text.endswith(("{", "[", ",")) and line.endswith("\n"):
        form, cure = "is not one whole JSON object, as in pretty-printed JSON", "jq -c ."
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
    """A pipe is copied to a temporary file first, since it can be read only once."""
    with ExitStack() as stack:
        file: IO[bytes] = sys.stdin.buffer if name == "-" else stack.enter_context(open(name, "rb"))
        if name == "-" or not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            pipe, file, unbroken = file, stack.enter_context(tempfile.TemporaryFile()), 0
            while unbroken < _ESCAPED * _LARGEST_PAYLOAD and (block := pipe.read(2**20)):
                file.write(block)
                unbroken = 0 if b"\n" in block else unbroken + len(block)
            file.seek(0)
        yield Archive("standard input" if name == "-" else name, file)
