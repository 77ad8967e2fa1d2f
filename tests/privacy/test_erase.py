"""What every kind of reader gets before and after an erasure."""

import asyncio
from datetime import UTC, datetime

import pytest
import sqlalchemy as sa

from natsoc import (
    ANY,
    Conflict,
    EventStore,
    HistoryLost,
    InvalidInput,
    KvCheckpoint,
    Timer,
    Unsupported,
    atomically,
    context,
)
from natsoc._domain.history import events
from natsoc._domain.personal.keys import vault
from natsoc.privacy import Erased, Keyring
from natsoc.sql import SqlCheckpoint, StateTable
from tests.domain.support import measure, on_one_node_and_three
from tests.privacy.support import (
    MASTER_KEY,
    SUBJECTS,
    Paid,
    Registered,
    Shop,
    entries,
    live_keys,
    placed,
    value_of,
    values,
)
from tests.projections.conftest import database, quick_retries  # noqa: F401
from tests.projections.support import SQL, on, until_parked
from tests.support import PATIENCE, running, soon, until

BEFORE = ("Elm St", "Oak St", "Paid")
AFTER = (None, "Oak St", "Paid", "Erased")


async def fill(shop):
    """Order o1 has data of two owners."""
    await shop.register("c9", "zoe@example.com", key="signup")
    both = [placed("c9", "Elm St"), placed("c7", "Oak St"), Paid()]
    await shop.orders.store.append("o1", both, expect=0)
    await shop.place("o2", "c7", "Oak St")


@on_one_node_and_three
async def test_a_process_with_warm_caches_gives_replacements_as_soon_as_erase_returns(
    shop, open_shop
):
    await fill(shop)
    first = (await shop.orders.store.read("o1")).events[0]

    async def repeat(shop):
        return value_of((await shop.register("c9", "another", key="signup")).events[0])

    async def no_op(shop):
        return (await shop.orders.execute("o1", lambda _: None)).state

    async def command(shop):
        return (await shop.customers.execute("c9", lambda _: Registered(email="new"))).state[0]

    async def unit(shop):
        return (await atomically(shop.log, lambda unit: unit.load(shop.orders, "o1"))).value.state

    async def read(shop, **options):
        return values(await shop.orders.store.read("o1", **options))

    readers = [
        (lambda shop: shop.order("o1"), BEFORE, AFTER),
        (lambda shop: shop.order("o1", until=2), BEFORE[:2], AFTER[:2]),
        (lambda shop: shop.order("o1", until=first.position), BEFORE[:1], AFTER[:1]),
        (lambda shop: shop.order("o1", until=first.time), BEFORE, AFTER[:3]),
        (read, BEFORE, AFTER),
        (lambda shop: read(shop, until=1), BEFORE[:1], AFTER[:1]),
        (lambda shop: shop.follow(2, "o1"), list(BEFORE[:2]), list(AFTER[:2])),
        (lambda shop: shop.follow(2), list(BEFORE[:2]), list(AFTER[:2])),
        (no_op, BEFORE, AFTER),
        (unit, BEFORE, AFTER),
        (repeat, "zoe@example.com", ""),
        (command, "zoe@example.com", ""),
    ]
    processes = [await open_shop() for _ in readers]  # Else the first would refresh for the rest.
    for process, (reader, before, _) in zip(processes, readers, strict=True):
        assert await reader(process) == before
    await shop.keyring.erase("c9")
    for process, (reader, _, after) in zip(processes, readers, strict=True):
        assert await reader(process) == after
    assert await shop.order("o2") == ("Oak St",)


