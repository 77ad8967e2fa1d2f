"""The ASGI application: `uvicorn --factory examples.orders.app:create_app`."""

import logging

from fastapi import Depends, FastAPI
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

from natsoc.asgi import Problems, ReadYourWrites

from .api import commands, health, problems, queries
from .api.access import CheckAccess, key_prefix
from .api.dependencies import correlate
from .notifier import LogNotifier, Notifier
from .service import Service
from .settings import Settings

_DESCRIPTION = """
Restock a product, then place an order for it.

- Send a unique `Idempotency-Key` with a command, and it is safe to repeat.
- Send an `ETag` back as `If-Match`, and the command runs only if nothing has changed since.
- Send a command's `Natsoc-Position` with a query, and the answer shows that command.
"""


def create_app(settings: Settings | None = None, notifier: Notifier | None = None) -> FastAPI:
    logging.basicConfig(level=logging.INFO)  # This does nothing if logging is set up already.
    if settings is None:
        settings = Settings.from_environment()
    if notifier is None:
        notifier = LogNotifier()
    service = Service(settings, notifier)

    app = FastAPI(title="Orders", description=_DESCRIPTION, lifespan=lambda _: service.running())
    app.state.service = service
    app.state.key_prefix = key_prefix(settings.token)

    # A request passes through these from the last to the first.
    app.add_middleware(Problems)
    app.add_middleware(ReadYourWrites, service.read_model.projection, timeout=settings.timeout)
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=64 * 1024)
    app.add_middleware(CheckAccess, settings.token)

    app.include_router(
        commands.router, dependencies=[Depends(correlate)], responses=problems.RESPONSES
    )
    app.include_router(queries.router, responses=problems.RESPONSES)
    app.include_router(health.router)
    problems.install(app)
    return app
