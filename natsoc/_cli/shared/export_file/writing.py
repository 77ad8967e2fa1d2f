"""Writing an export file, so that it is whole and on disk, or else not there."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from natsoc._cli.shared.export_file import lines
from natsoc._errors import InvalidInput
from natsoc._format.record import Record
from natsoc._log.session import Stream


class ExportWriter:
    """Writes the lines of an export: the opening one at once, and the closing one at `finish`."""

    def __init__(self, output: TextIO, stream: Stream) -> None:
        self.count = 0
        self._output = output
        opening = lines.Opening(
            natsoc_export=lines.FORMAT, stream=stream.name, subjects=stream.own_subjects
        )
        print(lines.dump(opening.model_dump()), file=output)

    def add(self, records: Iterable[Record]) -> None:
        for record in records:
            self._output.write(f"{lines.format_line(record)}\n")
            self.count += 1

    def finish(self) -> None:
        closing = lines.Closing(natsoc_end=True, messages=self.count)
        print(lines.dump(closing.model_dump()), file=self._output)


@contextmanager
def whole_file(given: Path, force: bool) -> Iterator[TextIO]:
    """The file appears under its name only when it is complete and on disk."""
    path = given.resolve()
    taken = InvalidInput(f"{given} exists; give --force to replace it")
    if path.exists() and not force:
        raise taken
    try:
        descriptor, draft = tempfile.mkstemp(".partial", f"{path.name:.50}.", path.parent)
        try:
            with open(descriptor, "w", encoding="ascii", newline="\n") as output:
                yield output
                output.flush()
                os.fsync(descriptor)
            if force and path.exists():
                shutil.copymode(path, draft)
            if force:
                os.replace(draft, path)
            else:
                _place(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)
    except FileExistsError:
        raise taken from None
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(given)) from None
    sync_folder(path.parent)


def _place(draft: str, path: Path) -> None:
    """Give the draft its name. Unlike a rename, a link fails if the name was taken meanwhile."""
    try:
        os.link(draft, path)
    except OSError:  # Some file systems have no links.
        if path.exists():
            raise FileExistsError(errno.EEXIST) from None
        os.rename(draft, path)


def sync_folder(folder: Path) -> None:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError:  # Not every system can sync a folder, and the file itself is on disk.
        pass
