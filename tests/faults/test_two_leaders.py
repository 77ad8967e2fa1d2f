"""When a partition ends, the deposed leader and its successor both hear a write for a moment.

One can refuse it while the other stores it, and the refusal comes first. The soak meets this by
chance. Here the cluster is healthy, and a second subscriber gives a deposed leader's answers.
"""

import json
from contextlib import asynccontextmanager

import nats
import pytest

from natsoc import ANY, Guard, Log, OutcomeUnknown, atomically
from natsoc.testing import FaultProxy
from tests.faults.bank import SUBJECTS, Bank, Moved

REFUSALS = {
    "behind": (400, 10071, "wrong last sequence: 0"),
    "in flight": (400, 10164, "wrong last sequence"),
    "half a batch": (400, 10176, "atomic publish batch is incomplete"),
}
EVENT = Moved(op="", call="", part=1, of=1, amount=1, saw={})


@pytest.fixture
async def proxy(natsoc_cluster):
    async with FaultProxy(natsoc_cluster.url) as proxy:
        yield proxy


@asynccontextmanager
async def open_bank(proxy, stream, timeout=30.0):
    """With one event in account "a", at sequence 1."""
    async with Log(stream, subjects=SUBJECTS, replicas=3, timeout=30).connect(proxy.url) as log:
        await Bank(log).store.append("a", [EVENT], expect=0)
    async with Log(stream, timeout=timeout).connect(proxy.url) as log:
        yield Bank(log)


@asynccontextmanager
async def deposed_leader(url, proxy, stream, refusal, then=lambda: None):
    """Refuse the next write, and lose the true leader's ack so that the refusal is first."""
    nc, refused = await nats.connect(url), []

    async def refuse(message):
        if message.reply and not refused:
            refused.append(message.subject)
            error = dict(zip(("code", "err_code", "description"), REFUSALS[refusal], strict=True))
            await lost
            then()
            await message.respond(json.dumps({"error": error, "stream": stream, "seq": 0}).encode())

    lost = proxy.drop_reply(f'{{"stream":"{stream}","seq":')
    try:
        for subject in SUBJECTS:
            await nc.subscribe(subject, cb=refuse)
        await nc.jetstream().account_info()  # unlike flush, a barrier
        yield
        assert refused
    finally:
        await nc.close()


async def publish(bank, key):
    return await bank.log.publish("account.a.Moved", b"", expect=Guard("account.a.>", 1), key=key)


async def transaction(bank, key):
    async with bank.log.transaction(key=key) as tx:
        tx.expect(Guard("account.a.>", 1))
        tx.expect(Guard("account.b.>", 0))
        tx.publish("cell.x", b"")
    assert not tx.duplicate
    return tx.position


async def append_any(bank, key):
    appended = await bank.store.append("a", [EVENT], expect=ANY, key=key)
    assert (appended.version, appended.duplicate) == (2, False)
    return appended.position


async def command(bank, key):
    executed = await bank.accounts.execute("a", lambda _: [EVENT, EVENT], key=key)
    assert (executed.version, executed.duplicate) == (3, False)
    return executed.position


async def unit_of_work(bank, key):
    async def work(unit):
        for id in "ab":
            await unit.execute(bank.accounts, id, lambda _: EVENT)

    committed = await atomically(bank.log, work, key=key)
    assert not committed.duplicate
    return committed.position


async def commits_in(log):
    return {r.stored_headers["Natsoc-Commit"].split()[0] async for r in log.replay()}


@pytest.mark.parametrize("write", [publish, transaction, append_any, command, unit_of_work])
@pytest.mark.parametrize(
    ("refusal", "key"),
    [("behind", None), ("behind", "k"), ("in flight", "k"), ("half a batch", None)],
)
async def test_a_write_that_one_leader_refuses_and_another_stores_is_stored_once(
    natsoc_cluster, natsoc_stream, proxy, write, refusal, key
):
    async with open_bank(proxy, natsoc_stream) as bank:
        async with deposed_leader(natsoc_cluster.url, proxy, natsoc_stream, refusal):
            position = await write(bank, key)
        assert position == await bank.log.head()
        assert len(await commits_in(bank.log)) == 2


async def test_a_refusal_that_cannot_be_confirmed_leaves_the_outcome_unknown(
    natsoc_cluster, natsoc_stream, proxy
):
    async with open_bank(proxy, natsoc_stream, timeout=3) as bank:

        def no_leader():
            proxy.drop_request(count=10**6)

        async with deposed_leader(natsoc_cluster.url, proxy, natsoc_stream, "behind", no_leader):
            with pytest.raises(OutcomeUnknown):
                await publish(bank, None)
