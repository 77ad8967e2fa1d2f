"""Who may call the service.

With `ORDERS_TOKEN`, every caller must send that token. Without it, the service answers only
programs on its own machine. A loopback address alone does not prove that, since a reverse proxy
and a web page in a local browser also call from loopback, for someone else.

The check is a middleware, so it also covers every endpoint that you add.
"""

import hashlib
import hmac
import re
from ipaddress import IPv6Address, ip_address

from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from .problems import problem_response

_HEALTH_CHECKS = ("/health", "/ready")
_PROXY_HEADERS = re.compile(r"forwarded|x-forwarded-.*|x-real-ip|via")
_LOOPBACK_HOST = re.compile(r"(localhost|127(\.[0-9]{1,3}){3}|\[::1\])(:[0-9]+)?", re.IGNORECASE)


class CheckAccess:
    """Turns a caller away before any other part of the service sees the request."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app = app
        self._token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        refusal = refusal_for(HTTPConnection(scope), self._token)
        if refusal is None:
            await self._app(scope, receive, send)
        elif _is_health_check(scope):
            # Without the headers, since Natsoc-Position would reveal how long the log is.
            await self._app({**scope, "headers": []}, receive, send)
        else:
            await refusal(scope, receive, send)


def refusal_for(request: HTTPConnection, token: str | None) -> Response | None:
    """The answer for a caller who may not use the service, or `None` for one who may."""
    if token:
        if _has_token(request, token):
            return None
        detail = "send `Authorization: Bearer <token>`, with the service's ORDERS_TOKEN"
        return problem_response(401, "unauthorized", detail, {"WWW-Authenticate": "Bearer"})
    if reason := _why_not_local(request):
        detail = (
            f"{reason}; call 127.0.0.1 directly from the service's own machine, or start the "
            "service with ORDERS_TOKEN and send that as a bearer token"
        )
        return problem_response(403, "local-only", detail)
    return None


def key_prefix(token: str | None) -> str:
    """The text that goes before every idempotency key, so that each token has keys of its own.

    An order's id is a hash of the whole key, so an id can be used to test guesses at the token.
    scrypt makes each guess slow. Changing this function is as bad as changing the token: a repeat
    of an earlier request would run again.
    """
    if not token:
        return ""
    digest = hashlib.scrypt(token.encode(), salt=b"orders keys", n=2**14, r=8, p=1, dklen=16)
    return f"{digest.hex()} "


def _is_health_check(scope: Scope) -> bool:
    path = scope["path"].removeprefix(scope.get("root_path", ""))
    return scope.get("method") == "GET" and path in _HEALTH_CHECKS


def _has_token(request: HTTPConnection, token: str) -> bool:
    scheme, _, sent = request.headers.get("Authorization", "").partition(" ")
    # As bytes, because compare_digest raises on text that is not ASCII.
    matches = hmac.compare_digest(sent.strip(" ").encode(), token.encode())
    return scheme.lower() == "bearer" and matches


def _why_not_local(request: HTTPConnection) -> str | None:
    # This comes first, since uvicorn may have taken the client's address from X-Forwarded-For.
    if any(_PROXY_HEADERS.fullmatch(name) for name in request.headers):
        return "the request came through a proxy"
    if request.scope.get("http_version") == "1.0":
        return "the request uses HTTP/1.0, which is the sign of a proxy that adds no header"
    if request.client is None or not _is_loopback(request.client.host):
        return "the request did not come from a loopback address"

    # A web site can point its own name at 127.0.0.1 (DNS rebinding), and then read the answers.
    host = request.headers.get("Host", "")
    if not _LOOPBACK_HOST.fullmatch(host):
        return "the Host header is neither localhost nor a loopback address"

    # Any web page can make a browser send a POST here. The browser names that page in Origin.
    origin = request.headers.get("Origin")
    if origin not in (None, f"http://{host}", f"https://{host}"):
        return "the request came from a web page of another origin"
    return None


def _is_loopback(host: str) -> bool:
    try:
        address = ip_address(host)
    except ValueError:
        return False
    if isinstance(address, IPv6Address) and address.ipv4_mapped:
        return address.ipv4_mapped.is_loopback
    return address.is_loopback
