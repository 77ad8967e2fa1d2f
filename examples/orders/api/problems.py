"""Errors as problem details (RFC 9457). The `type` tells a client what to do next."""

import logging
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

import sqlalchemy as sa
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from natsoc import Behind, Conflict, KeyReused, OutcomeUnknown, Unavailable

from ..domain.refusals import NoAddresses, NoSuchOrder, OutOfStock, Refused, WrongStatus

_logger = logging.getLogger(__name__)

_MEDIA_TYPE = "application/problem+json"
_RETRY = {"Retry-After": "1"}
_DATABASE_ERRORS = (sa.exc.DBAPIError, sa.exc.TimeoutError, OSError)


class Problem(BaseModel, extra="allow"):
    type: str
    title: str
    status: int
    detail: str


RESPONSES: dict[int | str, dict[str, Any]] = {
    "default": {
        "description": "Problem details",
        "content": {_MEDIA_TYPE: {"schema": Problem.model_json_schema()}},
    }
}


def install(app: FastAPI) -> None:
    expected = (Refused, KeyReused, Conflict, OutcomeUnknown, Unavailable, Behind)
    # Starlette treats `Exception` apart: it sends the answer, and then lets the server log it.
    for kind in (*expected, *_DATABASE_ERRORS, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _explain)


async def _explain(request: Request, error: Exception) -> JSONResponse:
    match error:
        case NoSuchOrder():
            return _problem(404, "no-such-order", str(error))
        case WrongStatus():
            return _problem(409, "wrong-status", str(error))
        case OutOfStock():
            return _problem(409, "out-of-stock", str(error))
        case NoAddresses():
            return _problem(409, "no-addresses", str(error))
        case Refused():
            return _problem(409, "refused", str(error))
        case KeyReused():
            detail = "this key was used with another body; give each request its own key"
            return _problem(422, "key-reused", detail)
        case Conflict() if _failed_precondition(request, error):
            detail = f"the resource is at version {error.actual}; read it again"
            return _problem(412, "precondition-failed", detail)
        case Conflict():
            detail = "other requests kept getting in first, and nothing was stored; try again"
            return _problem(409, "contention", detail, _RETRY)
        case OutcomeUnknown() | Unavailable() | Behind() if request.method == "DELETE":
            _logger.warning("%s is unfinished: %r", request.url.path, error)
            return _problem(503, "unfinished", "the erasure is unfinished; repeat it", _RETRY)
        case OutcomeUnknown():
            _logger.warning("%s has an unknown outcome: %s", request.url.path, error)
            detail = "the command may or may not be stored; repeat it with this Idempotency-Key"
            key = request.state.idempotency_key
            return _problem(504, "outcome-unknown", detail, _RETRY, idempotency_key=key)
        case RequestValidationError():
            errors = [{"loc": each["loc"], "msg": each["msg"]} for each in error.errors()]
            return _problem(422, "invalid-request", "see `errors`", errors=errors)
        case HTTPException():
            name = HTTPStatus(error.status_code).phrase.lower().replace(" ", "-")
            return _problem(error.status_code, name, error.detail, error.headers)
        case _ if isinstance(error, (Unavailable, *_DATABASE_ERRORS)):
            _logger.warning("%s is unavailable: %r", request.url.path, error)
            detail = "a store did not answer, and this attempt changed nothing; try again"
            return _problem(503, "unavailable", detail, _RETRY)
        case _:
            return _problem(500, "internal-error", "the service failed; its log says why")


def _failed_precondition(request: Request, conflict: Conflict) -> bool:
    """A command can also lose to others until its timeout, on its own aggregate or on the stock."""
    conditional = request.headers.get("If-Match", "*") != "*"
    return conditional and conflict.aggregate_id in request.path_params.values()


def _problem(
    status: int, name: str, detail: str, headers: Mapping[str, str] | None = None, **more: object
) -> JSONResponse:
    title = name.replace("-", " ").capitalize()
    problem = Problem(type=f"/problems/{name}", title=title, status=status, detail=detail, **more)
    return JSONResponse(problem.model_dump(), status, headers, _MEDIA_TYPE)
