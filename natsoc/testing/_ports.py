"""Loopback ports that no other process is given meanwhile."""

import socket
import sys
from contextlib import ExitStack

HOST = "127.0.0.1"


def reserve_port(until: ExitStack) -> int:
    """Pick a free port and keep it, through a server's restarts, until the stack is closed.

    Linux never gives a bound port to a process that asks for any free one, yet lets a server that
    names the port listen there. Other systems allow no such sharing, so there it is only picked.
    """
    holder = until.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((HOST, 0))
    port: int = holder.getsockname()[1]
    if sys.platform != "linux":
        holder.close()
    return port
