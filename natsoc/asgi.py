"""Middleware for any ASGI application: read-your-writes, and natsoc's errors as HTTP answers."""

import json
import math
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any, NamedTuple

from natsoc._checks import check_seconds
from natsoc._errors import (
    AggregateRemoved,
    Behind,
    Conflict,
    InvalidInput,
    KeyReused,
    NoSuchAggregate,
    OutcomeUnknown,
    Taken,
    Unavailable,
    WrongVersion,
)
from natsoc._format.tokens import Origin, Position
from natsoc._log.log import is_of_a_log
from natsoc._log.session import watch_writes
from natsoc._projections.runnable import Runnable
from natsoc._telemetry import logger
from natsoc._time import Deadline

__all__ = ["Problems", "ReadYourWrites"]

_AsgiMessage = MutableMapping[str, Any]
_Receive = Callable[[], Awaitable[_AsgiMessage]]
_Send = Callable[[_AsgiMessage], Awaitable[None]]

_HEADER = b"natsoc-position"


class ReadYourWrites:
    """ASGI middleware that lets a client read its own writes from a read model.

    Each response carries the position of its request's writes in the header `Natsoc-Position`. A
    GET or HEAD request that sends this header back waits until `projections` show that position. If
    they do not within `timeout` seconds, it gets 503. The positions of several streams are
    separated by commas.

    With `timeout=0`, each checkpoint is looked at once. If instances are nested, each of them sees
    every write.
    """

    def __init__(
        self,
        app: Callable[[Any, Any, Any], Awaitable[None]],
        *projections: Runnable,
        timeout: float = 0.5,
    ) -> None:
        given = projections and all(isinstance(each, Runnable) for each in projections)
        if not given or not callable(app):
            raise InvalidInput("ReadYourWrites takes an application, then one or more projections")
        self._app = app
        self._timeout = check_seconds("timeout", timeout, zero=True)
        streams = sorted({projection.log.stream for projection in projections})
        self._streams = {stream: Origin.of(stream, None) for stream in streams}
        self._projections = projections

    async def __call__(self, scope: _AsgiMessage, receive: _Receive, send: _Send) -> None:
        """Serve one ASGI connection. Anything but HTTP goes straight to the application."""
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if scope["method"] in ("GET", "HEAD"):
            values = [value for name, value in scope["headers"] if name.lower() == _HEADER]
            try:
                await self._wait(b",".join(values))
            except InvalidInput as error:
                return await _refuse(scope, send, 400, "Bad Natsoc-Position", str(error))
            except (Behind, Unavailable) as error:
                # The error's own text can quote the handler's failure, which is not for clients.
                detail = "The read model does not show that position yet."
                seconds = error.retry_after if isinstance(error, Behind) else 1
                return await _refuse(scope, send, 503, "Read model behind", detail, seconds)

        with watch_writes() as written:

            async def send_with_position(message: _AsgiMessage) -> None:
                if message["type"] == "http.response.start" and written:
                    tokens = ",".join(str(written[stream]) for stream in sorted(written))
                    headers = message.get("headers", ())
                    kept = [header for header in headers if header[0].lower() != _HEADER]
                    message = {**message, "headers": [*kept, (_HEADER, tokens.encode())]}
                await send(message)

            await self._app(scope, receive, send_with_position)

    async def _wait(self, header: bytes) -> None:
        greatest: dict[str, Position] = {}
        tokens = filter(None, map(str.strip, header.decode("latin-1").split(",")))
        positions = [Position.parse(token) for token in tokens]
        for position in positions:
            for stream, origin in self._streams.items():
                if origin.same_name(position):
                    greatest[stream] = max(position, greatest.get(stream, position))
        # A stream that no projection here reads has nothing to wait for.
        if positions and not greatest and not any(map(is_of_a_log, positions)):
            raise InvalidInput(f"position {positions[0]} is not of a stream that this service uses")
        deadline = Deadline.after(self._timeout)
        for projection in self._projections:
            await projection.wait(greatest.get(projection.log.stream), deadline.remaining)


class Problems:
    """ASGI middleware that turns natsoc's errors into HTTP answers, as RFC 9457 problems.

    It answers only the errors that a client can act on, and all others pass through. An answer
    never has the error's own text, which names subjects and streams.
    """

    def __init__(self, app: Callable[[Any, Any, Any], Awaitable[None]]) -> None:
        if not callable(app):
            raise InvalidInput("Problems takes an application: app.add_middleware(Problems)")
        self._app = app

    async def __call__(self, scope: _AsgiMessage, receive: _Receive, send: _Send) -> None:
        """Serve one ASGI connection. Anything but HTTP goes straight to the application."""
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        has_answered = False

        async def note_and_send(message: _AsgiMessage) -> None:
            nonlocal has_answered
            has_answered = True
            await send(message)

        try:
            await self._app(scope, receive, note_and_send)
        except Exception as error:
            problem = _problem_for(error, scope)
            if problem is None or has_answered:
                raise
            if problem.status >= 500:  # The server's own log will not show it.
                logger.warning("a request got %d: %s", problem.status, error)
            await _refuse(scope, send, *problem)


class _Problem(NamedTuple):
    status: int
    title: str
    detail: str
    retry_after: float = 0


def _problem_for(error: Exception, scope: _AsgiMessage) -> _Problem | None:
    has_if_match = any(name.lower() == b"if-match" for name, _ in scope["headers"])
    match error:
        case ExceptionGroup(exceptions=[only]):  # as from a task group
            return _problem_for(only, scope)
        case NoSuchAggregate():
            return _Problem(404, "Not Found", "It does not exist.")
        case AggregateRemoved():
            return _Problem(410, "Gone", "It has been removed.")
        case WrongVersion() if has_if_match:
            return _Problem(412, "Precondition Failed", "It is not at that version.")
        case WrongVersion():
            return _Problem(409, "Conflict", "It is not at the expected version.")
        case Conflict():
            return _Problem(409, "Conflict", "Another request changed it first.", retry_after=1)
        case Taken():
            return _Problem(409, "Conflict", "That value is taken.")
        case KeyReused():
            return _Problem(422, "Unprocessable Content", "The key belongs to another request.")
        case Unavailable():
            detail = "The store did not answer in time."
            return _Problem(503, "Service Unavailable", detail, retry_after=1)
        case Behind():
            detail = "The read model has not caught up."
            return _Problem(503, "Service Unavailable", detail, error.retry_after or 1)
        case OutcomeUnknown():
            detail = "It may or may not be stored. Repeat it only under the same key."
            return _Problem(504, "Gateway Timeout", detail, retry_after=1)
    return None


async def _refuse(
    scope: _AsgiMessage, send: _Send, status: int, title: str, detail: str, retry_after: float = 0
) -> None:
    body = json.dumps(
        {"type": "about:blank", "title": title, "status": status, "detail": detail}
    ).encode()
    headers = [
        (b"content-type", b"application/problem+json"),
        (b"content-length", b"%d" % len(body)),
        (b"cache-control", b"no-store"),
    ]
    if retry_after:
        headers.append((b"retry-after", b"%d" % math.ceil(retry_after)))
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": b"" if scope["method"] == "HEAD" else body})
