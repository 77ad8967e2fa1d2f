"""Knowing a repeat for good, telling it from a reused key, and answering it as at first."""

import asyncio
from functools import partial

import pytest

from natsoc import (
    ANY,
    EXISTS,
    InvalidInput,
    KeyReused,
    OutcomeUnknown,
    Position,
    Unavailable,
    atomically,
)
from tests.domain.support import (
    accounts_on,
    amounts,
    deposit,
    deposits,
    measure,
    on_one_node_and_three,
    withdraw,
)
from tests.log.support import outlast_the_duplicate_window


def append(accounts, cents, **options):
    return accounts.store.append("a", deposits(cents), expect=ANY, **options)


def append_first(accounts, cents, **options):
    return accounts.store.append("a", deposits(cents, 0), expect=0, **options)


def execute(accounts, cents, **options):
    return accounts.execute("a", deposit(cents), **options)


def unit(accounts, cents, id="a", decide=None, **options):
    def work(unit):
        return unit.execute(accounts, id, decide or deposit(cents))

    return atomically(accounts.store.log, work, **options)


every_call = pytest.mark.parametrize("call", [append, append_first, execute, unit])


async def balance(accounts):
    return (await accounts.load("a")).state.balance


def append_to_existing(accounts, cents, **options):
    return accounts.store.append("a", deposits(cents), expect=EXISTS, **options)


async def append_to_newest(accounts, cents, **options):
    version = (await accounts.store.read("a")).version
    return await accounts.store.append("a", deposits(cents), expect=version, **options)


@on_one_node_and_three
@pytest.mark.parametrize("call", [append, append_to_existing, append_to_newest, execute])
async def test_any_call_on_an_aggregate_knows_the_key_of_any_other_for_good(site, call):
    accounts = accounts_on(await site.log(config={"duplicate_window": 10**8}))
    await append(accounts, 1)
    first = await call(accounts, 5, key="k")
    await append(accounts, 10)
    await execute(accounts, 100)
    await site.foreign_deposit("a", 1000)
    await outlast_the_duplicate_window(site, "other.clock")
    for process in (accounts, await site.accounts()):
        for repeat in (append, append_first, append_to_existing, append_to_newest, execute):
            again = await repeat(process, 5, key="k")
            assert (again.duplicate, again.version, again.position) == (True, 2, first.position)
    assert await balance(accounts) == 1116


async def test_a_keyed_append_needs_no_history_that_it_can_decode_or_that_is_whole(site):
    accounts = accounts_on(await site.log(config={"duplicate_window": 10**8}))
    for key in ("lost", "k"):
        await append(accounts, 1, key=key)
    await site.foreign("account.a.Unknown", b"no JSON")
    await append(accounts, 1)
    await site.delete(1)
    await outlast_the_duplicate_window(site, "other.clock")
    cold = await site.accounts()
    assert (await append(cold, 1, key="k")).duplicate
    assert (await append(cold, 1, key="new")).version == 5


async def test_a_cached_keyed_append_and_its_repeat_each_take_one_round_trip(site, proxy):
    accounts = accounts_on(await site.log(proxy.url))
    await append(accounts, 1, key="first")
    await append(accounts, 1)
    for key, is_repeat in ("second", False), ("first", True):
        traffic = await measure(proxy, append(accounts, 1, key=key))
        assert (traffic.result.duplicate, len(traffic.requests)) == (is_repeat, 1)


async def test_the_key_of_an_append_goes_with_its_purged_aggregate(site):
    accounts = accounts_on(await site.log(config={"duplicate_window": 10**8}))
    await append(accounts, 1, key="k")
    await site.purge("account.a.>")
    await outlast_the_duplicate_window(site, "other.clock")
    assert not (await append(accounts, 2, key="k")).duplicate
    assert await balance(accounts) == 2


@on_one_node_and_three
@every_call
async def test_a_key_with_another_fingerprint_is_refused_in_any_process(accounts, site, call):
    first = await call(accounts, 5, key="k", fingerprint="five")
    await accounts.execute("a", deposit(100))
    for process in (accounts, await site.accounts()):
        with pytest.raises(KeyReused, match="key 'k' was first used with another fingerprint"):
            await call(process, 6, key="k", fingerprint="six")
        for fingerprint in ("five", b"five", None):
            again = await call(process, 6, key="k", fingerprint=fingerprint)
            assert (again.duplicate, again.position) == (True, first.position)
    assert await balance(accounts) == 105


@every_call
async def test_a_first_call_with_no_fingerprint_wins_and_an_empty_one_counts(accounts, call):
    await call(accounts, 5, key="k")
    assert (await call(accounts, 6, key="k", fingerprint="six")).duplicate
    await execute(accounts, 1, key="empty", fingerprint="")
    with pytest.raises(KeyReused):
        await execute(accounts, 1, key="empty", fingerprint="x")


@on_one_node_and_three
@every_call
async def test_of_calls_at_once_only_those_with_the_winners_fingerprint_succeed(
    accounts, site, call
):
    processes = accounts, await site.accounts()
    cents = [1 + n % 3 for n in range(24)]
    calls = [call(processes[n % 2], c, key="k", fingerprint=str(c)) for n, c in enumerate(cents)]
    results = await asyncio.gather(*calls, return_exceptions=True)
    won = await balance(accounts)
    assert [isinstance(result, KeyReused) for result in results] == [c != won for c in cents]
    assert sum(not r.duplicate for r in results if not isinstance(r, KeyReused)) == 1


