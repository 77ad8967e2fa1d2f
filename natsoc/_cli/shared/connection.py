"""The options that every command takes, and reaching a stream with them."""

import re
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Self

import typer

from natsoc._checks import check_seconds
from natsoc._cli.shared.context import SavedSettings, selected_context
from natsoc._cli.shared.durations import parse_seconds
from natsoc._cli.shared.terminal import tell
from natsoc._errors import InvalidInput, Unsupported
from natsoc._format.subjects import check_name
from natsoc._log.jetstream import SEED, JetStream, connect
from natsoc._log.session import Session


def _option(variable: str | None, help: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, envvar=variable, help=help, rich_help_panel="Connection", **more)


def _file(variable: str, help: str) -> Any:
    return _option(variable, help, exists=True, dir_okay=False)


@dataclass(frozen=True, repr=False, kw_only=True)
class ServerOptions:
    """The options that say how to reach a server and log in to it.

    The names are those of the `nats` command, so that one environment serves both. That command has
    no variables for `tlsfirst`, `domain` and `inbox_prefix`, so only natsoc reads those three.
    """

    server: Annotated[
        str | None, _option("NATS_URL", "One URL, or several with commas.", "--server", "-s")
    ] = None
    user: Annotated[str | None, _option("NATS_USER", "A user name, or a token.")] = None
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
        float,
        _option(
            "NATS_TIMEOUT", "The wait for each answer.", parser=parse_seconds, metavar="DURATION"
        ),
    ] = 5.0
    context: Annotated[
        str | None, _option("NATS_CONTEXT", "A context of the nats command, or its file.")
    ] = None
    no_context: Annotated[bool, _option(None, "Use no context.", "--no-context")] = False

    @asynccontextmanager
    async def open(self) -> AsyncIterator[JetStream]:
        """Connect to the server. A context supplies the options that were not given."""
        options = self._with_user_as_token()._with_context()
        if not options.server:
            raise typer.BadParameter(
                "give the server's URL with --server or in NATS_URL, or a context that has one"
            )
        domain = check_name("domain", options.domain) if options.domain else None
        timeout = check_seconds("--timeout", options.timeout)
        async with connect(options.server, domain, timeout, options._for_client()) as jetstream:
            yield jetstream

    @asynccontextmanager
    async def open_stream(
        self, stream: str, *, any_release: bool = False, may_write: bool = False
    ) -> AsyncIterator[Session]:
        """Connect to an existing stream.

        Unlike a `Log`, this admits a stream with unfit settings, so that it can be copied or
        repaired. A server of an unsupported release is refused, unless `any_release` is set.
        """
        async with self.open() as jetstream:
            session = await jetstream.inspect(check_name("stream", stream), read_only=not may_write)
            if session is None:
                raise Unsupported(
                    f"stream {stream} does not exist; check its name, account and domain"
                )
            findings = [] if any_release else session.stream.release_findings()
            if findings:
                raise Unsupported(str(findings[0]))
            yield session

    def _with_user_as_token(self) -> Self:
        """For the `nats` command, a lone `--user` is a token. A context's `user` never is."""
        is_token = self.user and not self.password and not self._has_other_login()
        return replace(self, user=None, token=self.user) if is_token else self

    def _with_context(self) -> Self:
        if self.no_context:
            return self
        name = self.context or selected_context()
        if not name:
            return self
        if self.context or not self.server:
            return self._filled_from(SavedSettings(name))
        # The user gave a server and named no context. The selected context then applies only if
        # it is for that server, and a fault in it does not stop the command.
        try:
            context = SavedSettings(name)
        except InvalidInput:
            return self
        try:
            return self._filled_from(context) if context.has_servers(self.server) else self
        except InvalidInput as error:
            tell(f"warning: going on without a context, since {error}")
            return self

    def _filled_from(self, context: SavedSettings) -> Self:
        given = {name for name, value in vars(self).items() if value}
        has_login = bool(self.user) or self._has_other_login()
        return replace(self, **context.options(given, has_login))

    def _has_other_login(self) -> bool:
        """Whether a login is given by other means than `user` and `password`."""
        return bool(self.token or self.creds or self.nkey) or "@" in (self.server or "")

    def _for_client(self) -> dict[str, Any]:
        """The options as nats-py's `connect` takes them."""
        if self.password and not self.user:
            raise typer.BadParameter("--password needs --user")
        options = {
            "token": self.token,
            "user_credentials": str(self.creds) if self.creds else None,
            "nkeys_seed_str": _seed_in(self.nkey) if self.nkey else None,
            "tls": self._tls(),
            "tls_handshake_first": self.tlsfirst,
            "inbox_prefix": self.inbox_prefix,
        }
        given = {name: value for name, value in options.items() if value}
        if self.user and (self.password or not self._has_other_login()):
            given |= {"user": self.user, "password": self.password or ""}
        return given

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
    seed = re.search(SEED, file.read_text(errors="replace"))
    if not seed:
        raise InvalidInput(f"{file} has no user's NKey seed, which starts with SU")
    return seed[0]
