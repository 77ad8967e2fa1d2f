"""Header blocks. A stored one stays bytes until somebody asks for a value."""

import re
from collections.abc import Mapping

from natsoc._errors import InvalidInput

MAX_BLOCK = 65_535
BLOCK_BYTES = len("NATS/1.0\r\n\r\n")
"""What a block takes beside its lines."""
RESERVED = ("nats-", "natsoc-")

_NAME = re.compile(r"[!#$%&'*+\-.^_`|~0-9A-Za-z]+")
_ALTERED = re.compile(r"[\x00-\x08\x0a-\x1f\x7f\ud800-\udfff]")


def plain(text: str) -> str:
    """A `str` subclass's text as a plain `str`. An f-string would give an enum member's name."""
    return text if type(text) is str else str.__str__(text)


def is_reserved(name: str) -> bool:
    return name.lower().startswith(RESERVED)


def check_header(name: object, value: object) -> None:
    """Refuse what would not be read back as given: nats-py trims and rewrites without a word."""
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise InvalidInput(
            f"header name {name!r:.80} is malformed; use ASCII letters, digits and hyphens"
        )
    if not isinstance(value, str):
        raise InvalidInput(f"header {name} must be text, not {type(value).__name__}")
    if value != value.strip() or _ALTERED.search(value):
        raise InvalidInput(
            f"header {name} has a control character, or white space at one end, which the wire "
            "would alter; encode the value, or put it in the payload"
        )


def application_headers(headers: Mapping[str, str] | None) -> dict[str, str]:
    """A checked copy of headers that a caller gave."""
    if headers is None:
        return {}
    if not isinstance(headers, Mapping):
        raise InvalidInput(f"headers must be a mapping, not {type(headers).__name__}")
    for name, value in headers.items():
        check_header(name, value)
        if is_reserved(name):
            raise InvalidInput(
                f"header {name} is reserved: names that start with Nats- or Natsoc-, in any "
                "letter case, belong to the server and to natsoc"
            )
    return {plain(name): plain(value) for name, value in headers.items()}


def needle(name: str) -> bytes:
    """The bytes that `find` searches a block for. Make it once for each header."""
    return f"\r\n{name}:".encode()


def find(block: bytes, needle: bytes) -> bytes | None:
    """The first value of one header, without parsing the others."""
    _, found, rest = block.partition(needle)
    return rest.partition(b"\r\n")[0].strip() if found else None


def parse(block: bytes) -> dict[str, str]:
    """Every header. The values of a repeated name are joined with commas, as in HTTP."""
    headers: dict[str, str] = {}
    for line in block.split(b"\r\n")[1:]:
        raw_name, colon, raw_value = line.partition(b":")
        if colon:
            name = raw_name.strip().decode(errors="replace")
            value = raw_value.strip().decode(errors="replace")
            headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return headers


def to_lines(headers: Mapping[str, str]) -> str:
    """Headers as they stand in a block. Messages on their way out have them in this form."""
    return "".join([f"{name}: {value}\r\n" for name, value in headers.items()]) if headers else ""


def from_lines(lines: str) -> dict[str, str]:
    return parse(f"\r\n{lines}".encode())


def render(headers: Mapping[str, str], status: str = "") -> bytes:
    first_line = f"NATS/1.0 {status}" if status else "NATS/1.0"
    block = f"{first_line}\r\n{to_lines(headers)}\r\n"
    return block.encode(errors="replace")
