"""The first release beside events with encrypted fields."""

from typing import Annotated

from natsoc import Event, EventStore, Log
from natsoc.privacy import Erased, Keyring, Personal
from tests.promises.test_data_in_checkpoints import released  # noqa: F401
from tests.support import PATIENCE


class Added(Event):
    by: Annotated[str, Personal("")]
    saw: int | None = None


async def test_it_stops_rather_than_take_a_replacement_for_the_value(
    released,  # noqa: F811
    natsoc_url,
    natsoc_stream,
):
    await released("write", "append", "a", "clear")
    async with Log(natsoc_stream, timeout=PATIENCE).connect(natsoc_url) as log:
        store = EventStore(log, "tally", Added | Erased, keyring=Keyring(log, [bytes(32)]))
        await store.append("a", [Added(by="Zoë")], expect=2)
        assert [event.data.by for event in (await store.read("a")).events] == ["clear"] * 2 + [
            "Zoë"
        ]
    assert "sequence 3" in await released("undecodable", "a")
