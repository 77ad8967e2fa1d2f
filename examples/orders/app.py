"""The ASGI application: `uvicorn --factory examples.orders.app:create_app`."""

from fastapi import FastAPI
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

from natsoc.asgi import ReadYourWrites

from .api import commands, health, problems, queries
from .service import Service
from .settings import Settings

_DESCRIPTION = """
Restock a product, then place an order for it.

- Send a unique `Idempotency-Key` with a command, and it is safe to repeat.
- Send an `ETag` back as `If-Match`, and the command runs only if nothing has changed since.
- Send a command's `Natsoc-Position` with a query, and the answer shows that command.
"""


def create_app(settings: Settings | None = None) -> FastAPI:
    service = Service(settings or Settings.from_environment())
    app = FastAPI(title="Orders", description=_DESCRIPTION, lifespan=lambda _: service.running())
    app.state.service = service
    app.add_middleware(
        ReadYourWrites, service.read_model.projection, timeout=service.settings.timeout
    )
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=64 * 1024)
    app.include_router(commands.router, responses=problems.RESPONSES)
    app.include_router(queries.router, responses=problems.RESPONSES)
    app.include_router(health.router)
    problems.install(app)
    return app
