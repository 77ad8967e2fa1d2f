"""The checker can fail: with a bug planted in the clients, a real run breaks the rule it should."""

import asyncio
from time import monotonic

import pytest

from tests import changes
from tests.faults import copies, evidence, office_rules, removal_rules, soak, tenant_rules
from tests.faults.checker import check
from tests.faults.harness import Stuck
from tests.faults.history import History
from tests.faults.journal import read_lines
from tests.faults.nemesis import ACK, WRITE, Nemesis, forge_ticket
from tests.faults.purges import Purger
from tests.faults.settings import STREAM, Settings

pytestmark = [pytest.mark.long, pytest.mark.timeout(400)]


def planted(plant, **changes):
    """Everything on one id, and nothing left to chance but the schedule's own faults."""
    plain = {"replicas": 1, "clients": 1, "writers": 1, "width": 1, "cancel_rate": 0, "timeout": 10}
    return Settings(seed=1, plant=plant, projection=False, **{"office": ()} | plain | changes)


def has_seen_since(time, world, client, kinds):
    """Whether a read of one of `kinds`, begun after `time` and with `at_least`, gave a view."""
    lines = [n for n in read_lines(world.folder / f"client-{client}.0.jsonl") if n["at"] > time]
    asked = {line["id"] for line in lines if line.get("at_least") and line["kind"] in kinds}
    return any(line.get("id") in asked and "view" in line for line in lines)


async def until_history(world, condition):
    """The journals are read before the stream, so that it has all that they tell of."""
    async with asyncio.timeout(120):
        while True:
            so_far = evidence.load(world.folder)
            so_far.copies = [await copies.read(world.servers[0].url)]
            if any(condition(History(so_far))):
                return
            await world.progress(50)


async def test_a_write_that_is_not_read_back_is_caught_and_reported(run, folder, capsys):
    def has_refused_an_unkeyed_write():
        lines = read_lines(folder / "client-0.0.jsonl")
        unkeyed = {n["id"] for n in lines if n.get("kind") == "append" and not n["key"]}
        return any(n.get("outcome") == "WrongVersion" and n["id"] in unkeyed for n in lines)

    async def lose_acks(world):
        """Not every lost ack shows the bug: the server may know a resend by its key or its id."""
        while not has_refused_an_unkeyed_write():
            await world.clients[0].proxies[0].drop_reply(ACK, cut=True)

    history = await run(planted("no_read_back", writes=("append",), timeout=2), lose_acks)
    assert "refused_means_absent" in check(history)
    assert soak.main(["--check", str(folder)]) == 1
    assert f"The seed was 1, and the history is kept in {folder}" in capsys.readouterr().out


async def test_an_unguarded_any_append_is_caught(run):
    async def overtake_writes(world):
        slow, fast = world.clients
        for _ in range(3):
            await slow.proxies[0].drop_request(WRITE)
            slow.proxies[0].refuse()
            await world.progress(5, fast)
            slow.proxies[0].resume()
            await world.progress(1, slow)

    history = await run(planted("unguarded_any", clients=2, writes=("any",)), overtake_writes)
    assert "versions_count_up" in check(history)


async def test_a_batch_shared_without_the_overlap_check_is_caught(run):
    async def release_together(world):
        """Writers that get their guards in one packet commit in one turn of the event loop."""
        (proxy,) = world.clients[0].proxies
        for _ in range(5):
            proxy.stall(requests=False)
            await asyncio.sleep(0.05)
            proxy.resume()
            await world.progress(20)

    settings = planted("no_overlap_check", writers=24, writes=("transaction",))
    assert "no_update_is_lost" in check(await run(settings, release_together))


async def test_a_refusal_from_a_pending_state_is_caught(run):
    async def overtake_chains(world):
        slow, fast = world.clients
        for _ in range(10):
            await slow.proxies[0].drop_request(WRITE)
            slow.proxies[0].refuse()
            await world.progress(5, fast)
            slow.proxies[0].resume()
            await world.progress(50, slow)

    settings = planted("pending_refusal", clients=2, writers=16, writes=("command", "top up"))
    assert "reads_are_prefixes" in check(await run(settings, overtake_chains))


async def test_a_commit_sent_without_its_base_is_caught(run, folder):
    def has_met_a_gap():
        return "jumps from version" in (folder / "client-0.0.jsonl").read_text()

    async def wait_for_a_gap(world):
        await world.until("a gap", has_met_a_gap)
        raise Stuck("no write to a history with a gap can be settled")

    settings = planted("no_base", writers=24, writes=("command",), cancel_rate=0.3)
    assert "versions_count_up" in check(await run(settings, wait_for_a_gap))


async def test_a_guard_on_the_first_commit_of_a_chain_only_is_caught(run):
    settings = planted("first_guard_only", writers=24, writes=("command",))
    history = await run(settings, lambda world: world.progress(200))
    assert history.chained and set(check(history)) == {"every_commit_is_guarded"}


async def test_a_turn_that_is_taken_for_a_lock_is_caught(run):
    async def make_it_yield(world):
        await world.progress(1)
        for _ in range(5):
            await forge_ticket(world, "old")
            await world.progress(50)

    settings = planted("trusted_turn", writers=4, writes=("command",))
    assert "every_commit_is_guarded" in check(await run(settings, make_it_yield))


