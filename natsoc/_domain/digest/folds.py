"""The digest of a fold, and of what is derived from its states."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

from natsoc._domain.digest.code import digest_code
from natsoc._telemetry import logger


@dataclass(slots=True)
class FoldDigest:
    """A digest that is computed once, at the first call of `read`.

    That must be before the first fold, which may change values that the code reaches. It cannot be
    as early as the constructor, since the code's module may not have defined everything yet.
    """

    functions: Sequence[Callable[..., Any]]
    events: Mapping[str, Any]
    state: Any
    otherwise: str
    """For the warning: the consequence if the code cannot be read."""
    _digest: str = ""

    def read(self) -> str:
        if not self._digest:
            try:
                self._digest = digest_code(self.functions, self.events, self.state)
            except Exception as error:
                self._digest = uuid4().hex[:16]
                logger.warning(
                    "%s, since reading its code raises %r; give it digest=False",
                    self.otherwise,
                    error,
                )
        return self._digest
