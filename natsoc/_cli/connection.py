"""The options that every command takes, and reaching a stream with them."""

import re
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from natsoc._checks import check_seconds
from natsoc._errors import InvalidInput, Unsupported
from natsoc._format.subjects import check_name
from natsoc._log.jetstream import SEED, JetStream, connect
from natsoc._log.session import Session

StreamName = Annotated[str, typer.Argument(metavar="STREAM", help="The stream's name.")]


def _option(variable: str, help: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, envvar=variable, help=help, rich_help_panel="Connection", **more)


def _file(variable: str, help: str) -> Any:
    return _option(variable, help, exists=True, dir_okay=False)


@dataclass(frozen=True, repr=False, kw_only=True)
class ServerOptions:
    """The names are those of the `nats` command, so that one environment serves both."""

    server: Annotated[
        str | None, _option("NATS_URL", "One URL, or several with commas.", "--server", "-s")
    ] = None
    user: Annotated[str | None, _option("NATS_USER", "A user name.")] = None
    password: Annotated[str | None, _option("NATS_PASSWORD", "That user's password.")] = None
    token: Annotated[str | None, _option("NATS_TOKEN", "An authentication token.")] = None
    creds: Annotated[Path | None, _file("NATS_CREDS", "A credentials file.")] = None
    nkey: Annotated[Path | None, _file("NATS_NKEY", "A file with an NKey seed.")] = None
    tlsca: Annotated[Path | None, _file("NATS_CA", "The authorities to trust.")] = None
    tlscert: Annotated[Path | None, _file("NATS_CERT", "A client certificate.")] = None
    tlskey: Annotated[Path | None, _file("NATS_KEY", "That certificate's key.")] = None
    tlsfirst: Annotated[
        bool, _option("NATS_TLSFIRST", "Start with the TLS handshake.", "--tlsfirst")
    ] = False
    domain: Annotated[
        str | None, _option("NATS_JS_DOMAIN", "A JetStream domain.", "--domain", "--js-domain")
    ] = None
    inbox_prefix: Annotated[
        str | None, _option("NATS_INBOX_PREFIX", "The prefix of reply subjects.")
    ] = None
    timeout: Annotated[
        float, typer.Option(help="Seconds to wait for each answer.", rich_help_panel="Connection")
    ] = 5.0

    @asynccontextmanager
    async def open(self) -> AsyncIterator[JetStream]:
        if not self.server:
            raise typer.BadParameter("give the server's URL with --server or in NATS_URL")
        domain = check_name("domain", self.domain) if self.domain else None
        timeout = check_seconds("--timeout", self.timeout)
        async with connect(self.server, domain, timeout, self._options()) as jetstream:
            yield jetstream

    @asynccontextmanager
    async def reading(self, stream: str, *, any_release: bool = False) -> AsyncIterator[Session]:
        """Unlike a `Log`, this admits a stream with unfit settings, so that it can be copied."""
        async with self.open() as jetstream:
            if (session := await jetstream.inspect(check_name("stream", stream))) is None:
                raise Unsupported(
                    f"stream {stream} does not exist; check its name, account and domain"
                )
            if not any_release and (findings := session.stream.release_findings()):
                raise Unsupported(str(findings[0]))
            yield session

    def _options(self) -> dict[str, Any]:
        if self.password and not self.user:
            raise typer.BadParameter("--password needs --user")
        options = {
            "user": self.user,
            "password": self.password,
            "token": self.token,
            "user_credentials": self.creds and str(self.creds),
            "nkeys_seed_str": self.nkey and _seed_in(self.nkey),
            "tls": self._tls(),
            "tls_handshake_first": self.tlsfirst,
            "inbox_prefix": self.inbox_prefix,
        }
        return {name: value for name, value in options.items() if value}

    def _tls(self) -> ssl.SSLContext | None:
        if not (self.tlsca or self.tlscert or self.tlskey or self.tlsfirst):
            return None
        if self.tlskey and not self.tlscert:
            raise typer.BadParameter("--tlskey needs --tlscert")
        files = "--tlsca"
        try:
            context = ssl.create_default_context(cafile=self.tlsca)
            files = "--tlscert and --tlskey"
            if self.tlscert:
                context.load_cert_chain(self.tlscert, self.tlskey)
        except OSError as error:
            raise InvalidInput(f"cannot load {files}: {error}; give PEM files") from None
        return context


def _seed_in(file: Path) -> str:
    if not (seed := re.search(SEED, file.read_text(errors="replace"))):
        raise InvalidInput(f"{file} has no user's NKey seed, which starts with SU")
    return seed[0]
