"""The digest of a fold, and of what is derived from its states."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

from natsoc._domain.digest.code import digest_code
from natsoc._telemetry import logger


@dataclass(slots=True)
class FoldDigest:
    """It is read once, and before the first fold, which may change what the code reaches.

    It cannot be read when it is made, since the code's module may not yet have defined all that.
    """

    functions: Sequence[Callable[..., Any]]
    events: Mapping[str, Any]
    state: Any
    otherwise: str
    """What follows if the code cannot be read."""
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
