"""Idempotency keys. What is stored is a key's id, never its text."""

import hmac
import re
from hashlib import sha256
from typing import NamedTuple
from uuid import UUID
from zlib import crc32

from natsoc._errors import InvalidInput
from natsoc._format.commits import Stamp
from natsoc._format.headers import needle
from natsoc._format.ids import escape
from natsoc._format.record import Record, find_header
from natsoc._format.subjects import MARKERS

KEY = "Natsoc-Key"
FINGERPRINT = "Natsoc-Fingerprint"
PERMANENT = "permanent"
STREAM_SCOPE = ">"
"""The scope of the key of a transaction or a unit of work. Other scopes are subjects or filters."""

_KEY = needle(KEY)
_FINGERPRINT = needle(FINGERPRINT)
_KEY_MARKER = re.compile(rf"{re.escape(MARKERS)}[^.]+\.key\.([0-9a-f]{{32}})")
_GENERATED = re.compile(r"natsoc:([0-9a-f]{24}):[0-9a-f]{8}")


class Key(NamedTuple):
    """A call's idempotency key: the caller's `text`, and the `id` that is stored for it."""

    text: str
    id: str
    generated: bool
    """Whether it came from `OutcomeUnknown`. Its id is then that of the commit in question."""
    permanent: bool
    """Whether a marker keeps it for good."""
    digest: str | None = None
    """The digest of the call's fingerprint, if it has one."""


def generated_key(commit_id: str, scope: str) -> str:
    """The key of a commit that was given none. In another scope it is a key like any other."""
    return f"natsoc:{commit_id}:{crc32(scope.encode()):08x}"


def unit_scope(tenant: str | None) -> str:
    """The scope of a key of `atomically`. Its space sets it apart from any subject or filter."""
    return STREAM_SCOPE if tenant is None else f"{STREAM_SCOPE} {escape(tenant)}"


def step_key(projection: str, event_id: str) -> str:
    """The key of the commit that a saga makes for an event."""
    return f"{projection}:{event_id}"


def make_key(
    key: str | UUID | None, scope: str, fingerprint: str | bytes | None = None
) -> Key | None:
    """Check a caller's key, and derive its id.

    The server's message ids are stream-wide, so the scope (a subject, or a filter) goes into the
    id.
    """
    if key is None:
        if fingerprint is not None:
            raise InvalidInput("a fingerprint tells repeats of a key apart, so it needs key=")
        return None
    if not isinstance(key, str | UUID) or key == "":
        raise InvalidInput(f"a key must be non-empty text or a UUID, not {key!r:.60}")
    text = str.__str__(key) if isinstance(key, str) else str(key)
    digest = None if fingerprint is None else _digest(fingerprint, text)
    match = _GENERATED.fullmatch(text)
    if match and text == generated_key(match[1], scope):
        return Key(text, match[1], generated=True, permanent=False, digest=digest)
    id = sha256(f"{scope}\n{text}".encode(errors="surrogatepass")).hexdigest()[:32]
    is_stream_wide = scope.partition(" ")[0] == STREAM_SCOPE
    return Key(text, id, generated=False, permanent=is_stream_wide, digest=digest)


def _digest(fingerprint: str | bytes, key: str) -> str:
    """The key's text is the salt: it is not stored, so a reader cannot try out likely requests."""
    if isinstance(fingerprint, str):
        fingerprint = fingerprint.encode(errors="surrogatepass")
    elif not isinstance(fingerprint, bytes | bytearray):
        raise InvalidInput(
            f"a fingerprint must be text or bytes, not {type(fingerprint).__name__}; pass the "
            "request's body, or a model's JSON"
        )
    return hmac.digest(key.encode(errors="surrogatepass"), fingerprint, "sha256").hex()[:32]


def stored_digest(record: Record) -> str | None:
    """The digest of the fingerprint that the record was written with."""
    value = find_header(record, _FINGERPRINT)
    return value.decode(errors="replace") if value else None


def stored_key_id(record: Record, stamp: Stamp | None) -> str | None:
    """The id of the key that the record was written under. A generated key's is its commit's."""
    if value := find_header(record, _KEY):
        return value.partition(b" ")[0].decode(errors="replace")
    return stamp.commit if stamp else None


def kept_key(record: Record) -> str | None:
    """If the record is a marker that keeps a key for good, that key's id."""
    match = _KEY_MARKER.fullmatch(record.subject)
    return match[1] if match else None


class KeyedCommit(NamedTuple):
    """What the commit under some key added to an aggregate."""

    version: int
    length: int
    end: int
    """The sequence at which the whole commit ends."""
