"""Listing a store's aggregates."""

from collections.abc import AsyncIterator
from typing import Any

from natsoc._domain.codec import Codec, unescaped_id
from natsoc._format.removals import is_removal
from natsoc._format.subjects import MARKERS
from natsoc._log.session import Session

_PAGE = 1000


async def list_ids(
    codec: Codec[Any], session: Session, tenant: str | None
) -> AsyncIterator[list[str]]:
    """In pages, the full id of each that is not removed: of one tenant, or with `None` of all."""
    layout = codec.layout
    filter = layout.filter_of_tenant(tenant)
    await session.check_filter(filter, session.deadline())
    await codec.tenancy.check(session, session.deadline())
    seen = await _removed_ids(codec, session, tenant)
    page: list[str] = []
    unreachable = ""
    async for subject in session.subjects(filter):
        if subject.startswith(MARKERS):
            continue
        if not layout.can_reach(subject):
            unreachable = subject
        elif (id := layout.id_in(subject)) not in seen:
            seen.add(id)
            page.append(id)
            if len(page) == _PAGE:
                yield page
                page = []
    yield page
    if unreachable:
        raise unescaped_id(unreachable)


async def _removed_ids(codec: Codec[Any], session: Session, tenant: str | None) -> set[str]:
    ids: set[str] = set()
    if codec.removed:
        filter = codec.layout.filter_of_type(codec.removed.__event_name__, tenant)
        scan = session.scan(filter, 0, *await session.head(filter, session.deadline()))
        while page := await scan.page(session.deadline()):
            ids.update(codec.layout.id_in(each.subject) for each in page if is_removal(each))
    return ids
