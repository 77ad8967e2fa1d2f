"""Where a store's events are: the subject of each, and the filter of each aggregate."""

import re
from collections.abc import Container
from enum import Enum

from natsoc._errors import InvalidInput
from natsoc._format import ids
from natsoc._format.commits import marker_subject
from natsoc._format.subjects import MARKERS, covers, is_token, matcher, overlap
from natsoc._format.tenants import SEPARATOR, TenantFilter, full_id, own_id, quoted, tenant_of

DEFAULT = "{store}.{id}.{type}"
DEFAULT_PER_TENANT = "{store}.{tenant}.{id}.{type}"

_PLACEHOLDER = re.compile(r"\{([A-Za-z_]\w*)\}")
_TOKEN_PATTERNS = {"*": "[^.]+", ">": ".+"}


class Layout:
    """It takes and gives full ids. Unless it is `per_tenant`, `{tenant}` is an attribute."""

    def __init__(
        self,
        template: str,
        store: str,
        stream: str,
        guard_filter: str | None = None,
        per_tenant: bool = False,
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
        self.per_tenant = per_tenant
        self._tenant_at = _find_tenant(template, names) if per_tenant else None
        identity = {n: f"{{{names[n]}}}" for n in (self._tenant_at, self._id_at) if n is not None}
        self.attributes = {
            n: name for n, name in enumerate(names) if name and name != "type" and n not in identity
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
            pattern = _parse_guard_filter(guard_filter, store, written, identity)
        self.ambiguous = [
            name for n, name in self.attributes.items() if n < self._id_at and guard_filter is None
        ]
        """The attributes that may be meant as a part of an aggregate's identity."""
        self.every = ".".join(pattern)
        """The filter that matches all of the store's events."""
        self.matches = matcher([self.every])
        tokens_of_id = [_TOKEN_PATTERNS.get(token) or re.escape(token) for token in pattern]
        for place in identity:
            tokens_of_id[place] = "([^.]+)"
        not_a_marker = f"(?!{re.escape(MARKERS)})"
        self.find_id = re.compile(not_a_marker + r"\.".join(tokens_of_id), re.DOTALL).fullmatch
        """Matches the subjects of the store's events. `id_of` reads a match."""
        self.id_of = _tenant_and_id if per_tenant else _id_alone
        self._fits = None if covers(".".join(default), self.every) else matcher([".".join(default)])
        self.template_of_filter = ".".join(identity.get(n, each) for n, each in enumerate(pattern))
        before_id = self.template_of_filter.partition("{id}")[0]
        self._before, _, self._between = before_id.partition("{tenant}")
        """What precedes the tenant, or else the id; and what lies between those two."""
        self.tenant_filter = TenantFilter(self.template_of_filter) if per_tenant else None
        self._default = default
        self._after, self._default_after = (
            "".join(f".{token}" for token in each[self._id_at + 1 :]) for each in (pattern, default)
        )
        markers = [marker_subject(stream, suffix) for suffix in ("guard", f"key.{0:032}")]
        self._markers = [marker for marker in markers if overlap(self.every, marker)]
        """Only a layout that starts with a placeholder can match them."""

    @property
    def has_type(self) -> bool:
        return self._type_at is not None

    def under_the_other_setting(self) -> list[str]:
        """Filters for where its events would be without `{tenant}`, or else with that added."""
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
        """For all of a tenant's aggregates; with `None`, for all of the store's."""
        if tenant is None:
            return self.every
        return f"{self._before}{ids.escape(tenant)}{self._between}*{self._after}"

    def _with_tenant(self, id: str) -> str:
        """The aggregate's filter, up to its id."""
        tenant, own = id.split(SEPARATOR)
        return f"{self._before}{ids.escape(tenant)}{self._between}{ids.escape(own)}"

    def subject(self, id: str, type_name: str, event: object) -> str:
        """`event` has the attributes that the layout names. For `None`, each is `_`."""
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

    def filter_of_type(self, name: str, tenant: str | None = None) -> str:
        """For the events of that name in all aggregates; for all events, if subjects do not say."""
        tokens = ["*" if _PLACEHOLDER.fullmatch(token) else token for token in self._tokens]
        if self._type_at is not None:
            tokens[self._type_at] = name
        if self._tenant_at is not None and tenant is not None:
            tokens[self._tenant_at] = ids.escape(tenant)
        return ".".join(tokens)

    def filters_over(self, subject: str) -> tuple[str, ...]:
        """Those of its aggregate, and of its tenant if it has one."""
        tokens = subject.split(".")
        if self._tenant_at is None:
            return (f"{self._before}{tokens[self._id_at]}{self._after}",)
        start = f"{self._before}{tokens[self._tenant_at]}{self._between}"
        return f"{start}{tokens[self._id_at]}{self._after}", f"{start}*{self._after}"

    def id_in(self, subject: str) -> str:
        tokens = subject.split(".")
        id = ids.unescape(tokens[self._id_at])
        return id if self._tenant_at is None else full_id(ids.unescape(tokens[self._tenant_at]), id)

    def can_reach(self, subject: str) -> bool:
        """Whether some id leads here. Another writer may have escaped its ids differently."""
        tokens = subject.split(".")
        if self._tenant_at is not None and not ids.is_escaped(tokens[self._tenant_at]):
            return False
        return ids.is_escaped(tokens[self._id_at])

    def raw_filter(self, id: str) -> str | None:
        """Where a writer that does not escape ids has this one's events, if no id leads there."""
        before = self._before
        if (tenant := tenant_of(id)) is not None:
            id = own_id(id)
            if not ids.is_escaped(tenant) and is_token(tenant) and is_token(id):
                return f"{before}{tenant}{self._between}{id}{self._after}"
            before += ids.escape(tenant) + self._between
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
        names = [".".join(tokens[at : at + 1 + more]) for more in range(extra, -1, -1)]
        return next((name for name in names if self._allows_more and name in known), names[0])


def _id_alone(match: re.Match[str]) -> str:
    token = match[1]
    return ids.unescape(token) if "%" in token else token


def _tenant_and_id(match: re.Match[str]) -> str:
    return f"{ids.unescape(match[1])}{SEPARATOR}{ids.unescape(match[2])}"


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
    """Its tokens, with `*` for the tenant and the id.

    `written` is the layout, with `*` for each placeholder. `identity` has those two by place.
    """
    tokens = template.replace("{store}", store).split(".") if isinstance(template, str) else []
    given = {n: token for n, token in enumerate(tokens) if token in identity.values()}
    pattern = ["*" if n in given else token for n, token in enumerate(tokens)]
    id_at = max(identity)
    inner = pattern[:-1] if pattern[-1:] == [">"] else pattern
    example = ".".join(identity.get(n, token) for n, token in enumerate(written))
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
