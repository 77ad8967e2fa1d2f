"""Turning the records of another log back into messages, for `ingest`."""

import re
from collections.abc import Sequence

from natsoc._format.commits import (
    COMMIT,
    ID,
    add_stamps,
    event_id,
    new_commit_id,
    new_event_id,
    read_stamp,
)
from natsoc._format.headers import check_header
from natsoc._format.keys import KEY, PERMANENT
from natsoc._format.links import LINKS
from natsoc._format.record import TIME, Outgoing, Record, original_time
from natsoc._format.times import format_time
from natsoc._wire.stream import Stream

_PERMANENT_KEY = re.compile(rf"([0-9a-f]{{32}}) {PERMANENT}")


def restamp(stream: Stream, records: Sequence[Record]) -> list[Outgoing]:
    """The messages that store one commit, or the given part of it, as a whole commit."""
    first = read_stamp(records[0])
    commit = first.commit if first else new_commit_id()
    messages: list[Outgoing] = []
    for place, record in enumerate(records, 1):
        stream.check_subject(record.subject)
        kept = {TIME: format_time(original_time(record))}
        if (id := event_id(record)) != new_event_id(commit, place):
            kept[ID] = id
        for name, value in record.stored_headers.items():
            # Links hold sequences, which mean nothing in another stream.
            if name not in (COMMIT, ID, LINKS) and not name.lower().startswith("nats-"):
                kept.setdefault(name, value)
        messages.append((record.subject, record.data, kept))
    if key := _PERMANENT_KEY.fullmatch(messages[0][2].get(KEY, "")):
        messages.insert(0, (stream.marker(f"key.{key[1]}"), b"", {KEY: key[0]}))
    messages = add_stamps(messages, commit, len(records), {})
    for _, _, headers in messages:
        for name, value in headers.items():
            check_header(name, value)
    return messages
