"""Whether servers sync before they acknowledge. Only their monitoring port can tell."""

import asyncio
from collections.abc import Sequence
from http.client import HTTPException
from typing import Annotated
from urllib.error import HTTPError
from urllib.request import urlopen

import typer
from pydantic import AliasPath, BaseModel, Field, HttpUrl, ValidationError

from natsoc._cli.shared.durations import format_duration
from natsoc._errors import Unavailable
from natsoc._log.jetstream import Finding
from natsoc._log.session import Stream

_MOST_BYTES = 2**20


def _parse_url(text: str) -> str:
    """Turn the value of `--monitor` into the address of that server's page `/varz`."""
    try:
        url = HttpUrl(text if "://" in text else f"http://{text}")
    except ValidationError:
        raise typer.BadParameter("give a URL such as http://host:8222") from None
    if url.username or url.password or url.query or url.fragment:
        raise typer.BadParameter("give a URL with no login and no query, such as http://host:8222")
    return f"{str(url).rstrip('/').removesuffix('/varz')}/varz"


Monitors = Annotated[
    list[str] | None,
    typer.Option(
        "--monitor",
        metavar="URL",
        parser=_parse_url,
        help="A server's monitoring port, to check its sync_interval. Repeat it for each node.",
    ),
]


class _ServerSettings(BaseModel):
    server_name: str
    sync_always: bool = Field(
        False, validation_alias=AliasPath("jetstream", "config", "sync_always")
    )
    sync_interval: int = Field(
        0, validation_alias=AliasPath("jetstream", "config", "sync_interval")
    )


async def check_syncing(stream: Stream, urls: Sequence[str], timeout: float) -> list[Finding]:
    servers = [await asyncio.to_thread(_read, url, timeout) for url in dict.fromkeys(urls)]
    findings = [
        Finding(
            False,
            f"server {server.server_name} has sync_interval "
            f"{format_duration(server.sync_interval / 1e9)}, so a power cut can lose writes that "
            "it has acknowledged",
            "put `jetstream { sync_interval: always }` in its configuration, and restart it",
        )
        for server in servers
        if server.sync_interval and not server.sync_always
    ]
    checked = {server.server_name for server in servers}
    others = [node for node in stream.leadership.nodes if node not in checked]
    if urls and others:
        problem = f"stream {stream.name} is on {', '.join(others)}, which no --monitor leads to"
        findings.append(Finding(False, problem, "give --monitor once for each of its servers"))
    return findings


def _read(url: str, timeout: float) -> _ServerSettings:
    try:
        with urlopen(url, timeout=timeout) as response:
            return _ServerSettings.model_validate_json(response.read(_MOST_BYTES))
    except (OSError, HTTPException, ValidationError) as error:
        if isinstance(error, HTTPError):
            error.close()  # It holds the response's socket.
        cause = error if isinstance(error, OSError) else "it is no page of a NATS server"
        raise Unavailable(
            f"cannot read {url}: {cause}; --monitor takes the server's monitoring port (http_port)"
        ) from None
