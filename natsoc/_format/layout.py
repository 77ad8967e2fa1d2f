"""Where a store's events are: the subject of each, and the filter of each aggregate.

A layout is a template such as `{store}.{id}.{type}`. Each token is a literal, or a placeholder for
the id, the tenant, the event's type or one of the event's attributes.

An aggregate's filter is that template with its tenant and id filled in, and wildcards for the other
placeholders. Those at the end become one `>`. A `guard_filter` replaces this default.
"""

import re
from collections.abc import Container
from enum import Enum

from natsoc._errors import InvalidInput
from natsoc._format import ids
from natsoc._format.commits import marker_subject
from natsoc._format.subjects import MARKERS, covers, is_token, matcher, overlap, token_pattern
from natsoc._format.tenants import SEPARATOR, TenantFilter, full_id, own_id, quoted, tenant_of

DEFAULT = "{store}.{id}.{type}"
DEFAULT_PER_TENANT = "{store}.{tenant}.{id}.{type}"

_PLACEHOLDER = re.compile(r"\{([A-Za-z_]\w*)\}")


class Layout:
    """Takes and gives full ids. Unless the store is `per_tenant`, `{tenant}` is an attribute."""

    def __init__(
        self,
        template: str,
        store: str,
        stream: str,
        guard_filter: str | None = None,
        per_tenant: bool = False,
    ) -> None:
        tokens = _split(template, store)
        self._allows_more = tokens[-1:] == [">"]
        """Whether other writers' subjects may have further tokens, which mean nothing."""
        if self._allows_more:
            tokens.pop()
        _check_form(template, tokens, self._allows_more)
        self._tokens = tokens
        self._dotted_names: set[str] = set()
        """The event names with dots that have passed `check_name`."""

        # What each token stands for.
        names = [_placeholder_name(token) for token in tokens]
        self._id_at = names.index("id")
        self._type_at = names.index("type") if "type" in names else None
        self.per_tenant = per_tenant
        self._tenant_at = _find_tenant(template, names) if per_tenant else None
        identity = {at: tokens[at] for at in (self._tenant_at, self._id_at) if at is not None}
        self.attributes = {
            at: name
            for at, name in enumerate(names)
            if name and name != "type" and at not in identity
        }
        self._is_usual = not self.attributes and names[-2:] == ["id", "type"]

        # The tokens of the store's filter: by default, and as `guard_filter` has them.
        written = [_as_wildcard(token) for token in tokens]
        default = written.copy()
        while len(default) > self._id_at + 1 and default[-1] == "*":
            default.pop()
        self._ends_in_type = self._type_at is not None and self._type_at >= len(default)
        """Whether only attributes follow the type, so that a name may take several tokens."""
        if len(default) < len(tokens):
            default.append(">")
        self._default = default
        self.ambiguous: list[str] = []
        """The attributes that may be meant as a part of an aggregate's identity."""
        if guard_filter is None:
            pattern = default
            self.ambiguous = [name for at, name in self.attributes.items() if at < self._id_at]
        else:
            pattern = _parse_guard_filter(guard_filter, store, written, identity)

        # For reading subjects.
        self.every = ".".join(pattern)
        """The filter that matches all of the store's events."""
        self.matches = matcher([self.every])
        self.find_id = _id_pattern(pattern, identity).fullmatch
        """Matches the subjects of the store's events. `id_of` reads a match."""
        self.id_of = _tenant_and_id if per_tenant else _id_alone
        default_filter = ".".join(default)
        self._fits = None if covers(default_filter, self.every) else matcher([default_filter])
        """Tests a subject against the layout, if `guard_filter` also matches other subjects."""

        # For making filters.
        self.template_of_filter = ".".join(
            identity.get(at, token) for at, token in enumerate(pattern)
        )
        before_id = self.template_of_filter.partition("{id}")[0]
        self._before, _, self._between = before_id.partition("{tenant}")
        """What precedes the tenant, or else the id; and what lies between those two."""
        self._after = _text_after(pattern, self._id_at)
        self._default_after = _text_after(default, self._id_at)
        self.tenant_filter = TenantFilter(self.template_of_filter) if per_tenant else None
        markers = [marker_subject(stream, suffix) for suffix in ("guard", f"key.{0:032}")]
        self._markers = [marker for marker in markers if overlap(self.every, marker)]
        """The markers that `every` matches, as it can only if it starts with a placeholder."""

    @property
    def has_type(self) -> bool:
        return self._type_at is not None

    def under_the_other_setting(self) -> list[str]:
        """Filters for where the store's events would be if `per_tenant` were the opposite."""
        tokens = self._default
        if self._tenant_at is not None:
            return [".".join([*tokens[: self._tenant_at], *tokens[self._tenant_at + 1 :]])]
        places = range(self._id_at + 1)
        return [".".join([*tokens[:place], "*", *tokens[place:]]) for place in places]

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
        start = self._with_tenant(id) if self.per_tenant else self._before + ids.escape(id)
        filter = start + self._after
        if self._markers and any(overlap(filter, marker) for marker in self._markers):
            raise InvalidInput(
                f"the filter {filter} of id {quoted(id)} would match natsoc's markers; use another "
                "id, or a layout that starts with a literal token"
            )
        return filter, start + self._default_after

    def filter(self, id: str) -> str:
        return self.filter_and_scope(id)[0]

    def filter_of_tenant(self, tenant: str | None) -> str:
        """The filter of all of a tenant's aggregates, or with `None` of all of the store's."""
        if tenant is None:
            return self.every
        return f"{self._before_id(ids.escape(tenant))}*{self._after}"

    def _before_id(self, tenant_token: str) -> str:
        """The part of a tenant's filters that precedes the id."""
        return f"{self._before}{tenant_token}{self._between}"

    def _with_tenant(self, id: str) -> str:
        """The aggregate's filter, up to and with its id."""
        tenant, own = id.split(SEPARATOR)
        # Every write comes here, so this spares the call of `_before_id`.
        return f"{self._before}{ids.escape(tenant)}{self._between}{ids.escape(own)}"

    def subject(self, id: str, type_name: str, event: object) -> str:
        """An event's subject. Attributes are read from `event`, or are `_` if that is `None`."""
        if self._is_usual:
            if self.per_tenant:
                return f"{self._with_tenant(id)}.{type_name}"
            return f"{self._before}{ids.escape(id)}.{type_name}"
        tokens = self._tokens.copy()
        if self._tenant_at is not None:
            tenant, id = id.split(SEPARATOR)
            tokens[self._tenant_at] = ids.escape(tenant)
        tokens[self._id_at] = ids.escape(id)
        if self._type_at is not None:
            tokens[self._type_at] = type_name
        for index, name in self.attributes.items():
            value = "_" if event is None else getattr(event, name)
            if isinstance(value, Enum):
                value = value.value
            try:
                tokens[index] = ids.escape(ids.id_text(value))
            except InvalidInput as error:
                raise InvalidInput(
                    f"{type(event).__name__}.{name} goes into the subject, like an id: {error}"
                ) from None
        return ".".join(tokens)

    def with_attributes_of(self, subject: str, other: str) -> str:
        """`subject`, with its attributes taken from the subject `other`.

        The event's name in `subject` has no dots, but that in `other` may.
        """
        tokens = subject.split(".")
        theirs = other.split(".")
        extra = len(theirs) - len(tokens)
        if extra < 0:
            return subject
        for index in self.attributes:
            follows_type = self._type_at is not None and index > self._type_at
            tokens[index] = theirs[index + extra] if follows_type else theirs[index]
        return ".".join(tokens)

    def filter_of_type(self, name: str, tenant: str | None = None) -> str:
        """The filter of all events called `name`, or of all events if subjects have no type."""
        tokens = [_as_wildcard(token) for token in self._tokens]
        if self._type_at is not None:
            tokens[self._type_at] = name
        if self._tenant_at is not None and tenant is not None:
            tokens[self._tenant_at] = ids.escape(tenant)
        return ".".join(tokens)

    def filters_over(self, subject: str) -> tuple[str, ...]:
        """The filter of the subject's aggregate, and that of its tenant if it has one."""
        tokens = subject.split(".")
        if self._tenant_at is None:
            return (f"{self._before}{tokens[self._id_at]}{self._after}",)
        start = self._before_id(tokens[self._tenant_at])
        return f"{start}{tokens[self._id_at]}{self._after}", f"{start}*{self._after}"

    def id_in(self, subject: str) -> str:
        tokens = subject.split(".")
        id = ids.unescape(tokens[self._id_at])
        return id if self._tenant_at is None else full_id(ids.unescape(tokens[self._tenant_at]), id)

    def can_reach(self, subject: str) -> bool:
        """Whether some id gives this subject. Another writer may escape its ids differently."""
        tokens = subject.split(".")
        if self._tenant_at is not None and not ids.is_escaped(tokens[self._tenant_at]):
            return False
        return ids.is_escaped(tokens[self._id_at])

    def raw_filter(self, id: str) -> str | None:
        """Where a writer that does not escape ids would have put this aggregate's events.

        `None` if that is where they belong, or if the filter could match another aggregate's
        events.
        """
        before = self._before
        tenant = tenant_of(id)
        if tenant is not None:
            id = own_id(id)
            if not ids.is_escaped(tenant) and is_token(tenant) and is_token(id):
                return self._before_id(tenant) + id + self._after
            before = self._before_id(ids.escape(tenant))
        if ids.escape(id) == id:
            return None
        first, *others = id.split(".")
        if not others:
            is_astray = not ids.is_escaped(id)
        elif self._is_usual and self._after == ".>" and not self._allows_more:
            rest = id.removeprefix(f"{first}.")  # It may begin the name of an event of `first`.
            is_astray = not any(name.startswith(f"{rest}.") for name in self._dotted_names)
        else:
            is_astray = False  # The tokens after its first dot can be anything of another id's.
        if is_astray and all(map(is_token, [first, *others])):
            return before + id + self._after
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
        longest_first = [".".join(tokens[at : at + 1 + more]) for more in range(extra, -1, -1)]
        if self._allows_more:
            for name in longest_first:
                if name in known:
                    return name
        return longest_first[0]


