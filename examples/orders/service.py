"""One copy of the service: its parts, and their lifetime."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from sqlalchemy.ext.asyncio import create_async_engine

from natsoc import HistoryLost, Log, Runnable, Workers, running

from . import workflows
from .notifier import Notifier
from .read_model import ReadModel
from .settings import Settings
from .shop import SUBJECTS, Shop


class Service:
    """The log, the database, the commands and the projections of one process.

    Copies share only NATS and the database. natsoc runs each projection in one copy at a time.
    """

    def __init__(self, settings: Settings, notifier: Notifier) -> None:
        self.settings = settings
        self.log = Log(
            settings.stream, subjects=SUBJECTS, replicas=settings.replicas, timeout=settings.timeout
        )
        self.engine = create_async_engine(
            settings.database_url,
            pool_pre_ping=True,
            hide_parameters=True,  # Otherwise a database error quotes addresses.
        )
        master_keys = [bytes.fromhex(key) for key in settings.master_key.split(",") if key]
        self.shop = Shop(self.log, settings.pay_within, master_keys)
        self.read_model = ReadModel(self.engine, self.shop.orders.store, lease=settings.lease)
        self.expiry = workflows.expiry(self.shop, lease=settings.lease)
        self.loyalty = workflows.loyalty(self.shop, lease=settings.lease)
        self.confirmations = workflows.confirmations(
            self.shop, notifier, lease=settings.lease, timeout=settings.timeout
        )
        self.projections: list[Runnable] = [
            self.read_model.projection,
            self.expiry,
            self.loyalty,
            self.confirmations,
        ]
        self._workers: Workers | None = None

    @property
    def alive(self) -> bool:
        """Whether this copy is running, and no projection has a failure that a restart may cure.

        A restart cannot bring back lost history, so the copy stays up and /ready reports the loss.
        """
        if self._workers is None:
            return False
        return all(isinstance(error, HistoryLost) for error in self._workers.failed.values())

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            await self.read_model.create_tables()
            async with self.log.connect(self.settings.nats_url.split(",")):
                await self.shop.check_master_key()
                async with running(*self.projections) as self._workers:
                    yield
        finally:
            self._workers = None
            await self.engine.dispose()
