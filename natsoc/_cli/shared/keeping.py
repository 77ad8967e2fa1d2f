"""The file that keeps what `purge` or `repair` is about to delete.

A file that exists is never written to: it may be all that is left of some events. It is taken to be
the file of an earlier run, and must hold each message that is to be deleted.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import filterfalse
from pathlib import Path

import typer

from natsoc._cli.shared.export_file.reading import Archive, open_archive
from natsoc._cli.shared.export_file.writing import ExportWriter, sync_folder, whole_file
from natsoc._errors import InvalidInput
from natsoc._format.commits import COMMIT, ID, event_id
from natsoc._format.record import TIME, Record
from natsoc._format.removals import is_removal
from natsoc._log.session import Stream

Keep = Callable[[list[Record]], None]
"""Takes the events of one commit, in stream order."""


class _NothingKept(Exception):
    """Leaves `whole_file` early, so that no empty export is made."""


def check_path(name: str | None) -> Path | None:
    """The path that `--to` names."""
    if name is None:
        return None
    path = Path(name)
    if name in ("", "-") or (path.exists() and not path.is_file()):
        raise typer.BadParameter("--to takes the path of a plain file, which can be synced to disk")
    return path


def records_in(path: Path) -> Iterator[Record]:
    with open_archive(str(path)) as archive:
        yield from _read_kept(archive)


@contextmanager
def kept_in(path: Path | None, stream: Stream, *, dry_run: bool) -> Iterator[Keep]:
    """Yield a `Keep` that writes to a new file, or checks against the file that exists.

    If the block ends without an error, the file holds all that was kept, and is on disk. Without a
    path nothing is kept, and a dry run makes no new file.
    """
    if path and path.exists():
        with open_archive(str(path)) as archive:
            rest = _read_kept(archive)
            yield lambda records: _check_kept(path, rest, records)
            for _ in rest:  # Only its closing line shows that the file is whole.
                pass
            archive.check_unchanged()
        with path.open("rb") as file:  # It may be a copy, which nothing has synced.
            os.fsync(file.fileno())
        sync_folder(path.resolve().parent)
    elif path and not dry_run:
        with suppress(_NothingKept), whole_file(path, force=False) as output:
            writer = ExportWriter(output, stream)
            yield writer.add
            if not writer.count:
                raise _NothingKept
            writer.finish()
    else:
        yield lambda _: None


def incomplete_file(path: Path, lacks: str) -> InvalidInput:
    return InvalidInput(f"{path} exists, and lacks {lacks}; give --to another name")


def _read_kept(archive: Archive) -> Iterator[Record]:
    try:
        archive.opening()
        for _, record in archive.records():
            yield record
    except InvalidInput as error:
        error.add_note("that file exists and is never replaced, so give --to another name")
        raise


def _check_kept(path: Path, rest: Iterator[Record], records: list[Record]) -> None:
    """Raise unless `records` are in the `rest` of the file.

    Events that mark a removal are exempt. They stay in the stream, and an erasure can have added
    one since the file was written.
    """
    for record in filterfalse(is_removal, records):
        kept = next((each for each in rest if each.sequence >= record.sequence), None)
        if kept is None or _content(kept) != _content(record):
            raise incomplete_file(path, f"the message at sequence {record.sequence}")


def _content(record: Record) -> object:
    """What a message and its copy in a file must share. The file rewrites three of the headers."""
    headers = {
        name: value
        for name, value in record.stored_headers.items()
        if name not in (COMMIT, ID, TIME)
    }
    return record.sequence, event_id(record), record.subject, record.data, headers
