"""From arguments to a command, and from any failure to one line and an exit status.

A command is an async function whose first parameter takes the `ServerOptions`. Typer only parses:
it returns the command with its arguments bound, and `run` runs that. So every failure, of the
parser or of the command, reaches the same handler.
"""

import asyncio
import inspect
import logging
import re
import sys
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from importlib.metadata import version
from typing import Annotated, Any

import typer

from natsoc._cli.check.command import check
from natsoc._cli.projections.orders import relocate, reset
from natsoc._cli.projections.parked import parked, skip
from natsoc._cli.projections.status import projections
from natsoc._cli.purge.command import purge
from natsoc._cli.read.command import read
from natsoc._cli.repair import repair
from natsoc._cli.shared.connection import ServerOptions
from natsoc._cli.shared.signals import Interrupted
from natsoc._cli.shared.terminal import tell
from natsoc._cli.state import state
from natsoc._cli.transfer.export import export
from natsoc._cli.transfer.importing import import_
from natsoc._errors import NatsocError

FAILED = 1
MISUSED = 2
PIPE_CLOSED = 141  # 128 + SIGPIPE

_SECRET = re.compile(r"--(?:password|token|user)[=\0](?=([^\0]+))")
"""Finds the secrets in arguments that are joined by NUL. The value of `--user` can be a token."""
_NEEDS_NO_NEXT = re.compile(r"--(tlsfirst|no-context)$|--.*=|-s.")
"""A connection's option that is a flag, or has its value attached."""
_URL_WITH_LOGIN = re.compile(r"://.*@|^[^.]*(:.*)?@[^@]*:\d+$", re.DOTALL)

CommandFunction = Callable[..., Coroutine[Any, Any, int | None]]

app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})


def _show_version(asked: bool) -> None:
    if asked:
        print(f"natsoc {version('natsoc')}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show natsoc's version.")
    ] = False,
) -> None:
    """Check, read, copy, purge and watch a JetStream stream that is used as an event store."""


def _add(name: str, command: CommandFunction) -> None:
    """Register `command`, with the connection's options in place of its first parameter."""
    shared = inspect.signature(ServerOptions).parameters
    _, *own = inspect.signature(command).parameters.values()

    def bind(**values: Any) -> CommandFunction:
        options = ServerOptions(**{name: values.pop(name) for name in shared})
        return partial(command, options, **values)

    parameters = [*own, *shared.values()]
    vars(bind)["__signature__"] = inspect.Signature(parameters)
    bind.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    app.command(name, help=inspect.getdoc(command))(bind)


_COMMANDS: dict[str, CommandFunction] = {
    "check": check,
    "read": read,
    "state": state,
    "export": export,
    "import": import_,
    "purge": purge,
    "repair": repair,
    "projections": projections,
    "parked": parked,
    "skip": skip,
    "reset": reset,
    "relocate": relocate,
}
for _name, _command in _COMMANDS.items():
    _add(_name, _command)


def run(arguments: Sequence[str]) -> int:
    """Run the command that `arguments` name, and return its exit status."""
    # Without a handler, Python prints what libraries log, tracebacks included.
    silence = logging.NullHandler()
    logging.getLogger().addHandler(silence)
    try:
        _refuse_stray_credentials(arguments)
        parsed = app(_command_first(arguments) or ["--help"], "natsoc", standalone_mode=False)
        # After --help or --version, typer returns an exit status in place of a command.
        status = asyncio.run(parsed()) if callable(parsed) else parsed
        sys.stdout.flush()
        return status or 0
    except BrokenPipeError:
        return PIPE_CLOSED
    except Exception as error:
        status, text = _explain(error)
        if status == MISUSED:
            text = _hide_secrets(text, arguments)
        tell("; ".join([text, *getattr(error, "__notes__", ())]))
        return status
    finally:
        logging.getLogger().removeHandler(silence)


def _explain(error: Exception) -> tuple[int, str]:
    """The exit status and the message for a failure."""
    # Typer's usage errors have no common public base class across its releases.
    if hasattr(error, "format_message"):
        text = error.format_message().removeprefix("Invalid value: ").rstrip(".")
        return MISUSED, f"{text} (see --help)"
    if isinstance(error, Interrupted):
        return error.status, str(error)
    if isinstance(error, NatsocError):
        return FAILED, str(error)
    if isinstance(error, OSError):
        where = f"{error.filename}: " if error.filename else ""
        return FAILED, f"{where}{error.strerror or error}"
    return FAILED, f"unexpected {type(error).__name__}: {error}"


def _hide_secrets(text: str, arguments: Sequence[str]) -> str:
    """The parser quotes the arguments that it cannot place, plainly or as their `repr`."""
    for secret in _SECRET.findall("\0".join(arguments)):
        text = text.replace(repr(secret)[1:-1], "***").replace(secret, "***")
    return text


def _command_first(arguments: Sequence[str]) -> list[str]:
    """Let options come before the command too: `natsoc -s URL read ORDERS`."""
    at = 0
    while at < len(arguments) and arguments[at].startswith("-"):
        if arguments[at] in ("-h", "--help", "--version"):
            return list(arguments)
        at += 1 if _NEEDS_NO_NEXT.match(arguments[at]) else 2
    return [*arguments[at : at + 1], *arguments[:at], *arguments[at + 1 :]]


def _refuse_stray_credentials(arguments: Sequence[str]) -> None:
    """Refuse a misplaced URL that holds a login, before some other error can quote it."""
    for before, argument in zip(["", *arguments], arguments, strict=False):
        if (
            _URL_WITH_LOGIN.search(argument)
            and before not in ("-s", "--server", "--password", "--token", "--user")
            and not argument.startswith(("-s", "--server=", "--password=", "--token=", "--user="))
        ):
            raise typer.BadParameter("a server's URL goes after --server")