@pytest.mark.parametrize(
    "options", [{"id": "b"}, {"decide": withdraw(99)}, {"decide": lambda _: None}]
)
async def test_a_unit_is_refused_whatever_its_work_now_does(accounts, options):
    await unit(accounts, 5, key="k", fingerprint="five")
    with pytest.raises(KeyReused):
        await unit(accounts, 6, key="k", fingerprint="six", **options)
    assert (await accounts.load("b")).version == 0


@every_call
async def test_a_repeat_after_an_unknown_outcome_is_checked_too(accounts, site, proxy, call):
    far = accounts_on(await site.log(proxy.url, timeout=3))
    proxy.wait_for_request("account.a.Deposited").add_done_callback(
        lambda _: proxy.stall(requests=False)
    )
    with pytest.raises(OutcomeUnknown) as unknown:
        await call(far, 5, key="k", fingerprint="five")
    proxy.resume()
    with pytest.raises(KeyReused):
        await call(accounts, 6, key=unknown.value.key, fingerprint="six")
    assert (await call(accounts, 5, key=unknown.value.key, fingerprint="five")).duplicate


@pytest.mark.parametrize("call", [append_first, execute, unit])
async def test_fingerprints_survive_a_copy(accounts, log, site, call):
    await call(accounts, 5, key="k", fingerprint="five")
    records = [record async for record in log.replay()]
    await site.api("STREAM.DELETE")
    copy = await site.log()
    await copy.ingest(records)
    call = partial(call, accounts_on(copy), 6, key="k")
    if call.func is unit:  # Its marker is enough.
        await site.purge("account.a.>")
    with pytest.raises(KeyReused):
        await call(fingerprint="six")
    assert (await call(fingerprint="five")).duplicate


async def test_only_a_digest_is_stored_and_it_differs_by_key(accounts, log):
    for key in ("one", "two"):
        await execute(accounts, 1, key=key, fingerprint="card 4242")
    headers = [record.stored_headers async for record in log.replay()]
    assert "4242" not in [word for each in headers for word in " ".join(each.values()).split()]
    assert len({each["Natsoc-Fingerprint"] for each in headers}) == 2


@every_call
async def test_a_fingerprint_needs_a_key_and_is_text_or_bytes(accounts, call):
    with pytest.raises(InvalidInput, match="needs key="):
        await call(accounts, 1, fingerprint="x")
    with pytest.raises(InvalidInput, match="text or bytes, not dict"):
        await call(accounts, 1, key="k", fingerprint={"cents": 1})
    assert await balance(accounts) == 0


@on_one_node_and_three
@every_call
async def test_a_repeats_position_loads_the_first_answer(accounts, call):
    await call(accounts, 5, key="k")
    await accounts.execute("a", deposit(100))
    done = await call(accounts, 5, key="k")
    loaded = await accounts.load("a", until=done.position)
    assert (loaded.state.balance, loaded.position) == (5, done.position)


async def test_a_position_stops_at_its_event_or_at_any_other_message(accounts, site):
    store = accounts.store
    before = (await store.append("b", deposits(9), expect=0)).position
    await store.append("a", deposits(1, 2, 4), expect=0)
    between = (await store.append("b", deposits(9), expect=1)).position
    await site.foreign_deposit("a", 8)
    later = (await store.append("b", deposits(9), expect=2)).position
    own = [event.position for event in (await store.read("a")).events]
    loads = [await accounts.load("a", until=at) for at in (before, *own, between, later)]
    found = [(each.state.balance, each.version) for each in loads]
    assert found == [(0, 0), (1, 1), (3, 2), (7, 3), (15, 4), (7, 3), (15, 4)]
    assert amounts(await store.read("a", after=1, until=between)) == [2, 4]
    history = await store.read("a", until=own[1], last=1)
    assert (amounts(history), history.version) == ([2], 2)
    assert (await accounts.load("new", until=later)).position is None


async def test_the_state_as_of_an_early_event_does_not_read_the_later_ones(accounts, site, proxy):
    for _ in range(30):
        await accounts.execute("a", deposit(*[1] * 10))
    (event,) = (await accounts.store.read("a", after=2, until=3)).events
    far = accounts_on(await site.log(proxy.url))
    with proxy.record() as requests:
        assert (await far.load("a", until=event.position)).state.balance == 3
    assert len(requests) < 20


async def test_a_position_counts_by_the_stream_where_another_writer_repeats_a_version(
    accounts, site
):
    await accounts.store.append("a", deposits(1, 2), expect=0)
    await site.foreign_deposit("a", 4, {"Natsoc-Version": "1"})
    await accounts.execute("a", deposit(8))
    own = [record.position async for record in accounts.store.log.replay()]
    assert [(await accounts.load("a", until=at)).state.balance for at in own] == [1, 3, 7, 15]


async def test_a_position_that_the_stream_has_not_reached_is_not_answered_early(accounts, site):
    stream, sequence, incarnation = str((await execute(accounts, 1)).position).split("-")
    future = Position.parse(f"{stream}-{int(sequence, 16) + 5:016x}-{incarnation}")
    with pytest.raises(Unavailable, match="short of 6"):
        await accounts_on(await site.log(timeout=3)).load("a", until=future)