@on_one_node_and_three
async def test_erase_appends_to_each_aggregate_once_and_leaves_tombstones(shop, site):
    assert await shop.keyring.erase("c9") is None
    await fill(shop)
    with context(correlation_id="request-7"):
        position = await shop.keyring.erase("c9")
    assert position == await shop.log.head() and position.sequence == 7
    last = (await shop.orders.store.read("o1")).events[-1]
    assert (last.data, last.version, last.correlation_id) == (Erased(owner="c9"), 4, "request-7")
    keys = await entries(site)
    assert [name for name in keys if not keys[name]] == ["c9.customer.c9.0", "c9.order.o1.0"]
    assert await live_keys(site) == {"c7.order.o1.0", "c7.order.o2.0"}

    assert await shop.keyring.erase("c9") is None
    assert await shop.keyring.erase("nobody") is None
    assert (await shop.log.head(), await entries(site)) == (position, keys)


@pytest.mark.parametrize("how", ["execute", "append"])
async def test_what_a_stale_process_writes_after_an_erasure_is_kept_until_the_next(
    shop, other, open_shop, site, how
):
    async def write(email):
        if how == "execute":
            return await other.register("c9", email)
        await other.customers.store.append("c9", [Registered(email=email)], expect=ANY)

    for generation in range(3):
        await write("one")
        await write("two")
        erased = ("", "", "Erased") * generation
        assert await (await open_shop()).customer("c9") == (*erased, "one", "two")
        assert await live_keys(site) == {f"c9.customer.c9.{generation}"}
        await shop.keyring.erase("c9")


async def test_a_fold_forgets_at_erased_although_the_key_still_exists(shop, other, site):
    await fill(shop)
    assert await other.order("o1") == await shop.order("o1") == BEFORE
    more = [placed("c9", "Ash St"), Erased(owner="c9"), placed("c9", "Fir St")]
    await shop.orders.store.append("o1", more, expect=3)
    expected = (None, "Oak St", "Paid", None, "Erased", "Fir St")
    assert await other.order("o1") == await shop.order("o1") == expected
    assert {"c9.order.o1.0", "c9.order.o1.1"} < await live_keys(site)


async def test_a_history_that_is_folded_in_parts_forgets_too(shop, open_shop, monkeypatch):
    monkeypatch.setattr(events, "_PART", 5)
    await shop.orders.store.append("o1", [placed("c9", "Elm St")] * 12, expect=0)
    await shop.orders.store.append("o1", [Erased(owner="c9"), *[Paid()] * 20], expect=12)
    assert await (await open_shop()).order("o1") == (None,) * 12 + ("Erased",) + ("Paid",) * 20
    await (await open_shop()).orders.store.append("o1", [placed("c9", "Fir St")], expect=ANY)
    assert (await shop.order("o1"))[-1] == "Fir St"


async def test_commands_in_a_chain_with_an_erasure_each_get_the_right_key(shop, other):
    await shop.register("c9", "0")
    calls = [shop.register("c9", str(n)) for n in range(1, 40)]
    calls.insert(5, shop.keyring.erase("c9"))
    calls.insert(20, shop.customers.store.append("c9", [Erased(owner="c9")], expect=ANY))
    await asyncio.gather(*calls)
    state = await other.customer("c9")
    last = len(state) - state[::-1].index("Erased")
    assert set(state[:last]) == {"", "Erased"} and all(state[last:])
    assert await shop.customer("c9") == state


@on_one_node_and_three
@pytest.mark.parametrize("owners", [2, 100])
async def test_a_projection_that_starts_after_an_erasure_gets_replacements(shop, other, owners):
    await asyncio.gather(*(shop.register(n, f"mail {n}") for n in range(owners)))
    everyone = {f"mail {n}" for n in range(owners)}
    assert set(await other.project()) == everyone
    await shop.keyring.erase(1)
    await shop.place("o1", "1", "Elm St")
    await shop.keyring.erase(0)
    assert set(await other.project()) == everyone - {"mail 0", "mail 1"} | {"", "Erased", "Elm St"}


