"""Where a store's events are: the subject of each, and the filter of each aggregate."""

import re
from enum import Enum

from natsoc._errors import InvalidInput
from natsoc._format import ids
from natsoc._format.commits import marker_subject
from natsoc._format.subjects import MARKERS, is_token, matcher, overlap

_PLACEHOLDER = re.compile(r"\{([A-Za-z_]\w*)\}")


class Layout:
    def __init__(self, template: str, store: str, stream: str) -> None:
        tokens = template.replace("{store}", store).split(".") if isinstance(template, str) else []
        names = [match[1] if (match := _PLACEHOLDER.fullmatch(t)) else None for t in tokens]
        literals = [token for token, name in zip(tokens, names, strict=True) if name is None]
        if (
            names.count("id") != 1
            or names.count("type") > 1
            or not all(is_token(token) and not re.search("[{}]", token) for token in literals)
            or f"{tokens[0]}." == MARKERS
        ):
            raise InvalidInput(
                f"layout {template!r} is malformed; join with dots literal tokens, one {{id}}, and "
                "any of {store}, {type} and event attributes, each a whole token"
            )
        self._tokens = tokens
        self._id_at = names.index("id")
        self._type_at = names.index("type") if "type" in names else None
        self.attributes = {
            n: name for n, name in enumerate(names) if name and name not in ("id", "type")
        }
        self._is_usual = not self.attributes and names[-2:] == ["id", "type"]

        pattern = ["*" if name else token for token, name in zip(tokens, names, strict=True)]
        while len(pattern) > self._id_at + 1 and pattern[-1] == "*":
            pattern.pop()
        if len(pattern) < len(tokens):
            pattern.append(">")
        self.every = ".".join(pattern)
        """The filter that matches all of the store's events."""
        self.matches = matcher([self.every])
        self._before = "".join(f"{token}." for token in pattern[: self._id_at])
        self._after = "".join(f".{token}" for token in pattern[self._id_at + 1 :])
        markers = [marker_subject(stream, suffix) for suffix in ("guard", f"key.{0:032}")]
        self._markers = [marker for marker in markers if overlap(self.every, marker)]
        """Only a layout that starts with a placeholder can match them."""

    @property
    def has_type(self) -> bool:
        return self._type_at is not None

    def filter(self, id: str) -> str:
        filter = f"{self._before}{ids.escape(id)}{self._after}"
        if self._markers and any(overlap(filter, marker) for marker in self._markers):
            raise InvalidInput(
                f"the filter {filter} of id {id!r} would match natsoc's markers; use another id, "
                "or a layout that starts with a literal token"
            )
        return filter

    def subject(self, id: str, type_name: str, event: object) -> str:
        """`event` has the attributes that the layout names."""
        if self._is_usual:
            return f"{self._before}{ids.escape(id)}.{type_name}"
        tokens = self._tokens.copy()
        tokens[self._id_at] = ids.escape(id)
        if self._type_at is not None:
            tokens[self._type_at] = type_name
        for index, name in self.attributes.items():
            value = getattr(event, name)
            value = value.value if isinstance(value, Enum) else value
            try:
                tokens[index] = ids.escape(ids.id_text(value))
            except InvalidInput as error:
                raise InvalidInput(
                    f"{type(event).__name__}.{name} goes into the subject, like an id: {error}"
                ) from None
        return ".".join(tokens)

    def id_in(self, subject: str) -> str:
        return ids.unescape(subject.split(".")[self._id_at])

    def can_reach(self, subject: str) -> bool:
        """Whether some id leads here. Another writer may have escaped its ids differently."""
        token = subject.split(".")[self._id_at]
        id = ids.unescape(token)
        return ids.escape(id) == token and len(id.encode()) <= ids.MAX_BYTES

    def type_in(self, subject: str) -> str | None:
        tokens, at = subject.split("."), self._type_at
        return tokens[at] if at is not None and at < len(tokens) else None
