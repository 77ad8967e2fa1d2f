"""One copy of the service: its parts, and their lifetime."""

import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import anyio
from anyio.abc import TaskStatus
from sqlalchemy.ext.asyncio import create_async_engine

from natsoc import HistoryLost, Log, Projection

from . import workflows
from .notifier import Notifier
from .read_model import ReadModel
from .settings import Settings
from .shop import SUBJECTS, Shop

_logger = logging.getLogger(__name__)


class Service:
    """Copies share only the stream and the database. natsoc lets one work each projection."""

    def __init__(self, settings: Settings, notifier: Notifier) -> None:
        self.settings = settings
        self.log = Log(
            settings.stream, subjects=SUBJECTS, replicas=settings.replicas, timeout=settings.timeout
        )
        self.engine = create_async_engine(settings.database_url, pool_pre_ping=True)
        master_keys = [bytes.fromhex(key) for key in settings.master_key.split(",") if key]
        self.shop = Shop(self.log, settings.pay_within, master_keys)
        self.read_model = ReadModel(self.engine, self.shop.orders.store, lease=settings.lease)
        self.expiry = workflows.expiry(self.shop, lease=settings.lease)
        self.loyalty = workflows.loyalty(self.shop, lease=settings.lease)
        self.confirmations = workflows.confirmations(
            self.shop, notifier, lease=settings.lease, timeout=settings.timeout
        )
        self.projections: list[Projection[Any]] = [
            self.read_model.projection,
            self.expiry,
            self.loyalty,
            self.confirmations,
        ]
        self.alive = False

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self.engine.dispose)
            await self.read_model.create_tables()
            await stack.enter_async_context(self.log.connect(self.settings.nats_url.split(",")))
            await self.shop.check_master_key()
            tasks = await stack.enter_async_context(anyio.create_task_group())
            for projection in self.projections:
                await tasks.start(_run, projection)
            # A projection that fails beyond repair ends this block, but not the web server.
            self.alive = True
            stack.callback(setattr, self, "alive", False)
            yield
            for projection in self.projections:
                await projection.stop()  # Another copy takes over at once.


async def _run(projection: Projection[Any], *, task_status: TaskStatus[None]) -> None:
    try:
        await projection.run(task_status=task_status)
    except HistoryLost:
        # A restart would not cure it. Stay up, so that /ready can say what is wrong.
        _logger.exception("projection %s has stopped", projection.name)