def _id_alone(match: re.Match[str]) -> str:
    return ids.unescape(match[1])


def _tenant_and_id(match: re.Match[str]) -> str:
    return full_id(ids.unescape(match[1]), ids.unescape(match[2]))


def _split(template: object, store: str) -> list[str]:
    return template.replace("{store}", store).split(".") if isinstance(template, str) else []


def _placeholder_name(token: str) -> str | None:
    match = _PLACEHOLDER.fullmatch(token)
    return match[1] if match else None


def _as_wildcard(token: str) -> str:
    """`*` for a placeholder. A literal stays as it is."""
    return "*" if _PLACEHOLDER.fullmatch(token) else token


def _text_after(tokens: list[str], place: int) -> str:
    return "".join(f".{token}" for token in tokens[place + 1 :])


def _check_form(template: str, tokens: list[str], allows_more: bool) -> None:
    names = [_placeholder_name(token) for token in tokens]
    literals = [token for token in tokens if not _PLACEHOLDER.fullmatch(token)]
    if (
        names.count("id") != 1
        or names.count("type") > 1
        or not all(map(_is_literal, literals))
        or f"{tokens[0]}." == MARKERS
        or (allows_more and names[-1] in (None, "id"))
    ):
        raise InvalidInput(
            f"layout {template!r} is malformed; join with dots literal tokens, one {{id}}, and "
            "any of {store}, {type} and event attributes, each a whole token; only {type} or "
            "an attribute can have .> after it"
        )


