"""Why the application's code fails on an event, in words that hold none of the event's values.

Values may be personal. Also, failures are grouped by their cause, and a value would give each
failure a group of its own. So no exception's text is used, since most of them quote a value.
"""

import sys
from traceback import walk_tb
from typing import Any, NamedTuple

from pydantic import ValidationError

from natsoc._domain.codec import Codec
from natsoc._domain.personal.sealing import Secrets, Unreadable
from natsoc._domain.values.faults import Changed, describe_fault
from natsoc._errors import DecodeError
from natsoc._format.events import NO_KEYRING, is_encrypted
from natsoc._format.record import Record

_LIBRARIES = sys.stdlib_module_names | {"natsoc", "pydantic"}


class Cause(NamedTuple):
    problem: str
    cure: str


def why_undecodable(
    codec: Codec[Any], record: Record, secrets: Secrets | None, error: BaseException
) -> Cause:
    if isinstance(secrets, Unreadable):
        return Cause(secrets.problem, secrets.cure)
    name = codec.name_of(record)
    if name is None:
        return Cause("nothing names its type", "check the store's layout and type_header")
    payload = codec.by_name.get(name)
    if payload is None:
        return Cause("its name is unknown", codec.cure_for(name))
    cls = payload.cls
    cause = error.__context__ if isinstance(error, DecodeError) else error
    if secrets is None and is_encrypted(record):
        return Cause(NO_KEYRING, "give the store its keyring, or restore the event")
    if cause is None:
        known = f"{cls.__name__} reads revisions up to {cls.__event_revision__}"
        return Cause(f"it has another revision, and {known}", "deploy the newer code")
    if isinstance(cause, Changed):
        return Cause(*str(cause).split("; ", 1))
    if isinstance(cause, ValidationError):
        problem = f"it is no {cls.__name__} ({describe_fault(cause, cls)})"
        return Cause(problem, "raise the event's revision, and mend the data in upcast")
    return Cause(f"decoding {describe_raise(cause)}", "make upcast and the validators accept it")


def describe_raise(error: BaseException) -> str:
    """Name the exception's class, and the innermost line of the application that it passed."""
    places = [
        f" at {frame.f_globals.get('__name__')}:{line}"
        for frame, line in walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES
    ]
    return f"raises {type(error).__name__}{places[-1] if places else ''}"
