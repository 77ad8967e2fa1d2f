"""The jobs that a client may be able to do."""

import os
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

Headers = dict[str, str]
Outgoing = tuple[str, bytes, Headers]
Handle = Callable[[bytes], object]

PAGE = 1000
PATIENCE = 60


@dataclass(frozen=True)
class Client:
    name: str
    read: Callable[[str, str, Handle], Awaitable[None]] | None = None
    """Hand over the payloads in a stream that match a filter, up to the newest."""
    publish: Callable[[str, bytes, Headers], Awaitable[int]] | None = None
    """Store a message, and return its sequence."""
    commit: Callable[[Sequence[Outgoing]], Awaitable[int]] | None = None
    """Store an atomic batch, and return its last sequence."""
    ingest: Callable[[Sequence[tuple[str, bytes]]], Awaitable[None]] | None = None
    """Store many messages."""


def stage(messages: Sequence[Outgoing]) -> Sequence[Outgoing]:
    """Add the headers of an atomic batch."""
    batch = os.urandom(8).hex()
    for number, (_, _, headers) in enumerate(messages, 1):
        headers["Nats-Batch-Id"] = batch
        headers["Nats-Batch-Sequence"] = str(number)
    messages[-1][2]["Nats-Batch-Commit"] = "1"
    return messages