def _id_pattern(filter_tokens: list[str], identity: dict[int, str]) -> re.Pattern[str]:
    """Matches what the filter does, but no marker. Its groups are any tenant, and the id."""
    parts = [token_pattern(token) for token in filter_tokens]
    for place in identity:
        parts[place] = "([^.]+)"
    not_a_marker = f"(?!{re.escape(MARKERS)})"
    return re.compile(not_a_marker + r"\.".join(parts), re.DOTALL)


def _find_tenant(template: str, names: list[str | None]) -> int:
    if names.count("tenant") != 1 or names.index("tenant") > names.index("id"):
        raise InvalidInput(
            f"layout {template!r} is of a per_tenant store, so it needs one {{tenant}} before "
            f"{{id}}, as in {DEFAULT_PER_TENANT!r}"
        )
    return names.index("tenant")


def _is_literal(token: str) -> bool:
    return is_token(token) and not re.search("[{}]", token)


def _parse_guard_filter(
    template: str, store: str, written: list[str], identity: dict[int, str]
) -> list[str]:
    """Check a `guard_filter`, and return its tokens, with `*` for the tenant and the id.

    `written` is the layout's tokens, with `*` for each placeholder. `identity` gives the layout's
    `{tenant}` and `{id}` by their places.
    """
    tokens = _split(template, store)
    given = {at: token for at, token in enumerate(tokens) if token in identity.values()}
    pattern = ["*" if at in given else token for at, token in enumerate(tokens)]
    id_at = max(identity)
    inner = pattern[:-1] if pattern[-1:] == [">"] else pattern
    example = ".".join(identity.get(at, token) for at, token in enumerate(written))
    names = " and ".join(identity.values())
    if not tokens or not all(token == "*" or _is_literal(token) for token in inner):
        problem = f"is malformed: it takes literal tokens, {{store}}, {names}, * and a final >"
    elif not covers(".".join(pattern), ".".join(written)):
        problem = f"does not cover all of the store's subjects, {example}"
    elif not given.items() <= identity.items():
        problem = f"does not have {names} where the layout has it"
    elif given != identity or pattern[:id_at] != written[:id_at]:
        problem = "covers the subjects of other aggregates too"
    else:
        return pattern
    raise InvalidInput(f"guard_filter {template!r} {problem}; write one such as {example!r}")
