"""Listing a store's aggregates."""

from collections.abc import AsyncIterator
from typing import Any

from natsoc._domain.codec import Codec, unescaped_id
from natsoc._format.removals import is_removal
from natsoc._format.subjects import MARKERS, matcher
from natsoc._log.session import Session

_AT_ONCE = 256


async def list_ids(codec: Codec[Any], session: Session, tenant: str | None) -> AsyncIterator[str]:
    """The full id of each that is not removed: of one tenant, or with `None` of all."""
    layout = codec.layout
    filter = layout.filter_of_tenant(tenant)
    await session.check_filter(filter, session.deadline())
    await codec.tenancy.check(session, session.deadline())
    removed = codec.removed
    removals = layout.filter_of_type(removed.__event_name__, tenant) if removed else None
    # A scan costs the server time that grows with the stream, and so with all other tenants.
    asks_each = tenant is not None and layout.has_type
    may_be_removal = matcher([removals]) if removals and asks_each else None

    ids = set()
    doubtful = []
    unreachable = ""
    async for subject in session.subjects(filter):
        if subject.startswith(MARKERS):
            continue
        if layout.can_reach(subject):
            ids.add(layout.id_in(subject))
        else:
            unreachable = subject
        if may_be_removal and may_be_removal(subject):
            doubtful.append(subject)

    if removals:
        found = await (_ask_each(session, doubtful) if asks_each else _scan(session, removals))
        ids.difference_update(map(layout.id_in, found))
    for id in ids:
        yield id
    if unreachable:
        raise unescaped_id(unreachable)


async def _ask_each(session: Session, subjects: list[str]) -> list[str]:
    """Those whose newest message is a removal."""
    removed = []
    for start in range(0, len(subjects), _AT_ONCE):
        heads = await session.heads(subjects[start : start + _AT_ONCE], session.deadline())
        removed += [record.subject for _, record in heads if record and is_removal(record)]
    return removed


async def _scan(session: Session, filter: str) -> list[str]:
    """The subjects of the removals that match."""
    removed = []
    scan = session.scan(filter, 0, *await session.head(filter, session.deadline()))
    while page := await scan.page(session.deadline()):
        removed += [record.subject for record in page if is_removal(record)]
    return removed
