from datetime import datetime
from zoneinfo import ZoneInfo

from natsoc import Event, EventStore, Log
from tests.support import api


class Booked(Event):
    at: datetime


async def test_a_zone_survives_an_export_and_an_import(
    natsoc, natsoc_log, natsoc_url, nc, tmp_path
):
    at = datetime(2027, 10, 31, 2, 30, tzinfo=ZoneInfo("Europe/Oslo"), fold=1)
    stream = natsoc_log.stream
    await EventStore(natsoc_log, "order", Booked).append("a", [Booked(at=at)], expect=0)
    (await natsoc("export", stream, tmp_path / "file")).ok()
    await api(nc, f"STREAM.DELETE.{stream}")
    (await natsoc("import", stream, tmp_path / "file")).ok()

    async with Log(stream, read_only=True).connect(natsoc_url) as log:
        history = await EventStore(log, "order", Booked).read("a")
    assert repr(history.events[0].data.at) == repr(at)