async def test_a_running_projection_gets_erased_and_a_reset_gets_replacements(shop, other):
    async def clear(_):
        seen.clear()

    await shop.register("c9", "zoe")
    view, seen = other.view(checkpoint=KvCheckpoint(), clear=clear, concurrency=4)
    async with running(view):
        await view.caught_up(PATIENCE)
        await view.wait(await shop.keyring.erase("c9"), PATIENCE)
        assert seen == ["zoe", "Erased"]
        await view.reset()
        await view.caught_up(PATIENCE)
        assert seen == ["", "Erased"]


@pytest.mark.parametrize("park_after", [None, 1])
async def test_an_event_that_keeps_failing_is_retried_with_its_replacement(
    shop,
    other,
    quick_retries,  # noqa: F811
    park_after,
):
    async def refuse(event):
        if value_of(event.data) == "poison":
            failed.set()
            raise ValueError

    failed = asyncio.Event()
    await shop.register("c9", "poison")
    view, seen = other.view(refuse, park_after=park_after)
    async with running(view):
        await soon(until_parked(view, {"c9": 1}) if park_after else failed.wait())
        await shop.keyring.erase("c9")
        await until(lambda: seen == ["", "Erased"])


@on(*SQL)
async def test_a_state_table_forgets_even_before_the_key_is_destroyed(shop, other, database):  # noqa: F811
    engine, schema = database
    columns = sa.Column("id", sa.Text, primary_key=True), sa.Column("state", sa.JSON)
    table = sa.Table("orders", sa.MetaData(schema=schema), *columns)
    async with engine.begin() as db:
        await db.run_sync(table.create)

    async def rows():
        await view.caught_up(PATIENCE)
        async with engine.connect() as db:
            return {id: tuple(state) for id, state in await db.execute(table.select())}

    def row(state, _):
        return {"state": list(state)}

    checkpoint = SqlCheckpoint(engine, schema=schema)
    view = StateTable("orders", other.orders, table, row, checkpoint=checkpoint)
    await fill(shop)
    async with running(view):
        assert await rows() == {"o1": BEFORE, "o2": ("Oak St",)}
        await shop.keyring.erase("c9")
        more = [placed("c7", "Ash St"), Erased(owner="c7"), placed("c7", "Fir St")]
        await shop.orders.store.append("o2", more, expect=1)
        expected = {"o1": AFTER, "o2": (None, None, "Erased", "Fir St")}
        assert await rows() == expected
        await view.reset()
        assert await rows() == expected
        await view.stop()


async def test_a_timer_forgets_a_deadline_that_came_from_erased_data(shop, other):
    async def work(unit, id, now):
        await unit.execute(other.customers, id, lambda _: Registered(email=""))

    def due(state):
        return datetime(int(state[-1]), 1, 1, tzinfo=UTC) if state[0] and state[-1] else None

    for id in ("c7", "c9"):
        await shop.register(id, "2100")
    timer = Timer("birthday", other.customers, due=due, work=work)
    assert await timer.fire_due() == 0
    await shop.keyring.erase("c9")
    assert await timer.fire_due(now=datetime(2101, 1, 1, tzinfo=UTC)) == 1
    assert await shop.customer("c9") == ("", "Erased")


async def test_erase_refuses_first_if_it_was_not_given_one_of_the_stores(shop, site):
    await fill(shop)
    log = await site.log(subjects=SUBJECTS)
    keyring = Keyring(log, [MASTER_KEY])
    EventStore(log, "customer", Registered | Erased, keyring=keyring)
    with pytest.raises(InvalidInput, match="has data in store order, which this keyring was not"):
        await keyring.erase("c9")
    assert await shop.customer("c9") == ("zoe@example.com",) and len(await live_keys(site)) == 4
    await shop.keyring.erase("c9")
    assert await keyring.erase("c9") is None


async def test_a_write_that_was_refused_leaves_no_key(shop, site):
    await shop.place("o1", "c7", "Oak St")
    with pytest.raises(Conflict):
        await shop.orders.store.append("o1", [placed("c9", "Elm St")], expect=0)
    assert await live_keys(site) == {"c7.order.o1.0"}


