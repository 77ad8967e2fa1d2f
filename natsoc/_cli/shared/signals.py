"""Letting a command tidy up when it is told to stop.

This uses `signal.signal`, since the handlers of asyncio and anyio run only when the event loop is
free. With those, no second signal could end a process that is stuck in the application's `evolve`.
Windows also lacks them.
"""

import asyncio
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Interrupted(Exception):
    """A signal has stopped the command. `status` is the exit status, as a shell would give it."""

    def __init__(self, number: int) -> None:
        super().__init__("interrupted")
        self.status = 128 + number


@contextmanager
def interruptible() -> Iterator[None]:
    """The first signal cancels the block and raises `Interrupted`. A second ends the process."""
    task = asyncio.current_task()
    loop = asyncio.get_running_loop()
    received: list[int] = []
    if task is None or threading.current_thread() is not threading.main_thread():
        yield
        return

    def stop(number: int, _: object) -> None:
        received.append(number)
        restore()
        loop.call_soon_threadsafe(task.cancel)

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    numbers = [signal.SIGINT, signal.SIGTERM]
    if sys.platform != "win32":
        numbers.append(signal.SIGHUP)
    # A signal that is ignored, as under nohup, stays ignored.
    handlers = {number: signal.getsignal(number) for number in numbers}
    previous = {number: each for number, each in handlers.items() if each != signal.SIG_IGN}
    for number in previous:
        signal.signal(number, stop)
    try:
        yield
    except asyncio.CancelledError as cancelled:
        if not received:
            raise
        task.uncancel()
        error = Interrupted(received[0])
        error.__notes__ = getattr(cancelled, "__notes__", [])
        raise error from None
    finally:
        restore()
