"""The other clients, each with the fastest code for a job that we could write on it."""

import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from importlib import import_module

from benchmarks.clients.client import Client


@asynccontextmanager
async def connect_all(url: str) -> AsyncIterator[list[Client]]:
    """nats-py first, then the others that are installed."""
    async with AsyncExitStack() as stack:
        clients: list[Client] = []
        for name in ("nats_py", "jetstream_extra", "natsio", "jetstreamext"):
            try:
                module = import_module(f"{__name__}.{name}")
            except ModuleNotFoundError as error:
                print(f"  {name} is left out: {error}", file=sys.stderr)
            else:
                clients += await stack.enter_async_context(module.connect(url))
        yield clients
