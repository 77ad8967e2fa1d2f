"""Turning the records of another log back into messages, for `ingest`."""

import re
from collections.abc import Sequence

from natsoc._format import headers, times
from natsoc._format.commits import COMMIT, ID, event_id, new_commit_id, new_event_id, read_stamp
from natsoc._format.keys import KEY, PERMANENT
from natsoc._format.links import LINKS
from natsoc._format.record import TIME, Outgoing, Record, original_time
from natsoc._log.stream import Stream

_PERMANENT_KEY = re.compile(rf"([0-9a-f]{{32}}) {PERMANENT}")


def restamp(stream: Stream, records: Sequence[Record]) -> list[Outgoing]:
    """The messages that store one commit, or the given part of it, as a whole commit."""
    first = read_stamp(records[0])
    commit, size = first.commit if first else new_commit_id(), len(records)
    entries: list[Outgoing] = []
    for place, record in enumerate(records, 1):
        stream.check_subject(record.subject)
        fields = {
            COMMIT: f"{commit} {place} {size}",
            TIME: times.format_time(original_time(record)),
        }
        if (id := event_id(record)) != new_event_id(commit, place):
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
