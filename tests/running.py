"""Running projections for the length of a block."""

import asyncio
from contextlib import asynccontextmanager


@asynccontextmanager
async def running(view):
    """Yields the task of `view.run`, which a test that expects it to fail must await."""
    task = asyncio.create_task(view.run())
    try:
        yield task
    finally:
        task.cancel()
        await asyncio.wait([task])
        if not task.cancelled():
            task.exception()
