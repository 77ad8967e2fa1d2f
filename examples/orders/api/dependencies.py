"""What the endpoints take from a request, besides its path and body."""

import re
from collections.abc import AsyncIterator
from typing import Annotated
from uuid import uuid4

from fastapi import Depends, Header, HTTPException, Request, Response

from natsoc import context

from ..service import Service

_TAG = r'(?:W/)?"[^"]*"'
_TAGS = re.compile(rf"[ \t,]*{_TAG}(?:[ \t]*,[ \t,]*{_TAG})*[ \t,]*")
_VERSION = re.compile(r'"(0|[1-9][0-9]{0,17})"')


def etag(version: int) -> str:
    return f'"{version}"'


async def correlate(
    response: Response, x_request_id: Annotated[str, Header()] = ""
) -> AsyncIterator[None]:
    """Make X-Request-Id the correlation id of the events that the request stores.

    A missing or unusable id is replaced, since it is no reason to refuse an order.
    """
    id = x_request_id if re.fullmatch("[ -~]{1,256}", x_request_id) else str(uuid4())
    response.headers["X-Request-Id"] = id
    with context(correlation_id=id):
        yield


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _versions(
    request: Request,
    _: Annotated[
        str | None, Header(alias="If-Match", description='An ETag with its quotes, such as "1".')
    ] = None,
) -> frozenset[int]:
    """The versions that If-Match allows. An empty set allows any."""
    lines = request.headers.getlist("If-Match")
    header = ",".join(lines)
    if not lines or header == "*":  # Commands refuse an order that does not exist anyway.
        return frozenset()
    if not _TAGS.fullmatch(header):
        raise HTTPException(400, 'If-Match takes * or ETags with their quotes, such as "1"')
    # A weak tag, or one that is not ours, is well formed but never matches.
    matches = (_VERSION.fullmatch(tag) for tag in re.findall(_TAG, header))
    if versions := frozenset(int(match[1]) for match in matches if match):
        return versions
    raise HTTPException(412, "If-Match has no ETag of this service; read the resource again")


async def _key(
    request: Request,
    key: Annotated[
        str | None,
        Header(
            alias="Idempotency-Key",
            description="A unique text, such as a UUID. Send the same one with every retry.",
            min_length=1,
            max_length=255,
        ),
    ] = None,
) -> str:
    """The key that natsoc gets: the client's key, scoped by the token and the URL's path."""
    if key is None:
        key = str(uuid4())
    # After an unknown outcome, the answer tells the client to repeat the request with this key.
    request.state.idempotency_key = key
    # Once callers have accounts, put the caller's id in place of the token's prefix.
    return f"{request.app.state.key_prefix}{request.url.path} {key}"


Running = Annotated[Service, Depends(_service)]
Key = Annotated[str, Depends(_key)]
IfMatch = Annotated[frozenset[int], Depends(_versions)]
