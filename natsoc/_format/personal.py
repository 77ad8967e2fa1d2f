"""Encrypted fields: the header that holds them, and the names and entries of their keys."""

import json
import re
from binascii import a2b_base64, b2a_base64
from collections.abc import Iterable
from functools import lru_cache
from hashlib import sha256
from typing import Literal, NamedTuple, Self

from pydantic import BaseModel

from natsoc._format.buckets import key_token, token_text
from natsoc._format.headers import needle
from natsoc._format.record import Record, find_header
from natsoc._format.tokens import Position

PERSONAL = "Natsoc-Personal"
MARKED = "Natsoc-Marked"
WITNESS = "=.master"
"""The name of a key that only shows which master key is right. No owner's token is `=`."""
NONCE_BYTES = 12
TAG_BYTES = 16
MOST_HEADER_BYTES = 60_000
"""The server takes 65,535 bytes for all of a message's headers."""

_PERSONAL = needle(PERSONAL)
_MARKED = needle(MARKED)
_TEXT = r"[\w=-]{1,768}"
_NAME = re.compile(rf"({_TEXT})\.({_TEXT})\.({_TEXT}(?:/{_TEXT})?)\.(0|[1-9]\d{{0,17}})", re.A)


class KeyName(NamedTuple):
    """One owner's key in one aggregate."""

    owner: str
    store: str
    id: str
    generation: int

    def __str__(self) -> str:
        tokens = map(key_token, (self.owner, self.store, self.id))
        return ".".join([*tokens, str(self.generation)])

    @classmethod
    def parse(cls, text: str) -> Self | None:
        match = _NAME.fullmatch(text)
        if not match:
            return None
        tokens = match.groups()[:3]
        owner, store, id = map(token_text, tokens) if "=" in text or "/" in text else tokens
        return cls(owner, store, id, int(match[4]))


def keys_of(owner: str) -> str:
    """The filter for the names of an owner's keys."""
    return f"{key_token(owner)}.>"


def header_value(parts: Iterable[tuple[str, bytes]]) -> str:
    """The `PERSONAL` header. A part is a key's name, and its nonce, ciphertext and tag."""
    return ",".join([f"{name} {b2a_base64(part, newline=False).decode()}" for name, part in parts])


def stored_parts(record: Record) -> list[tuple[str, bytes]] | None:
    """The reverse of `header_value`. A part that is not base64 is empty."""
    value = find_header(record, _PERSONAL)
    if value is None:
        return None
    parts = []
    for part in value.split(b","):
        name, _, text = part.partition(b" ")
        try:
            data = a2b_base64(text, strict_mode=True)
        except ValueError:
            data = b""
        parts.append((name.decode(errors="replace"), data))
    return parts


def stored_owners(record: Record) -> set[str]:
    """The owners of whom the record has encrypted values."""
    value = find_header(record, _PERSONAL)
    if not value:
        return set()
    return {_owner_in(part.partition(b".")[0]) for part in value.split(b",")}


def _owner_in(token: bytes) -> str:
    text = token.decode(errors="replace")
    return token_text(text) if "=" in text else text


@lru_cache(maxsize=256)
def marked_value(members: tuple[str, ...]) -> str:
    return json.dumps(members, separators=(",", ":"))


def stored_marked(record: Record) -> frozenset[str] | None:
    """The payload's members that hold only replacements. `None` if the record does not say."""
    value = find_header(record, _MARKED)
    return None if value is None else _parse_marked(value)


@lru_cache(maxsize=256)
def _parse_marked(value: bytes) -> frozenset[str] | None:
    try:
        return frozenset(json.loads(value))
    except (ValueError, TypeError, RecursionError):
        return None


def note_name(owner: str, store: str, id: str) -> str:
    """The name of a *note*: an entry that says that the owner has unencrypted values here."""
    return ".".join([*map(key_token, (owner, store, id)), "clear"])


def is_note(name: str) -> bool:
    return name.endswith(".clear")


def aggregate_in(name: str) -> tuple[str, str] | None:
    """The store and the full id in the name of a key or a note."""
    match name.split("."):
        case [_, store, id, _]:
            return token_text(store), token_text(id)
    return None


def progress_name(store: str, marks: str) -> str:
    """The name of a store's `SearchProgress`. Other marks leave other values in the clear."""
    return f"=.{key_token(store)}.{sha256(marks.encode()).hexdigest()[:16]}"


class SearchProgress(BaseModel):
    """How far the search for values in the clear has come: up to here, all have their notes.

    `wrapped` makes the entry read as a tombstone to code that expects a key.
    """

    format: Literal[1] = 1
    wrapped: None = None
    position: Position
    time: int


class _KeyEntry(BaseModel):
    """A value in the bucket. With no `wrapped` key it is a tombstone."""

    format: Literal[1]
    wrapped: str | None


def key_entry(wrapped: bytes | None) -> bytes:
    text = None if wrapped is None else b2a_base64(wrapped, newline=False).decode()
    return _KeyEntry(format=1, wrapped=text).model_dump_json().encode()


def wrapped_key(value: bytes) -> bytes | None:
    """The key in an entry, or `None` for a tombstone. Raises `ValueError` for anything else."""
    wrapped = _KeyEntry.model_validate_json(value).wrapped
    return None if wrapped is None else a2b_base64(wrapped, strict_mode=True)
