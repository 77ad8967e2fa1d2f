"""Snapshots, and the hints of older keys that are kept beside them."""

import struct
from array import array
from hashlib import sha256
from typing import Literal, Self
from zlib import crc32

from pydantic import BaseModel, ConfigDict

from natsoc._format.buckets import add_checksum, key_token
from natsoc._format.keys import KeyedCommit
from natsoc._format.tokens import Position
from natsoc._format.zones import Zones

_VERSION_MASK = 2**32 - 1


def hint(key_id: str, version: int) -> int:
    """A number that says that a commit with this key may end at this version.

    The key's checksum is the upper half, so hints sort by their keys.
    """
    return crc32(key_id.encode()) << 32 | version & _VERSION_MASK


def hinted_version(hint: int) -> int:
    return hint & _VERSION_MASK


def pack_hints(hints: "array[int]") -> bytes:
    return struct.pack(f"<{len(hints)}Q", *hints)


def unpack_hints(data: bytes) -> "array[int]":
    return array("Q", struct.unpack(f"<{len(data) // 8}Q", data))


def chunk_name(data: bytes) -> str:
    """A digest of the content, so that a chunk of another history cannot pass for this one's."""
    return sha256(data).hexdigest()[:32]


class HintChunk(BaseModel):
    """The hints of the commits that end above the version `after`, up to `until`."""

    after: int
    until: int
    name: str = ""
    """Empty until the chunk is saved."""


class OlderKeys(BaseModel):
    model_config = ConfigDict(ser_json_bytes="hex", val_json_bytes="hex")

    chunks: list[HintChunk]
    hints: bytes
    """The hints that do not yet fill a chunk."""


class Snapshot(BaseModel):
    format: Literal[1, 2]
    """2 if there are `zones`, so that a reader that knows nothing of zones ignores the snapshot."""
    shape: str
    version: int
    position: Position
    event_id: str
    links: str
    keys: dict[str, KeyedCommit]
    older_keys: OlderKeys | None = None
    """`None` in the snapshot of an earlier release."""
    state: str
    zones: Zones = {}
    exact: bool = False
    """Whether `state` was checked to read back exactly, and not only as an equal value."""

    def to_bytes(self) -> bytes:
        return add_checksum(self.model_dump_json().encode()[1:])

    @classmethod
    def from_bytes(cls, value: bytes) -> Self:
        if value != add_checksum(value.partition(b",")[2]):
            raise ValueError("its checksum is wrong")
        return cls.model_validate_json(value)


def snapshot_key(store: str, id: str, state_type: str, revision: int, digest: str | None) -> str:
    key = f"{key_token(store)}.{key_token(id)}.{key_token(state_type)}.{revision}"
    return f"{key}.{digest}" if digest else key


def keys_of(store: str, id: str) -> str:
    """The filter for an aggregate's snapshots and chunks."""
    return f"{key_token(store)}.{key_token(id)}.>"


def chunk_key(store: str, id: str, name: str) -> str:
    return f"{key_token(store)}.{key_token(id)}.keys.{name}"
