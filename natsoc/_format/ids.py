"""Aggregate ids, and how any of them becomes one subject token."""

import re
from urllib.parse import unquote
from uuid import UUID

from natsoc._errors import InvalidInput

Id = str | int | UUID

MAX_BYTES = 256
_ESCAPED = re.compile(rb"[^!-~]|[.*>%]")
_PLAIN = re.compile(r"[A-Za-z0-9_-]+")


def id_text(id: Id, what: str = "an id") -> str:
    """Check an id, and return it as text. `what` names the argument in an error."""
    if type(id) is str and id.isascii() and 0 < len(id) <= MAX_BYTES:
        return id
    if type(id) is int and id.bit_length() < 64:  # Such a number is always short enough.
        return str(id)
    if type(id) is not str:
        if isinstance(id, bool) or not isinstance(id, str | int | UUID):
            raise InvalidInput(f"{what} must be text, an int or a UUID, not {type(id).__name__}")
        if isinstance(id, int) and id.bit_length() > 4 * MAX_BYTES:
            raise InvalidInput(f"{what} must have 1 to {MAX_BYTES} bytes; this int has more digits")
        # Not str(), which gives the name of an enum's member.
        if isinstance(id, str):
            id = str.__str__(id)
        elif isinstance(id, int):
            id = str(int(id))
        else:
            id = str(id)
    try:
        size = len(id.encode())
    except UnicodeEncodeError:
        raise InvalidInput(f"{id!r:.60} is not valid Unicode, as {what} must be") from None
    if not 0 < size <= MAX_BYTES:
        raise InvalidInput(f"{what} must have 1 to {MAX_BYTES} bytes, not {size}: {id!r:.60}")
    return id


def escape(text: str) -> str:
    """Percent-encode only what a token cannot hold, so that most foreign ids stay as they are."""
    if (text.isalnum() and text.isascii()) or _PLAIN.fullmatch(text):
        return text
    return _ESCAPED.sub(lambda odd: b"%%%02X" % odd[0][0], text.encode()).decode()


def unescape(token: str) -> str:
    return unquote(token) if "%" in token else token


def is_escaped(token: str) -> bool:
    """Whether `escape` gives this token for some id."""
    if _PLAIN.fullmatch(token):
        return len(token) <= MAX_BYTES
    id = unescape(token)
    return escape(id) == token and len(id.encode()) <= MAX_BYTES
