"""How the code uses names, which decides how much of a value can affect a state.

A name is not tied to its owner: `event.total` makes `total` count on every class that is reached.
"""

import re
from dataclasses import dataclass, field

LOOKUP = "[]"
"""A use such as `name[key]` or `key in name`."""
WHOLE = "*"
"""Any use but a lookup or an attribute, such as a call, a loop or being passed on."""

_FINDERS = frozenset(
    {"getattr", "__getattribute__", "attrgetter", "methodcaller", "getmembers"}
    | {"vars", "__dict__", "globals", "eval"}
)
_IN_TEMPLATE = re.compile(r"\{([\w.]+)")


@dataclass(slots=True)
class Usage:
    """What the code that has been read so far does with each name."""

    uses: dict[str, frozenset[str]] = field(default_factory=dict)
    """For each name that is read: `LOOKUP`, `WHOLE`, and the attributes that are taken from it."""
    assigned: set[str] = field(default_factory=set)
    """The globals, attributes and variables of closures that get new values."""

    @property
    def computes_names(self) -> bool:
        """Whether the code can reach an attribute without spelling it out."""
        return not _FINDERS.isdisjoint(self.uses)

    def of(self, name: str) -> frozenset[str]:
        return self.uses.get(name, frozenset({WHOLE}))

    def add(self, name: str, *uses: str) -> None:
        self.uses[name] = self.uses.get(name, frozenset()).union(uses)

    def add_text(self, text: str) -> None:
        """Note the names in a string, which `attrgetter`, `case` or `str.format` may look up."""
        for path in _IN_TEMPLATE.findall(text) or [text]:
            for name in path.split("."):
                if name.isidentifier():
                    self.add(name, WHOLE)

    def update(self, other: "Usage") -> None:
        self.assigned |= other.assigned
        for name, uses in other.uses.items():
            self.add(name, *uses)

    def copy(self) -> "Usage":
        return Usage(self.uses.copy(), self.assigned.copy())
