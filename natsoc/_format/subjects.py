"""Subjects and filters: their form, and what matches what."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache

from natsoc._errors import InvalidInput
from natsoc._format.headers import plain

MAX_BYTES = 3500
"""A subject shares a protocol line of 4,096 bytes, and a longer line closes the connection."""

MARKERS = "_natsoc."
"""How the subject of every marker starts."""

TOKEN = r"[^\s.*>\x00-\x1f\x7f\ud800-\udfff]+"
_SUBJECT = re.compile(rf"{TOKEN}(?:\.{TOKEN})*")
_FILTER = re.compile(rf"(?:(?:{TOKEN}|\*)\.)*(?:{TOKEN}|\*|>)")


def check_subject(subject: str) -> str:
    return _check("subject", subject, _SUBJECT, "and no wildcards")


def check_filter(filter: str) -> str:
    """The server lets a guard with a malformed filter pass at 0, so none may reach it."""
    return _check("filter", filter, _FILTER, "and `*` or a final `>` only as a whole token")


def is_token(text: object) -> bool:
    return isinstance(text, str) and re.fullmatch(TOKEN, text) is not None


def check_name(kind: str, name: str) -> str:
    if not is_token(name) or re.search(r"[/\\]", name) or len(name.encode()) > 200:
        raise InvalidInput(
            f"{kind} name {name!r:.60} is malformed; use up to 200 bytes, with no dots, slashes, "
            "wildcards or white space"
        )
    return plain(name)


def _check(kind: str, text: str, form: re.Pattern[str], wildcards: str) -> str:
    if not isinstance(text, str):
        raise InvalidInput(f"a {kind} must be text, not {type(text).__name__}")
    if len(text) > MAX_BYTES // 4 and len(text.encode(errors="replace")) > MAX_BYTES:
        raise InvalidInput(f"{kind} {text[:40]!r}... is too long; the limit is {MAX_BYTES:,} bytes")
    if not form.fullmatch(text):
        raise InvalidInput(
            f"{kind} {text!r} is malformed; use non-empty tokens joined by dots, with no white "
            f"space {wildcards}"
        )
    return plain(text)


def matcher(filters: Iterable[str]) -> Callable[[str], object]:
    """A test of whether a subject matches any of `filters`."""
    return re.compile(_pattern(filters), re.DOTALL).fullmatch


def acceptor(filters: Iterable[str]) -> Callable[[str], object]:
    """A quick test for a short, well-formed subject under `filters` that is not a marker's."""
    short = rf"(?=.{{1,{MAX_BYTES // 4}}}\Z)"
    within = rf"(?=(?:{_pattern(filters)})\Z)"
    return re.compile(rf"(?!{re.escape(MARKERS)}){short}{within}{_SUBJECT.pattern}").fullmatch


def token_pattern(token: str) -> str:
    """The regular expression for one token of a filter."""
    if token == "*":
        return "[^.]+"
    if token == ">":
        return ".+"
    return re.escape(token)


def _pattern(filters: Iterable[str]) -> str:
    patterns = [r"\.".join(map(token_pattern, filter.split("."))) for filter in filters]
    return "|".join(patterns) or "(?!)"  # With no filters, nothing matches.


def matches(filter: str, subject: str) -> bool:
    if "*" in filter:
        return covers(filter, subject)
    return subject.startswith(filter[:-1]) if filter[-1] == ">" else subject == filter


def prefix_filters(subject: str) -> Iterator[str]:
    """For `a.b.c`, `a.b.>` and `a.>`. With these, a set or a dict can do the matching."""
    while subject := subject.rpartition(".")[0]:
        yield f"{subject}.>"


def covers(outer: str, inner: str) -> bool:
    """Whether every subject that matches `inner` matches `outer`."""
    wide = outer.split(".")
    narrow = inner.split(".")
    for wide_token, narrow_token in zip(wide, narrow, strict=False):
        if wide_token == ">":
            return True
        if narrow_token == ">" or wide_token not in ("*", narrow_token):
            return False
    return len(wide) == len(narrow)


@lru_cache(maxsize=4096)
def overlap(first: str, second: str) -> bool:
    """Whether some subject matches both."""
    left = first.split(".")
    right = second.split(".")
    for one, other in zip(left, right, strict=False):
        if ">" in (one, other):
            return True
        if one != other and "*" not in (one, other):
            return False
    return len(left) == len(right)
