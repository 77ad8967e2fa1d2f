"""Where a store's events are: the subject of each, and the filter of each aggregate."""

import re
from collections.abc import Container
from enum import Enum

from natsoc._errors import InvalidInput
from natsoc._format import ids
from natsoc._format.commits import marker_subject
from natsoc._format.subjects import MARKERS, covers, is_token, matcher, overlap

_PLACEHOLDER = re.compile(r"\{([A-Za-z_]\w*)\}")
_TOKEN_PATTERNS = {"*": "[^.]+", ">": ".+"}


class Layout:
    def __init__(
        self, template: str, store: str, stream: str, guard_filter: str | None = None
    ) -> None:
        tokens = template.replace("{store}", store).split(".") if isinstance(template, str) else []
        self._allows_more = tokens[-1:] == [">"]
        """Whether other writers' subjects may have further tokens, which mean nothing."""
        if self._allows_more:
            tokens.pop()
        names = [match[1] if (match := _PLACEHOLDER.fullmatch(t)) else None for t in tokens]
        literals = [token for token, name in zip(tokens, names, strict=True) if name is None]
        if (
            names.count("id") != 1
            or names.count("type") > 1
            or not all(map(_is_literal, literals))
            or f"{tokens[0]}." == MARKERS
            or (self._allows_more and names[-1] in (None, "id"))
        ):
            raise InvalidInput(
                f"layout {template!r} is malformed; join with dots literal tokens, one {{id}}, and "
                "any of {store}, {type} and event attributes, each a whole token; only {type} or "
                "an attribute can have .> after it"
            )
        self._tokens = tokens
        self._dotted_names: set[str] = set()
        """Those that have passed `check_name`."""
        self._id_at = names.index("id")
        self._type_at = names.index("type") if "type" in names else None
        self.attributes = {
            n: name for n, name in enumerate(names) if name and name not in ("id", "type")
        }
        self._is_usual = not self.attributes and names[-2:] == ["id", "type"]

        written = ["*" if name else token for token, name in zip(tokens, names, strict=True)]
        default = written.copy()
        while len(default) > self._id_at + 1 and default[-1] == "*":
            default.pop()
        self._ends_in_type = self._type_at is not None and self._type_at >= len(default)
        """Whether only attributes follow the type, so that a name may take several tokens."""
        if len(default) < len(tokens):
            default.append(">")
        pattern = default
        if guard_filter is not None:
            pattern = _parse_guard_filter(guard_filter, store, written, self._id_at)
        self.ambiguous = [
            name for n, name in self.attributes.items() if n < self._id_at and guard_filter is None
        ]
        """The attributes that may be meant as a part of an aggregate's identity."""
        self.every = ".".join(pattern)
        """The filter that matches all of the store's events."""
        self.matches = matcher([self.every])
        tokens_of_id = [_TOKEN_PATTERNS.get(token) or re.escape(token) for token in pattern]
        tokens_of_id[self._id_at] = "([^.]+)"
        not_a_marker = f"(?!{re.escape(MARKERS)})"
        self.find_id = re.compile(not_a_marker + r"\.".join(tokens_of_id), re.DOTALL).fullmatch
        """Matches the subjects of the store's events. Its group is the id, still escaped."""
        self._fits = None if covers(".".join(default), self.every) else matcher([".".join(default)])
        self._before = "".join(f"{token}." for token in pattern[: self._id_at])
        self._after, self._default_after = (
            "".join(f".{token}" for token in each[self._id_at + 1 :]) for each in (pattern, default)
        )
        markers = [marker_subject(stream, suffix) for suffix in ("guard", f"key.{0:032}")]
        self._markers = [marker for marker in markers if overlap(self.every, marker)]
        """Only a layout that starts with a placeholder can match them."""

    @property
    def has_type(self) -> bool:
        return self._type_at is not None

    @property
    def template_of_filter(self) -> str:
        return f"{self._before}{{id}}{self._after}"

    def check_name(self, name: str) -> None:
        """Raise unless the subject of an event called `name` is under its aggregate's filter."""
        if "." not in name or not self.has_type:
            return
        if not self._ends_in_type:
            raise InvalidInput(
                f"the event name {name} has dots, so it cannot stand before the id or a literal "
                "token; put {type} last in the layout, or leave it out and use a type_header"
            )
        if not self.every.endswith(">"):
            raise InvalidInput(
                f"guard_filter does not cover the event {name}, whose name has dots; end it in >"
            )
        self._dotted_names.add(name)

    def filter_and_scope(self, id: str) -> tuple[str, str]:
        """The aggregate's filter, and the scope of its keys, which no `guard_filter` changes."""
        start = self._before + ids.escape(id)
        filter = start + self._after
        if self._markers and any(overlap(filter, marker) for marker in self._markers):
            raise InvalidInput(
                f"the filter {filter} of id {id!r} would match natsoc's markers; use another id, "
                "or a layout that starts with a literal token"
            )
        return filter, start + self._default_after

    def filter(self, id: str) -> str:
        return self.filter_and_scope(id)[0]

    def subject(self, id: str, type_name: str, event: object) -> str:
        """`event` has the attributes that the layout names. For `None`, each is `_`."""
        if self._is_usual:
            return f"{self._before}{ids.escape(id)}.{type_name}"
        tokens = self._tokens.copy()
        tokens[self._id_at] = ids.escape(id)
        if self._type_at is not None:
            tokens[self._type_at] = type_name
        for index, name in self.attributes.items():
            value = "_" if event is None else getattr(event, name)
            value = value.value if isinstance(value, Enum) else value
            try:
                tokens[index] = ids.escape(ids.id_text(value))
            except InvalidInput as error:
                raise InvalidInput(
                    f"{type(event).__name__}.{name} goes into the subject, like an id: {error}"
                ) from None
        return ".".join(tokens)

    def with_attributes_of(self, subject: str, other: str) -> str:
        """`subject`, whose event's name has no dots, with the attributes that `other` has."""
        tokens, theirs = subject.split("."), other.split(".")
        for index in self.attributes if len(theirs) >= len(tokens) else ():
            follows_type = self._type_at is not None and index > self._type_at
            tokens[index] = theirs[index - len(tokens) if follows_type else index]
        return ".".join(tokens)

    def filter_of_type(self, name: str) -> str:
        """For the events of that name in all aggregates; for all events, if subjects do not say."""
        tokens = ["*" if _PLACEHOLDER.fullmatch(token) else token for token in self._tokens]
        if self._type_at is not None:
            tokens[self._type_at] = name
        return ".".join(tokens)

    def id_token(self, subject: str) -> str:
        return subject.split(".")[self._id_at]

    def id_in(self, subject: str) -> str:
        return ids.unescape(subject.split(".")[self._id_at])

    def can_reach(self, subject: str) -> bool:
        """Whether some id leads here. Another writer may have escaped its ids differently."""
        token = self.id_token(subject)
        id = ids.unescape(token)
        return ids.escape(id) == token and len(id.encode()) <= ids.MAX_BYTES

    def raw_filter(self, id: str) -> str | None:
        """Where a writer that does not escape ids has this one's events, if no id leads there."""
        if ids.escape(id) == id:
            return None
        first, *others = id.split(".")
        if not others:
            is_astray = ids.escape(ids.unescape(id)) != id
        elif self._is_usual and self._after == ".>" and not self._allows_more:
            rest = id.removeprefix(f"{first}.")  # It may begin the name of an event of `first`.
            is_astray = not any(name.startswith(f"{rest}.") for name in self._dotted_names)
        else:
            is_astray = False  # The tokens after its first dot can be anything of another id's.
        if is_astray and all(map(is_token, [first, *others])):
            return self._before + id + self._after
        return None

    def type_in(self, subject: str, known: Container[str]) -> str | None:
        """The event's name. If further tokens are allowed, the longest `known` name wins."""
        tokens = subject.split(".")
        at = self._type_at
        if len(tokens) == len(self._tokens) and at is not None and not self._fits:
            return tokens[at]
        if at is None or at >= len(tokens) or (self._fits and not self._fits(subject)):
            return None
        extra = max(len(tokens) - len(self._tokens), 0)
        if not self._ends_in_type:
            return tokens[at] if self._allows_more or not extra else None
        names = [".".join(tokens[at : at + 1 + more]) for more in range(extra, -1, -1)]
        return next((name for name in names if self._allows_more and name in known), names[0])


