"""Turning the records of another log back into messages, for `ingest`."""

import re
from collections.abc import Sequence

from natsoc._log import keys
from natsoc._log.commit import Entry
from natsoc._log.record import (
    COMMIT,
    ID,
    KEY,
    PERMANENT,
    TIME,
    Record,
    id_of,
    message_id,
    original_time,
    stamp_of,
)
from natsoc._log.stream import Stream
from natsoc._wire import headers

LINKS = "Natsoc-Links"
"""The domain layer's header. It holds sequences, which mean nothing in another stream."""

_PERMANENT_KEY = re.compile(rf"([0-9a-f]{{32}}) {PERMANENT}")


def restamp(stream: Stream, records: Sequence[Record]) -> list[Entry]:
    """The messages that store one commit, or the given part of it, as a whole commit."""
    first = stamp_of(records[0])
    commit, size = first.commit if first else keys.new_commit_id(), len(records)
    entries: list[Entry] = []
    for place, record in enumerate(records, 1):
        stream.check_subject(record.subject)
        fields = {
            COMMIT: f"{commit} {place} {size}",
            TIME: headers.format_time(original_time(record)),
        }
        if (id := id_of(record)) != message_id(commit, place):
            fields[ID] = id
        for name, value in record.stored_headers.items():
            if name not in (LINKS, ID) and not name.lower().startswith("nats-"):
                fields.setdefault(name, value)
        for name, value in fields.items():
            headers.check_header(name, value)
        entries.append((record.subject, record.data, fields))
    if key := _PERMANENT_KEY.fullmatch(entries[0][2].get(KEY, "")):
        fields = {COMMIT: f"{commit} 0 {size}", KEY: key[0]}
        entries.insert(0, (stream.marker(f"key.{key[1]}"), b"", fields))
    return entries
