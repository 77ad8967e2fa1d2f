"""A refusal under a key also says that no earlier call has stored the write, or ever will."""

import asyncio

import pytest

from natsoc import (
    Conflict,
    Guard,
    LogCheckpoint,
    OutcomeUnknown,
    Projection,
    Unavailable,
    WrongVersion,
    atomically,
)
from natsoc._log.write import unsettled
from tests.domain.support import (
    Overdrawn,
    accounts_on,
    amounts,
    deposit,
    deposits,
    on_one_node_and_three,
    on_three_nodes,
    withdraw,
)
from tests.support import PATIENCE, eventually, running, soon, until


def execute(accounts, decide, **options):
    return accounts.execute("a", decide, **options)


def unit(accounts, decide, **options):
    def work(unit):
        return unit.execute(accounts, "a", decide)

    return atomically(accounts.store.log, work, **options)


every_command = pytest.mark.parametrize("call", [execute, unit])


class Network:
    """A link that can hold back what a log sends, and deliver it after the log has reconnected."""

    async def open(self, site):
        self.site = site
        self.proxy = await site.proxy()
        self.log = await eventually(lambda: site.log(self.proxy.url, timeout=2), Unavailable)
        self.accounts = accounts_on(self.log)
        self.rival = await site.accounts()
        await self.rival.execute("a", deposit(10))
        return self

    async def hold(self, *calls):
        """Returns the keys of the calls, whose outcomes are unknown."""
        await self.patiently(lambda: self.accounts.load("a"))
        self.proxy.stall(replies=False)
        errors = await asyncio.gather(*calls, return_exceptions=True)
        assert all(isinstance(error, OutcomeUnknown) for error in errors), errors
        self._held = [bytes(link._client._held or link._target._held) for link in self._links]
        self.proxy.cut()
        self.proxy.resume()
        return [error.key for error in errors]

    @property
    def _links(self):
        return self.proxy._relay._links

    async def deliver(self):
        assert any(b"HPUB account.a." in each for each in self._held)
        for data in self._held:
            self.site.nc._transport.write(data.replace(b"PING\r\n", b""))
        await self.site.nc.flush()

    def patiently(self, call):
        return eventually(call, (Unavailable, OutcomeUnknown))

    async def history(self):
        """The amounts in `a`, read after a write that comes behind all that was delivered."""
        await self.site.foreign("other.last", b"")
        return amounts(await self.rival.store.read("a"))


@pytest.fixture
async def network(site):
    return await Network().open(site)


@on_one_node_and_three
@every_command
@pytest.mark.parametrize("key", ["k", None])
@pytest.mark.parametrize("now", [withdraw(11), deposit()], ids=["refuses", "does nothing"])
async def test_a_repeat_that_would_store_nothing_settles_a_write_that_is_held(
    network, call, key, now
):
    (key,) = await network.hold(call(network.accounts, withdraw(7), key=key))
    repeat = await network.patiently(lambda: call(network.accounts, now, key=key))
    assert repeat.duplicate
    assert await network.history() == [10, 7]
    await network.deliver()
    assert await network.history() == [10, 7]


@on_one_node_and_three
@every_command
async def test_a_repeat_is_refused_once_the_held_write_can_no_longer_be_stored(network, call):
    await network.hold(call(network.accounts, withdraw(7), key="k"))
    await network.rival.execute("a", withdraw(5))
    with pytest.raises(Overdrawn):
        await network.patiently(lambda: call(network.accounts, withdraw(7), key="k"))
    await network.deliver()
    assert await network.history() == [10, 5]


@on_one_node_and_three
async def test_a_repeat_settles_the_commits_that_its_first_write_was_decided_on(network):
    accounts = network.accounts

    async def chain():
        """The first goes alone, and the others then wait together."""
        first = asyncio.ensure_future(accounts.execute("a", deposit(1)))
        first.add_done_callback(lambda _: network.proxy.stall(replies=False))
        return await asyncio.gather(
            first,
            accounts.execute("a", deposit(20)),
            accounts.execute("a", withdraw(30), key="k"),
            return_exceptions=True,
        )

    await network.patiently(lambda: accounts.load("a"))
    held = network.proxy.drop_request("Nats-Batch-Commit", count=1000)
    _, *unknown = await chain()
    assert all(isinstance(error, OutcomeUnknown) for error in unknown), unknown
    held.cancel()
    network.proxy.cut()
    network.proxy.resume()
    repeat = await network.patiently(lambda: accounts.execute("a", withdraw(30), key="k"))
    assert repeat.duplicate and await network.history() == [10, 1, 20, 30]


