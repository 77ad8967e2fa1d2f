"""Finding the application's stores and repositories that `--with` names."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import import_module
from operator import attrgetter
from typing import Any

import typer
from pydantic import ValidationError

from natsoc._domain.codec import Codec
from natsoc._domain.history.states import States
from natsoc._domain.repository import Repository
from natsoc._domain.store import EventStore
from natsoc._errors import InvalidInput


@dataclass(slots=True)
class StoreCode:
    """The application's code for one store. It holds no `Log`, so it cannot connect or write."""

    codec: Codec[Any]
    repositories: dict[str, States[Any, Any]] = field(default_factory=dict)  # by MODULE:NAME
    buckets: dict[str, str] = field(default_factory=dict)
    """The buckets that the code names in place of the default ones, each with its purpose."""


def find_code(targets: Sequence[str], stream: str) -> list[StoreCode]:
    """Import each `MODULE:NAME`. A store or a repository that is named twice is taken once."""
    if targets:
        sys.path.insert(0, os.getcwd())  # An installed command does not search this directory.
    stores: dict[EventStore[Any], StoreCode] = {}
    named = {_find(target): target for target in targets}
    for found, target in named.items():
        store = found.store if isinstance(found, Repository) else found
        if store.log.stream != stream:
            raise typer.BadParameter(
                f"--with {target} belongs to stream {store.log.stream}, not to {stream}"
            )
        code = stores.setdefault(store, StoreCode(store._codec))
        if store._keyring and store._keyring._bucket:
            code.buckets[store._keyring._bucket] = "keys"
        if isinstance(found, Repository):
            code.repositories[target] = found._states
            snapshots = found._states.snapshots
            if snapshots and snapshots.bucket_name:
                code.buckets[snapshots.bucket_name] = "snapshots"
    return list(stores.values())


def find_repository(target: str, stream: str) -> States[Any, Any]:
    (code,) = find_code([target], stream)
    if not code.repositories:
        raise typer.BadParameter(f"--with {target} is an EventStore; name a Repository on it")
    return code.repositories[target]


def _find(target: str) -> EventStore[Any] | Repository[Any, Any]:
    module, _, name = target.partition(":")
    if not all([*module.split("."), *name.split(".")]) or "/" in module:
        raise typer.BadParameter(f"--with takes MODULE:NAME, such as shop.app:orders, not {target}")
    try:
        found = attrgetter(name)(_import(module))
    except AttributeError as error:
        raise typer.BadParameter(f"--with {target}: {error}") from None
    if not isinstance(found, EventStore | Repository):
        raise typer.BadParameter(
            f"--with {target} must be an EventStore or a Repository, not {type(found).__name__}"
        )
    return found


def _import(module: str) -> object:
    try:
        return import_module(module)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            raise typer.BadParameter(
                f"--with finds no module {module} in the current directory or on Python's path"
            ) from None
        text = str(error)
        if isinstance(error, ValidationError):  # Its text could quote secret settings.
            text = ", ".join(
                f"{'.'.join(map(str, each['loc']))}: {each['type']}" for each in error.errors()
            )
        raise InvalidInput(f"importing {module} raises {type(error).__name__}: {text}") from None
