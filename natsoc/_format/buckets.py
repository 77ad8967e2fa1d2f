"""What is kept in key-value buckets: their names, their keys and their checksums."""

import re
from urllib.parse import unquote
from zlib import crc32

from natsoc._errors import InvalidInput
from natsoc._format.tenants import SEPARATOR

PURPOSES = ("keys", "checkpoints", "timers", "snapshots")


def key_token(text: str) -> str:
    """Any text as one token of a key. A full id has a slash between its tenant and its id."""
    if SEPARATOR in text:
        return "/".join(map(key_token, text.split(SEPARATOR)))
    return re.sub(rb"[^A-Za-z0-9_-]", lambda odd: b"=%02X" % odd[0][0], text.encode()).decode()


def token_text(token: str) -> str:
    """The reverse of `key_token`."""
    return unquote(token.replace("=", "%").replace("/", SEPARATOR, 1))


def default_bucket(purpose: str, stream: str) -> str:
    return f"natsoc-{purpose}-{key_token(stream).replace('=', '_')}"


def check_bucket_name(name: str | None) -> str | None:
    if name is None or (isinstance(name, str) and re.fullmatch(r"[\w-]{1,200}", name, re.A)):
        return name
    raise InvalidInput(f"bucket name {name!r} is malformed; use letters, digits, _ and -")


def add_checksum(members: bytes) -> bytes:
    """A JSON object whose first member is the checksum of `members`.

    `members` is a JSON object without its opening brace.
    """
    return b'{"crc":"%08x",%b' % (crc32(members), members)