def _is_literal(token: str) -> bool:
    return is_token(token) and not re.search("[{}]", token)


def _parse_guard_filter(template: str, store: str, written: list[str], id_at: int) -> list[str]:
    """Its tokens, with `*` for the id. `written` is the layout, with `*` for each placeholder."""
    tokens = template.replace("{store}", store).split(".") if isinstance(template, str) else []
    pattern = ["*" if token == "{id}" else token for token in tokens]
    inner = pattern[:-1] if pattern[-1:] == [">"] else pattern
    example = ".".join([*written[:id_at], "{id}", *written[id_at + 1 :]])
    if not tokens or not all(token == "*" or _is_literal(token) for token in inner):
        problem = "is malformed: it takes literal tokens, {store}, {id}, * and a final >"
    elif not covers(".".join(pattern), ".".join(written)):
        problem = f"does not cover all of the store's subjects, {example}"
    elif tokens.count("{id}") > 1 or ("{id}" in tokens and tokens.index("{id}") != id_at):
        problem = "does not have {id} where the layout has it"
    elif "{id}" not in tokens or pattern[:id_at] != written[:id_at]:
        problem = "covers the subjects of other aggregates too"
    else:
        return pattern
    raise InvalidInput(f"guard_filter {template!r} {problem}; write one such as {example!r}")
