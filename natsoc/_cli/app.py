"""From arguments to a command, and from any failure to one line and an exit status."""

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

FAILED, MISUSED, PIPE_CLOSED = 1, 2, 141
_SECRET = re.compile(r"--(?:password|token|user)[=\0](?=([^\0]+))")  # A user can be a token.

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
    """Give `command` the connection's options in place of its first parameter."""
    shared = inspect.signature(ServerOptions).parameters
    _, *own = inspect.signature(command).parameters.values()

    def bind(**values: Any) -> CommandFunction:
        options = ServerOptions(**{name: values.pop(name) for name in shared})
        return partial(command, options, **values)

    parameters = [*own, *shared.values()]
    vars(bind)["__signature__"] = inspect.Signature(parameters)
    bind.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    app.command(name, help=inspect.getdoc(command))(bind)


_COMMANDS: Sequence[CommandFunction] = (
    check,
    read,
    state,
    export,
    import_,
    purge,
    repair,
    projections,
    parked,
    skip,
    reset,
    relocate,
)
for _command in _COMMANDS:
    _add(_command.__name__.rstrip("_"), _command)


def run(arguments: Sequence[str]) -> int:
    # Without a handler, Python prints what libraries log, tracebacks included.
    silence = logging.NullHandler()
    logging.getLogger().addHandler(silence)
    try:
        _refuse_stray_credentials(arguments)
        parsed = app(_command_first(arguments) or ["--help"], "natsoc", standalone_mode=False)
        status = asyncio.run(parsed()) if callable(parsed) else parsed
        sys.stdout.flush()
        return status or 0
    except BrokenPipeError:
        return PIPE_CLOSED
    except Exception as error:
        status, text = _explain(error)
        if status == MISUSED:  # The parser quotes what it cannot place.
            for secret in _SECRET.findall("\0".join(arguments)):
                text = text.replace(repr(secret)[1:-1], "***").replace(secret, "***")
        tell("; ".join([text, *getattr(error, "__notes__", ())]))
        return status
    finally:
        logging.getLogger().removeHandler(silence)


def _explain(error: Exception) -> tuple[int, str]:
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


def _command_first(arguments: Sequence[str]) -> list[str]:
    """Let options come before the command too: `natsoc -s URL read ORDERS`."""
    at = 0
    while at < len(arguments) and arguments[at].startswith("-"):
        if arguments[at] in ("-h", "--help", "--version"):
            return list(arguments)
        at += 1 if re.match(r"--(tlsfirst|no-context)$|--.*=|-s.", arguments[at]) else 2
    return [*arguments[at : at + 1], *arguments[:at], *arguments[at + 1 :]]


def _refuse_stray_credentials(arguments: Sequence[str]) -> None:
    """An error about a misplaced URL would quote it."""
    for before, argument in zip(["", *arguments], arguments, strict=False):
        if (
            re.search(r"://.*@|^[^.]*(:.*)?@[^@]*:\d+$", argument, re.DOTALL)
            and before not in ("-s", "--server", "--password", "--token", "--user")
            and not argument.startswith(("-s", "--server=", "--password=", "--token=", "--user="))
        ):
            raise typer.BadParameter("a server's URL goes after --server")