@on_one_node_and_three
async def test_a_held_append_or_publish_is_settled_by_a_repeat_with_a_wrong_guard(network):
    store = network.accounts.store
    log = network.log
    guard = await network.patiently(lambda: log.guard("other.1"))
    await network.patiently(lambda: store.append("a", [], expect=1, key="k"))
    await network.hold(store.append("a", deposits(3), expect=1, key="k"))
    repeat = await network.patiently(lambda: store.append("a", deposits(3), expect=9, key="k"))
    assert repeat.duplicate and await network.history() == [10, 3]

    lost = network.proxy.drop_request("Nats-Batch-Commit", count=1000)
    with pytest.raises(OutcomeUnknown):
        await log.publish("other.1", b"first", expect=guard, key="k")
    lost.cancel()
    wrong = Guard("other.1", 9999)
    await network.patiently(lambda: log.publish("other.1", b"again", expect=wrong, key="k"))
    assert [r.data async for r in network.rival.store.log.replay("other.1")] == [b"first"]


async def test_only_the_latest_unknown_writes_are_kept(network, monkeypatch):
    monkeypatch.setattr(unsettled, "_MOST_BYTES", 2000)
    for key in ("old", "new"):
        await network.hold(execute(network.accounts, withdraw(7), key=key))
    assert len(network.log._connected()._sequencer.unsettled._by_id) == 1
    repeat = await network.patiently(lambda: execute(network.accounts, withdraw(11), key="new"))
    assert repeat.duplicate


async def test_an_unknown_write_keeps_only_what_was_sent(network):
    await network.hold(execute(network.accounts, withdraw(7), key="k"))
    entries = network.log._connected()._sequencer.unsettled._by_id.values()
    kept = [commit for entry in entries for commit in entry.batch]
    assert kept and not any(commit.steps or commit.batch or commit.error for commit in kept)


async def markers(site):
    info = await site.api("STREAM.INFO", {"subjects_filter": f"_natsoc.{site.stream}.guard"})
    return sum(info["state"].get("subjects", {}).values())


async def refused(call):
    with pytest.raises((Overdrawn, Conflict)):
        await call


@on_three_nodes
async def test_on_a_cluster_keyed_refusals_that_wait_together_share_a_marker(site, accounts):
    await accounts.execute("a", deposit(1))
    await asyncio.gather(*(refused(execute(accounts, withdraw(2), key=f"{n}")) for n in range(50)))
    assert 1 <= await markers(site) <= 2
    assert [record.sequence async for record in accounts.store.log.replay()] == [1]


@on_three_nodes
async def test_a_log_whose_last_write_was_a_refusals_marker_goes_on_after_a_reconnect(network):
    await network.patiently(lambda: refused(execute(network.accounts, withdraw(11), key="k")))
    era = network.log._connected().era
    network.proxy.cut()
    await until(lambda: network.log._connected()._look._is_on_old_link)
    assert (await network.patiently(lambda: network.accounts.load("a"))).version == 1
    assert network.log._connected().era is era


@on_three_nodes
async def test_a_write_since_the_call_began_spares_the_marker(site, accounts):
    deciding = asyncio.Event()
    written = asyncio.Event()

    async def refuse(account):
        deciding.set()
        await written.wait()
        raise Overdrawn

    refusal = asyncio.ensure_future(refused(execute(accounts, refuse, key="k")))
    await soon(deciding.wait())
    await accounts.execute("b", deposit(1))
    for _ in range(200):  # The call's deadline moves on with its slow decide, but its start stays.
        await accounts.load("b")
    written.set()
    await refusal
    assert await markers(site) == 0


@on_one_node_and_three
async def test_no_other_answer_takes_a_marker(site, accounts, replicas):
    await execute(accounts, deposit(1), key="first")
    await execute(accounts, withdraw(2), key="first")
    await execute(accounts, deposit())
    await refused(execute(accounts, withdraw(2)))
    await refused(accounts.store.log.publish("other.1", b"", expect=Guard.stream(0), key="k"))
    if replicas == 1:
        await refused(execute(accounts, withdraw(2), key="k"))
        await execute(accounts, deposit(), key="k")
    assert await markers(site) == 0


@on_three_nodes
async def test_the_steps_of_a_saga_that_store_nothing_take_no_marker(site, log, accounts):
    async def look(event, unit):
        await unit.load(accounts, "a")

    await accounts.execute("a", deposit(1, 2, 3))
    saga = Projection("saga", [accounts.store], look, checkpoint=LogCheckpoint(log))
    async with running(saga):
        await saga.caught_up(PATIENCE)
    assert await markers(site) == 0


@on_three_nodes
async def test_a_full_stream_still_refuses(site):
    accounts = accounts_on(await site.log(config={"max_msgs": 1}))
    await accounts.execute("a", deposit(1))
    with pytest.raises(Overdrawn):
        await execute(accounts, withdraw(2), key="k")
    with pytest.raises(WrongVersion):
        await accounts.store.append("a", deposits(1), expect=0, key="k")


@on_three_nodes
async def test_a_keyed_refusal_is_withheld_while_no_write_can_be_stored(network):
    lost = network.proxy.drop_request(f"_natsoc.{network.site.stream}.guard", count=1000)
    with pytest.raises(Unavailable):
        await execute(network.accounts, withdraw(11), key="k")
    lost.cancel()
    with pytest.raises(Overdrawn):
        await network.patiently(lambda: execute(network.accounts, withdraw(11), key="k"))
