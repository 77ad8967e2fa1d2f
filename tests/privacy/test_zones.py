"""A marked time keeps its zone, which can say where a person lives, inside the ciphertext."""

from datetime import datetime, timedelta, timezone
from typing import Annotated
from zoneinfo import ZoneInfo

import pytest

from natsoc import Event, Repository
from natsoc.privacy import Personal
from tests.privacy.support import release

OSLO = ZoneInfo("Europe/Oslo")
PARIS = ZoneInfo("Europe/Paris")
FIXED = timezone(timedelta(hours=1))


class Visited(Event):
    home: Annotated[list[datetime], Personal([])]
    shop: datetime


def zones_of(event):
    return [getattr(time.tzinfo, "key", None) for time in (*event.home, event.shop)]


@pytest.mark.parametrize(("home", "shop"), [(OSLO, PARIS), (OSLO, FIXED), (FIXED, PARIS)], ids=str)
async def test_marked_and_clear_times_each_keep_their_own_zone(site, home, shop):
    nine = datetime(2030, 3, 1, 9)
    event = Visited(home=[nine.replace(tzinfo=home)], shop=nine.replace(tzinfo=shop))
    store = await release(site, Visited)
    repository = Repository(store, initial=tuple, evolve=lambda state, event: (*state, event))
    (cached,) = (await repository.execute("c9", lambda _: event)).state
    cold = await release(site, Visited)
    read = (await cold.read("c9")).events[0].data
    assert zones_of(read) == zones_of(cached) == zones_of(event)

    stored = str(await site.message(1))
    assert "Oslo" not in stored and ("Paris" in stored) == (shop is PARIS)
    await store._keyring.erase("c9")
    assert zones_of((await cold.read("c9")).events[0].data) == zones_of(event)[1:]
