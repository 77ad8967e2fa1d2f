"""Listing a store's aggregates."""

from collections.abc import AsyncIterator
from typing import Any

from natsoc._domain.codec import Codec, unescaped_id
from natsoc._format.removals import is_removal
from natsoc._format.subjects import MARKERS, matcher
from natsoc._log.session import Session

_AT_ONCE = 256


async def list_ids(codec: Codec[Any], session: Session, tenant: str | None) -> AsyncIterator[str]:
    """Yield the full id of each aggregate that is not removed.

    They are the aggregates of one `tenant`, or with `None` those of the whole store.
    """
    layout = codec.layout
    filter = layout.filter_of_tenant(tenant)
    await session.check_filter(filter, session.deadline())
    await codec.tenancy.check(session, session.deadline())
    removal_filter = None
    if codec.removed:
        removal_filter = layout.filter_of_type(codec.removed.__event_name__, tenant)
    # A scan for removals costs the server time that grows with the stream, and so with all other
    # tenants. For one tenant it is quicker to ask for each subject that may have a removal.
    may_be_removal = None
    if removal_filter and tenant is not None and layout.has_type:
        may_be_removal = matcher([removal_filter])

    ids = set()
    subjects_to_ask = []
    unreachable = ""
    async for subject in session.subjects(filter):
        if subject.startswith(MARKERS):
            continue
        if layout.can_reach(subject):
            ids.add(layout.id_in(subject))
        else:
            unreachable = subject
        if may_be_removal and may_be_removal(subject):
            subjects_to_ask.append(subject)

    removals = []
    if may_be_removal:
        removals = await _ask_each(session, subjects_to_ask)
    elif removal_filter:
        removals = await _scan(session, removal_filter)
    ids.difference_update(map(layout.id_in, removals))
    for id in ids:
        yield id
    if unreachable:
        raise unescaped_id(unreachable)


async def _ask_each(session: Session, subjects: list[str]) -> list[str]:
    """The subjects whose newest message is a removal."""
    removed = []
    for start in range(0, len(subjects), _AT_ONCE):
        heads = await session.reader.heads(subjects[start : start + _AT_ONCE], session.deadline())
        removed += [record.subject for _, record in heads if record and is_removal(record)]
    return removed


async def _scan(session: Session, filter: str) -> list[str]:
    """The subjects of the removals that match."""
    removed = []
    scan = session.scan(filter, 0, *await session.head(filter, session.deadline()))
    while page := await scan.page(session.deadline()):
        removed += [record.subject for record in page if is_removal(record)]
    return removed
