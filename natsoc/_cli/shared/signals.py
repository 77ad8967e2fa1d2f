"""Letting a command tidy up when it is told to stop."""

import asyncio
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Interrupted(Exception):
    def __init__(self, number: int) -> None:
        super().__init__("interrupted")
        self.status = 128 + number


@contextmanager
def interruptible() -> Iterator[None]:
    """The first signal cancels the block and raises `Interrupted`. A second ends the process."""
    task, loop, received = asyncio.current_task(), asyncio.get_running_loop(), []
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
    # One that is ignored, as under nohup, stays so.
    previous = {n: signal.getsignal(n) for n in numbers if signal.getsignal(n) != signal.SIG_IGN}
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
