"""What is kept in key-value buckets: their names and keys, and snapshots."""

import re
from typing import Literal, Self
from urllib.parse import unquote
from zlib import crc32

from pydantic import BaseModel

from natsoc._errors import InvalidInput
from natsoc._format.keys import KeyedCommit
from natsoc._format.tokens import Position

PURPOSES = ("keys", "checkpoints", "timers", "snapshots")


def key_token(text: str) -> str:
    """Any text as one token of a key."""
    return re.sub(rb"[^A-Za-z0-9_-]", lambda odd: b"=%02X" % odd[0][0], text.encode()).decode()


def token_text(token: str) -> str:
    """What `key_token` was given."""
    return unquote(token.replace("=", "%"))


def default_bucket(purpose: str, stream: str) -> str:
    return f"natsoc-{purpose}-{key_token(stream).replace('=', '_')}"


def check_bucket_name(name: str | None) -> str | None:
    if name is None or (isinstance(name, str) and re.fullmatch(r"[\w-]{1,200}", name, re.A)):
        return name
    raise InvalidInput(f"bucket name {name!r} is malformed; use letters, digits, _ and -")


SNAPSHOT_KEYS = 1000
"""A snapshot has the keys of so many of its aggregate's latest commits."""


class Snapshot(BaseModel):
    format: Literal[1]
    shape: str
    version: int
    position: Position
    event_id: str
    links: str
    keys: dict[str, KeyedCommit]
    state: str
    exact: bool = False
    """Whether `state` was checked to read back exactly, and not only as an equal value."""

    def to_bytes(self) -> bytes:
        return add_checksum(self.model_dump_json().encode()[1:])

    @classmethod
    def from_bytes(cls, value: bytes) -> Self:
        if value != add_checksum(value.partition(b",")[2]):
            raise ValueError("its checksum is wrong")
        return cls.model_validate_json(value)


def add_checksum(members: bytes) -> bytes:
    """`members` is a JSON object without its opening brace."""
    return b'{"crc":"%08x",%b' % (crc32(members), members)


def snapshot_key(store: str, id: str, state_type: str, revision: int) -> str:
    return f"{key_token(store)}.{key_token(id)}.{key_token(state_type)}.{revision}"
