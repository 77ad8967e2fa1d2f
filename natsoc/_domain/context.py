"""What a request or a handler gives to every event that is written on its behalf."""

import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from inspect import CO_ASYNC_GENERATOR, CO_GENERATOR
from itertools import pairwise
from traceback import walk_stack
from types import EllipsisType, FrameType, MappingProxyType
from typing import Any, NamedTuple
from uuid import UUID

from natsoc._domain.event import Event, Recorded
from natsoc._errors import InvalidInput
from natsoc._format.commits import event_id
from natsoc._format.correlation import CAUSATION, CORRELATION, header_value, stored_correlation
from natsoc._format.events import METADATA, encode_metadata
from natsoc._format.headers import to_lines
from natsoc._format.ids import Id, id_text
from natsoc._format.record import Record
from natsoc._telemetry import logger

_THREAD_POOLS = ("anyio.", "concurrent.futures.")


class Context(NamedTuple):
    """The values of the present `context`.

    `cause` is kept as a record, and its ids are parsed only for a write, since most handlers write
    nothing.
    """

    cause: Record | None = None
    correlation_id: str | None = None
    metadata: Mapping[str, Any] = MappingProxyType({})
    tenant: str | None = None


NO_CONTEXT = Context()
current_context = ContextVar("natsoc context", default=NO_CONTEXT)


def handling(event: Recorded[Event]) -> Context:
    """The context in which a handler gets `event`."""
    fields = event._record, None, NO_CONTEXT.metadata, event.tenant
    return tuple.__new__(Context, fields)  # This costs half as much as calling the class.


def current_tenant() -> str | None:
    """Return the tenant of the present `context`, or `None` if it has none."""
    return current_context.get().tenant


@contextmanager
def context(
    *,
    tenant: Id | EllipsisType | None = ...,
    correlation_id: str | UUID | None = None,
    caused_by: Recorded[Event] | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> Iterator[None]:
    """Set the tenant, ids and metadata for calls in the block, and in tasks started there.

    `tenant` says whose aggregates the calls on `per_tenant` stores read and write. `None` means no
    tenant.

    `correlation_id` and `metadata` are stored with every event that is written. `caused_by` records
    an event as their cause. It also passes on that event's tenant, if it has one, and its
    correlation id, or else its `event_id`.

    An inner context overrides an outer one, and a call's own `metadata` overrides both.
    """
    outer = current_context.get()
    inner = outer
    if caused_by is not None:
        if not isinstance(caused_by, Recorded):
            raise InvalidInput(f"caused_by takes a Recorded event, not {type(caused_by).__name__}")
        inner = inner._replace(cause=caused_by._record, correlation_id=None)
        inner = inner._replace(tenant=caused_by.tenant or outer.tenant)
    if tenant is not ...:
        inner = inner._replace(tenant=None if tenant is None else id_text(tenant, "a tenant"))
    if correlation_id is not None:
        inner = inner._replace(correlation_id=id_text(correlation_id, "a correlation_id"))
    if text := encode_metadata(metadata):
        inner = inner._replace(metadata={**inner.metadata, **json.loads(text)})
    if _is_entered_for_another_thread():
        raise InvalidInput(
            "natsoc.context was entered in a worker thread that only starts a generator, so no "
            "event would get it; in FastAPI, make the dependency `async def`"
        )
    if outer.tenant not in (None, inner.tenant) and _is_entered_by_async_generator():
        raise InvalidInput(
            "natsoc.context would switch the tenant inside an async generator, and so for the code "
            "that iterates over it too; move the block into a function that does not yield"
        )
    token = current_context.set(inner)
    try:
        yield
    finally:
        try:
            current_context.reset(token)
        except ValueError:
            logger.warning(
                "a natsoc.context ended in another task or thread than it began in, so the events "
                "in between may lack it"
            )


def _is_entered_for_another_thread() -> bool:
    """Whether a thread pool is running a generator that enters the context and then yields.

    The pool runs each job in a copy of the context variables, and drops that copy at the yield.
    """
    for frame, _ in walk_stack(sys._getframe(1)):
        module = _module_of(frame)
        if module != "contextlib" and not frame.f_code.co_flags & CO_GENERATOR:
            return module.startswith(_THREAD_POOLS)
    return False


def _is_entered_by_async_generator() -> bool:
    """Whether the code that enters the context is an async generator.

    Such a generator shares its consumer's context variables, and leaves them set if the consumer's
    loop ends early. A generator that `contextlib` runs is always finished, so in that case the code
    that uses the context manager is what counts.
    """
    for frame, caller in pairwise(frame for frame, _ in walk_stack(sys._getframe(1))):
        flags = frame.f_code.co_flags
        is_managed = (
            flags & (CO_GENERATOR | CO_ASYNC_GENERATOR) and _module_of(caller) == "contextlib"
        )
        if _module_of(frame) != "contextlib" and not is_managed:
            return bool(flags & CO_ASYNC_GENERATOR)
    return False


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def event_headers(metadata: Mapping[str, Any] | None) -> str:
    """The header lines that the present context and a call's `metadata` give to its events."""
    context = current_context.get()
    # The next test covers this case too. This one is quicker, and most writes end here.
    if metadata is None and context is NO_CONTEXT:
        return ""
    cause, correlation_id, shared, _ = context
    if metadata is None and not (cause or correlation_id or shared):
        return ""
    text = encode_metadata(metadata)
    if shared:
        text = encode_metadata({**shared, **(metadata or {})})
    headers = {METADATA: text} if text else {}
    if cause:
        cause_id = event_id(cause)
        headers[CAUSATION] = header_value(cause_id)
        correlation_id = correlation_id or stored_correlation(cause) or cause_id
    if correlation_id:
        headers[CORRELATION] = header_value(correlation_id)
    return to_lines(headers)
