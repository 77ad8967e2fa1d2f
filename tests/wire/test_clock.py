import asyncio

import pytest

from natsoc._tasks import clean_up, run_with_timeout


async def awaits_something_cancelled():
    """As nats-py's `close` does, if a reconnect was cancelled while it closed the same socket."""
    future = asyncio.get_running_loop().create_future()
    future.cancel()
    await future


async def test_a_cancellation_inside_work_does_not_reach_its_caller():
    await clean_up(awaits_something_cancelled())
    with pytest.raises(TimeoutError):
        await run_with_timeout(awaits_something_cancelled(), 30)