async def test_a_call_that_yields_to_forged_tickets_without_end_is_caught(run):
    async def forge_until_a_call_is_late(world):
        """For as long as no call ends, one has been waiting."""
        commits, since = world.commits, monotonic()
        async with asyncio.timeout(120):
            while monotonic() < since + 2 * world.settings.timeout:
                await forge_ticket(world, "old")
                await asyncio.sleep(0.05)
                if world.commits != commits:
                    commits, since = world.commits, monotonic()

    settings = planted("endless_patience", writes=("command",), timeout=2)
    assert "calls_end_in_time" in check(await run(settings, forge_until_a_call_is_late))


@pytest.mark.parametrize("replicas", [1, 3])
async def test_a_read_that_trusts_a_starved_server_is_caught(run, replicas):
    async def starve(world):
        await world.progress(20)
        with world.fault("starve all", "every node"):
            # A write in the newest file would still be found, and one that the leader cannot store
            # would stop it before it has misled a read.
            gates = [p.drop_request(WRITE, count=10**9) for p in world.clients[0].proxies]
            async with Nemesis(world, "servers", 1).starved(world.servers):
                now = monotonic()
                await world.until("a read", lambda: has_seen_since(now, world, 0, ["read"]))
            for gate in gates:
                gate.cancel()
            await world.leader()

    settings = planted("trusted_none", replicas=replicas, writes=("append",), timeout=2)
    assert "reads_are_fresh" in check(await run(settings, starve))


async def test_a_read_that_trusts_a_replica_is_caught(run):
    async def strand_a_reader(world):
        leader = await world.leader()
        stranded = next(n for n, server in enumerate(world.servers) if server is not leader)
        others = [client for client in world.clients if client.number != stranded]

        with world.fault("partition follower", f"node {stranded}", isolates=True):
            world.cluster.partition(world.servers[stranded])
            await world.progress(50, others[0])
            now, kinds = monotonic(), ["load", "read"]
            await world.until("a load", lambda: has_seen_since(now, world, stranded, kinds))
            world.cluster.heal()

    settings = planted("trusted_replica", replicas=3, clients=3, writes=("any",), timeout=2)
    assert "reads_are_fresh" in check(await run(settings, strand_a_reader))


async def test_a_probe_that_stops_a_scaled_stream_is_caught(run):
    async def scale_up_under_the_clients(world):
        async with Nemesis(world, "servers", 1).operator() as nc:
            await changes.change(nc, STREAM, num_replicas=1)
            for client in world.clients:
                await client.kill()
                await client.start()
                await world.progress(20, client)
            await changes.begin_change(nc, STREAM, num_replicas=3)
        await world.until("an error", lambda: any(map(changes.critical_errors, world.servers)))
        raise Stuck("no write to a stopped stream can be settled")

    settings = planted("old_probe", replicas=3, writers=6, writes=("publish", "append"))
    history = await run(settings, scale_up_under_the_clients)
    assert "every_node_is_healthy" in check(history)


@pytest.mark.parametrize(
    ("plant", "part", "write", "rule"),
    [
        ("nothing_held_back", "mails", "any", "mail_is_sent_in_order"),
        ("trusted_index", "timer", "ticket", "deadlines_fire_once"),
        ("kept_keys", "erasure", "note", "erased_data_is_gone"),
    ],
)
async def test_a_bug_in_the_back_office_is_caught(run, plant, part, write, rule):
    settings = planted(plant, writes=(write,), office=(part,))
    history = await run(settings, lambda world: until_history(world, getattr(office_rules, rule)))
    assert set(check(history)) == {rule}


@pytest.mark.parametrize(
    ("plant", "part", "write", "rule"),
    [
        ("shared_keys", "tenants", "lend", "tenants_are_kept_apart"),
        ("namesake_owner", "unique", "claim", "a_value_has_one_owner"),
    ],
)
async def test_a_bug_that_mixes_up_tenants_is_caught(run, plant, part, write, rule):
    settings = planted(plant, writes=(write,), office=(part,))
    history = await run(settings, lambda world: until_history(world, getattr(tenant_rules, rule)))
    assert rule in check(history)


async def test_a_saga_that_repeats_its_steps_in_a_new_process_is_caught(run):
    async def lose_the_checkpoint(world):
        await until_history(world, lambda history: history.messages_of("points"))
        await world.clients[0].kill()
        await copies.delete_bucket(world.servers[0].url, f"natsoc-checkpoints-{STREAM}")
        await world.clients[0].start()

    settings = planted("forgetful_saga", writes=("any",), office=("saga",))
    assert set(check(await run(settings, lose_the_checkpoint))) == {"each_step_is_stored_once"}


async def test_a_command_on_a_removed_aggregate_is_caught(run):
    settings = planted("reopened_aggregate", writes=("charge", "remove"), office=("tabs",))
    rule = removal_rules.removal_is_final
    history = await run(settings, lambda world: until_history(world, rule))
    assert any("goes on to" in found for found in check(history)["removal_is_final"])


@pytest.mark.parametrize(
    ("plant", "finding"), [("unrecorded_purge", "not recorded"), ("short_file", "in no file")]
)
async def test_a_purge_that_skips_a_safeguard_is_caught(run, plant, finding):
    settings = planted(plant, writes=("charge", "remove"), office=("tabs",))
    history = await run(settings, lambda world: Purger(world).complete_one())
    assert any(finding in found for found in check(history)["a_purge_loses_nothing"])
