"""What makes a command safe to repeat, and conditional on a version."""

from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from pydantic import BaseModel

from natsoc import Repository


class KeyReused(Exception):
    """The key belongs to an earlier command that asked for something else."""


@dataclass(frozen=True)
class Intent:
    key: str
    """Of all commands with one key, only the first is carried out."""
    body: BaseModel | None = None
    """What is asked. Its digest is stored with the events, to tell a retry from a reused key."""
    versions: frozenset[int] = frozenset()
    """If any are given, the aggregate must be at one of them."""

    @property
    def metadata(self) -> dict[str, str]:
        body = self.body.model_dump_json(exclude_defaults=True) if self.body else ""
        return {"request": sha256(body.encode()).hexdigest()[:32]}

    async def expect(self, repository: Repository[Any, Any], id: str) -> int | None:
        """The one version to expect. It is the write that enforces it, not this read."""
        if len(self.versions) > 1:
            current = (await repository.load(id)).version
            if current in self.versions:
                return current
        return max(self.versions, default=None)

    async def check_retry(self, repository: Repository[Any, Any], id: str, version: int) -> None:
        """Raise unless the key's first write, which ended at `version`, asked for the same."""
        history = await repository.store.read(id, until=version, last=1)
        if history.events[0].metadata.get("request") != self.metadata["request"]:
            raise KeyReused("this key was used with another body; give each request its own key")
