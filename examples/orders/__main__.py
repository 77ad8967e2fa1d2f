"""Run the order service on loopback, with a nats-server and a SQLite database of its own."""

import argparse
import asyncio
import logging
import socket
import sys
from pathlib import Path

import uvicorn

from natsoc.testing import Server

from .app import create_app
from .settings import Settings


async def serve(
    settings: Settings, listener: socket.socket, data: Path | None, quiet: bool
) -> None:
    # By default, nats-server acknowledges a write up to two minutes before it is on disk.
    async with Server(store=data, config="jetstream { sync_interval: always }") as nats:
        database_url = f"sqlite+aiosqlite:///{nats.store / 'orders.db'}"
        local = {"nats_url": nats.url, "database_url": database_url, "replicas": 1}
        app = create_app(settings.model_copy(update=local))
        print(f"API docs: http://127.0.0.1:{listener.getsockname()[1]}/docs")
        print(f"NATS:     {nats.url}, stream {settings.stream}")
        print(f"Data:     {nats.store}{'' if data else ', until you stop'}")
        if settings.token:
            print("Every request needs ORDERS_TOKEN. Unset it to open the API docs in a browser.")
        print("Press Ctrl-C to stop.", flush=True)
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning" if quiet else "info"))
        await server.serve([listener])
        if not server.started:
            sys.exit(1)


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.orders", description=__doc__)
    parser.add_argument("--port", type=int, default=8000, help="0 takes a free one (default: 8000)")
    parser.add_argument("--data", type=Path, help="keep the data in this folder")
    parser.add_argument("--quiet", action="store_true", help="log only warnings")
    options = parser.parse_args()
    logging.basicConfig(level=logging.WARNING if options.quiet else logging.INFO)
    settings = Settings.from_environment()
    try:
        listener = socket.create_server(("127.0.0.1", options.port))
    except (OSError, OverflowError) as error:
        sys.exit(f"cannot listen on port {options.port} ({error}); choose another with --port")
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    try:
        with listener:
            asyncio.run(serve(settings, listener, options.data, options.quiet))
    except KeyboardInterrupt:
        pass


if __name__ == "__main__":
    main()
