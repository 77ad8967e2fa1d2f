"""The service's own errors, as problem details (RFC 9457).

natsoc's errors are answered by `natsoc.asgi.Problems`. The one exception is `OutcomeUnknown`,
whose answer here also tells the client which key to repeat the request with.
"""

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

from natsoc import OutcomeUnknown

from ..domain.refusals import NoAddresses, NoSuchOrder, OutOfStock, Refused, WrongStatus

_logger = logging.getLogger(__name__)

_MEDIA_TYPE = "application/problem+json"
RETRY = {"Retry-After": "1"}
DATABASE_ERRORS = (sa.exc.DBAPIError, sa.exc.TimeoutError, OSError)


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
    for kind in (Refused, OutcomeUnknown, RequestValidationError, HTTPException, *DATABASE_ERRORS):
        app.add_exception_handler(kind, _explain)
    # Starlette calls this one last, after `Problems`, and then lets the server log the error.
    app.add_exception_handler(Exception, _explain)


async def _explain(request: Request, error: Exception) -> JSONResponse:
    match error:
        case NoSuchOrder():
            return problem_response(404, "no-such-order", str(error))
        case WrongStatus():
            return problem_response(409, "wrong-status", str(error))
        case OutOfStock():
            return problem_response(409, "out-of-stock", str(error))
        case NoAddresses():
            return problem_response(409, "no-addresses", str(error))
        case Refused():
            return problem_response(409, "refused", str(error))
        case OutcomeUnknown():
            _logger.warning("%s has an unknown outcome: %s", request.url.path, error)
            detail = "the command may or may not be stored; repeat it with this Idempotency-Key"
            key = request.state.idempotency_key
            return problem_response(504, "outcome-unknown", detail, RETRY, idempotency_key=key)
        case RequestValidationError():
            errors = [{"loc": each["loc"], "msg": each["msg"]} for each in error.errors()]
            return problem_response(422, "invalid-request", "see `errors`", errors=errors)
        case HTTPException():
            name = HTTPStatus(error.status_code).phrase.lower().replace(" ", "-")
            return problem_response(error.status_code, name, error.detail, error.headers)
        case _ if isinstance(error, DATABASE_ERRORS):
            _logger.warning("%s is unavailable: %r", request.url.path, error)
            detail = "the database did not answer; try again"
            return problem_response(503, "unavailable", detail, RETRY)
        case _:
            return problem_response(500, "internal-error", "the service failed; its log says why")


def problem_response(
    status: int, name: str, detail: str, headers: Mapping[str, str] | None = None, **more: object
) -> JSONResponse:
    title = name.replace("-", " ").capitalize()
    problem = Problem(type=f"/problems/{name}", title=title, status=status, detail=detail, **more)
    return JSONResponse(problem.model_dump(), status, headers, _MEDIA_TYPE)
