"""Idempotency keys. What is stored is a key's id, never its text."""

import os
import re
from collections.abc import Iterator
from hashlib import sha256
from typing import NamedTuple
from uuid import UUID
from zlib import crc32

from natsoc._errors import InvalidInput
from natsoc._wire.headers import plain

_GENERATED = re.compile(r"natsoc:([0-9a-f]{24}):[0-9a-f]{8}")


class Key(NamedTuple):
    text: str
    id: str
    generated: bool


def new_commit_id() -> str:
    return os.urandom(12).hex()


def new_commit_ids() -> Iterator[str]:
    """Many, for fewer system calls."""
    while True:
        yield from os.urandom(12 * 256).hex(" ", 12).split()


def generated_key(commit_id: str, scope: str) -> str:
    """The key of a commit that was given none. In another scope it is a key like any other."""
    return f"natsoc:{commit_id}:{crc32(scope.encode()):08x}"


def read_key(key: str | UUID | None, scope: str) -> Key | None:
    """Message ids are stream-wide, so the scope (a subject, or a filter) is part of the id."""
    if key is None:
        return None
    if not isinstance(key, str | UUID) or key == "":
        raise InvalidInput(f"a key must be non-empty text or a UUID, not {key!r:.60}")
    text = plain(key) if isinstance(key, str) else str(key)
    if (match := _GENERATED.fullmatch(text)) and text == generated_key(match[1], scope):
        return Key(text, match[1], generated=True)
    digest = sha256(f"{scope}\n{text}".encode(errors="surrogatepass")).hexdigest()
    return Key(text, digest[:32], generated=False)
