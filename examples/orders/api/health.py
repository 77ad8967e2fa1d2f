"""Endpoints for an orchestrator or a load balancer. Anyone may call them."""

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from .access import refusal_for
from .dependencies import Running

router = APIRouter(tags=["health"])


class Progress(BaseModel):
    state: str
    lag: int
    error: str | None
    parked: int


class Readiness(BaseModel):
    ready: bool
    projections: dict[str, Progress]


@router.get("/health", responses={503: {"description": "This copy should be restarted."}})
async def health(service: Running, response: Response) -> dict[str, bool]:
    """This copy's projections have not crashed. The check calls neither NATS nor the database."""
    response.status_code = 200 if service.alive else 503
    return {"alive": service.alive}


@router.get("/ready", responses={503: {"description": "This copy should get no traffic."}})
async def ready(request: Request, service: Running, response: Response) -> Readiness:
    """NATS and the database answer, and the read model is running and not far behind.

    `projections` is empty for a caller who may not use the rest of the service.
    """
    projections = {}
    for projection in service.projections:
        status = await projection.status()
        # An error's text can quote data, so it goes only to the logs.
        error = type(status.error).__name__ if status.error else None
        projections[projection.name] = Progress(
            state=status.state, lag=status.lag, error=error, parked=status.parked
        )

    # A late or parked workflow is worth an alert, but is no reason to turn orders away.
    orders = projections[service.read_model.projection.name]
    ready = orders.state not in ("stopped", "lost") and orders.lag <= service.settings.max_lag
    response.status_code = 200 if ready else 503
    if refusal_for(request, service.settings.token) is not None:
        projections = {}
    return Readiness(ready=ready, projections=projections)
