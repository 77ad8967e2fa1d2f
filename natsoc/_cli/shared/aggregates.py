"""Telling which aggregate a subject belongs to, even without the application's code.

An aggregate is named by its filter, such as `order.42.>`. To get from a subject to that filter, one
needs the *shape* of the store's filters: which tokens are kept, and which are wildcards. A shape is
known from a layout that is given, or is learnt from the guards that the server has stored with
natsoc's events. Failing both, it is that of the default layout.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Annotated

import typer

from natsoc._format import headers
from natsoc._format.commits import read_stamp
from natsoc._format.events import VERSION
from natsoc._format.layout import Layout
from natsoc._format.links import LINKS
from natsoc._format.record import Record, find_header
from natsoc._format.subjects import matcher, matches
from natsoc._format.tenants import TenantFilter, read_tenant_filter

Layouts = Annotated[
    list[str] | None,
    typer.Option(
        "--layout",
        help="A store's layout, such as 'acme.orders.{id}.{type}', where the stored guards do not "
        "show it. Repeat it for several.",
    ),
]

Shape = tuple[str, ...]
"""A filter with its literal tokens left blank."""

_DEFAULT: Shape = ("", "", ">")
ANY_STORE = "natsoc-any-store"
"""The store's name in a layout from `--layout`. It is replaced with a wildcard for matching."""
_VERSION = headers.needle(VERSION)
_LINKS = headers.needle(LINKS)
_GUARDED = headers.needle("Nats-Expected-Last-Subject-Sequence")
_FILTER = headers.needle("Nats-Expected-Last-Subject-Sequence-Subject")


def stored_guards(records: Iterable[Record]) -> set[str]:
    """The subject filters that these messages were stored under."""
    return {
        (find_header(record, _FILTER) or b"").decode(errors="replace") or record.subject
        for record in records
        if find_header(record, _GUARDED)
    }


def given_layout(template: str, stream: str) -> Layout:
    """Parse `--layout`. There `{store}` stands for any store, and `{tenant}` means `per_tenant`."""
    before_id = template.partition("{id}")[0]
    return Layout(template, ANY_STORE, stream, per_tenant="{tenant}" in before_id)


class Aggregates:
    """Maps subjects to aggregates: by the given layouts, else the learnt ones, else the default."""

    def __init__(self, templates: Sequence[str] | None, stream: str) -> None:
        self._given: list[tuple[Callable[[str], object], Shape]] = []
        self._fixed: set[str] = set()
        """Tokens that may be a layout's own, and so need not be escaped as an id is."""
        for template in templates or ():
            self._fixed.update(template.split("."))
            layout = given_layout(template, stream)
            every = matcher([layout.every.replace(ANY_STORE, "*")])
            self._given.append((every, _shape(layout.template_of_filter)))
        self._tenant_filters: set[TenantFilter] = set()
        self._learnt: dict[Shape, set[str]] = {}
        """Each shape that guards have shown, with the `_family` of each store that has it."""
        self._shown: set[str] = set()
        """The first tokens under which natsoc's own commits show the default layout."""

    def prefer(self, layout: Layout) -> None:
        """Try a store's own layout, with its `guard_filter`, before all others."""
        self._given.insert(0, (layout.matches, _shape(layout.template_of_filter)))

    def learn(self, commit: Sequence[Record]) -> bool:
        """Learn layouts from a commit, since natsoc guards each event with its aggregate's filter.

        Returns whether a layout was new, in which case earlier subjects may have been misjudged.
        """
        guards = stored_guards(commit)
        is_new = self._learn_tenants(commit)
        if not guards:
            return is_new
        for record in commit:
            if self.filter(record.subject) in guards:
                # Only natsoc's own commits have links. The guard of an import may be a guess.
                if find_header(record, _LINKS) and not self._named_filter(record.subject):
                    self._shown.add(record.subject.partition(".")[0])
            elif find_header(record, _VERSION) and read_stamp(record):
                for guard in guards:
                    shape = _shape(guard)
                    if "" in shape and matches(guard, record.subject):
                        self._learnt.setdefault(shape, set()).add(_family(guard))
                        self._fixed.add(_last_literal(guard))
                        is_new |= self.filter(record.subject) == guard
        return is_new

    def _learn_tenants(self, commit: Sequence[Record]) -> bool:
        """An event of a `per_tenant` store names its layout, also in a copy that has no guards."""
        new = set(filter(None, map(read_tenant_filter, commit))) - self._tenant_filters
        self._tenant_filters |= new
        for each in new:
            self._given.append((matcher([each.every]), _shape(each.template)))
            self._fixed.update(each.template.split("."))
        return bool(new)

    def filter(self, subject: str) -> str | None:
        """The filter of the subject's aggregate, or `None` if the subject fits no layout."""
        return self._named_filter(subject) or _fill(_DEFAULT, subject)

    def filter_and_id(self, subject: str) -> tuple[str, str]:
        """The aggregate's filter, and the token that holds its id. The token is "" if in doubt."""
        filter = self.filter(subject) or subject
        token = _last_literal(filter)
        return filter, "" if token in self._fixed else token

    def is_guess(self, subject: str) -> bool:
        """Whether the subject gets the default layout only because nothing shows another."""
        return not self._named_filter(subject) and subject.partition(".")[0] not in self._shown

    def _named_filter(self, subject: str) -> str | None:
        """The aggregate's filter by a given or a learnt layout, if one fits the subject."""
        for every, shape in self._given:
            if every(subject):
                return _fill(shape, subject)
        for shape, families in self._learnt.items():
            filter = _fill(shape, subject)
            if filter and _family(filter) in families:
                return filter
        return None

    def covering(self, subject: str) -> set[str]:
        """Every aggregate's filter that a write to `subject` could move."""
        shapes = [_DEFAULT, *self._learnt, *(shape for _, shape in self._given)]
        return {_fill(shape, subject) or subject for shape in shapes} | {subject}


def _shape(filter: str) -> Shape:
    return tuple(token if token in ("*", ">") else "" for token in filter.split("."))


def _fill(shape: Shape, subject: str) -> str | None:
    """Fill the blanks of `shape` with the subject's tokens. `None` if their lengths do not fit."""
    tokens = subject.split(".")
    if len(tokens) < len(shape) or (len(tokens) > len(shape) and shape[-1] != ">"):
        return None
    return ".".join([wildcard or token for wildcard, token in zip(shape, tokens, strict=False)])


def _last_literal(filter: str) -> str:
    return [token for token in filter.split(".") if token not in ("*", ">")][-1]


def _family(filter: str) -> str:
    """What one store's filters share: the tokens before the last literal one (usually the id)."""
    tokens = filter.split(".")
    while tokens and tokens.pop() in ("*", ">"):
        pass
    return ".".join(tokens)