@pytest.mark.parametrize("lost", [1, 2])
async def test_what_is_left_of_a_history_with_a_gap_is_erased(shop, other, site, lost):
    for _ in range(3):
        await shop.place("o1", "c9", "Elm St")
    await site.delete(lost)
    await other.keyring.erase("c9")
    assert await other.project(allow_gaps=True) == [None, None, "Erased"]
    assert not await live_keys(site)


async def test_a_damaged_aggregate_does_not_keep_the_others_from_being_erased(shop, other, site):
    for _ in range(3):
        await shop.place("o1", "c9", "Elm St")
    await asyncio.gather(*(shop.place(f"p{n}", "c9", "Elm St") for n in range(100)))
    await site.foreign("order.o1.Paid", {}, {"Natsoc-Version": "9"})
    with pytest.raises(HistoryLost) as failure:
        await other.keyring.erase("c9")
    assert "call erase again" in failure.value.__notes__[0]
    assert await live_keys(site) == {"c9.order.o1.0"}


async def test_an_id_that_is_used_again_after_a_purge_gets_a_key_that_exists(shop, other, site):
    await other.register("c9", "old")
    await shop.keyring.erase("c9")
    await site.purge("customer.c9.>")
    await other.register("c9", "new")
    assert await shop.customer("c9") == ("new",)
    await shop.keyring.erase("c9")
    assert await other.customer("c9") == ("", "Erased") and not await live_keys(site)


async def test_a_log_that_is_read_only_reads_and_changes_no_key(shop, site):
    await shop.register("c9", "zoe")
    reader = Shop(await site.log(read_only=True))
    before = await entries(site)
    assert await reader.customer("c9") == ("zoe",)
    for call in (reader.keyring.erase("c9"), reader.keyring.rotate(), reader.register("c7", "a")):
        with pytest.raises(Unsupported, match="read_only"):
            await call
    assert await entries(site) == before


async def test_warm_keys_cost_no_request_and_many_cold_ones_few_round_trips(open_shop, proxy):
    shop = await open_shop(proxy.url)
    await shop.register("c9", "zoe")
    with proxy.record() as requests:
        await shop.register("c9", "zoe")
    assert not [subject for subject in requests if "natsoc-keys" in subject]

    many = [placed(f"c{n}", "Elm St") for n in range(300)]
    written = await measure(proxy, shop.orders.store.append("o1", many, expect=0))
    cold = await open_shop(proxy.url)
    loaded = await measure(proxy, cold.order("o1"))
    assert loaded.result == ("Elm St",) * 300
    assert written.round_trips < 30 and loaded.round_trips < 30


async def test_the_cache_of_keys_is_bounded(shop, other, monkeypatch):
    monkeypatch.setattr(vault, "CACHED_KEYS", 10)
    await asyncio.gather(*(shop.register(n, "mail") for n in range(100)))
    assert await other.project() == ["mail"] * 100
    assert len(shop.keyring._vault._cache) == len(other.keyring._vault._cache) == 10


async def test_feeds_that_open_at_once_get_their_keys_in_bulk(shop, open_shop, proxy):
    await asyncio.gather(*(shop.place(n, f"c{n}", f"street {n}") for n in range(300)))
    await shop.keyring.erase("c7")
    cold = await open_shop(proxy.url)
    with proxy.record() as requests:
        streets = await asyncio.gather(*(cold.follow(1, n) for n in range(300)))
    assert streets == [[None if n == 7 else f"street {n}"] for n in range(300)]
    assert len([subject for subject in requests if "natsoc-keys" in subject]) < 150


async def test_a_feed_gets_its_keys_where_tasks_start_eagerly(shop):
    await shop.place("o1", "ann", "Elm St")
    loop = asyncio.get_running_loop()
    loop.set_task_factory(getattr(asyncio, "eager_task_factory", None))  # from Python 3.12
    try:
        assert await shop.follow(1, "o1") == await shop.follow(1) == ["Elm St"]
    finally:
        loop.set_task_factory(None)
