"""docs/inbox.md, in processes that are killed."""

import json
import random
from collections import Counter

import pytest

from natsoc import InvalidInput, Log, Repository
from tests.recipes.page import load
from tests.support import PATIENCE, routed, soon, until

pytestmark = [pytest.mark.long, pytest.mark.timeout(10 * PATIENCE)]

WALLETS = ("w0", "w1", "w2")


def command(id, wallet, cents):
    return json.dumps({"id": id, "wallet": wallet, "cents": cents}).encode()


@pytest.fixture
async def inbox(servers):
    page = load("inbox")
    async with Log("WALLETS", subjects=["wallet.>", "set-aside"], timeout=PATIENCE).connect(
        servers.url
    ):
        pass
    async with page.log.connect(servers.url):
        yield page


@pytest.fixture
def open_queue(nc, js, replicas):
    async def open(retention):
        await js.add_stream(
            name="BILLING", subjects=["billing.>"], retention=retention, num_replicas=replicas
        )
        await js.add_consumer(
            "BILLING", durable_name="wallets", filter_subject="billing.book", ack_wait=1
        )
        await routed(nc, "billing.book")

    return open


async def until_all_are_acknowledged(js):
    last = (await js.stream_info("BILLING")).state.last_seq

    async def are_acknowledged():
        consumer = await js.consumer_info("BILLING", "wallets")
        return consumer.delivered.stream_seq >= last and not consumer.num_ack_pending

    await until(are_acknowledged, 3 * PATIENCE)


async def events_of(inbox, wallet):
    return [event.data for event in (await inbox.wallets.store.read(wallet)).events]


@pytest.mark.parametrize(
    ("serve", "retention"),
    [
        ("serve_with_nats_py", "workqueue"),
        ("serve_with_nats_py", "limits"),
        ("serve_with_faststream", "workqueue"),
    ],
)
async def test_each_command_is_applied_once_although_workers_are_killed(
    inbox, open_queue, js, start, proxy, serve, retention
):
    await open_queue(retention)
    sent = {}
    workers = [await start("inbox", serve), await start("inbox", serve)]
    for wave in range(3):
        # Its command is stored, and the other team's stream never hears of that.
        lost_ack = proxy.drop_request(count=3, containing="$JS.ACK.BILLING")
        for n in range(60):
            id = f"{wave}-{n}"
            sent[id] = random.choice(WALLETS), random.randrange(-100, 100)
            for _ in range(1 + n % 2):  # The sender repeats every other one.
                await js.publish("billing.book", command(id, *sent[id]))
        await soon(lost_ack)
        for worker in random.sample(workers, 1 + wave % 2):
            worker.kill()
            workers.remove(worker)
            workers.append(await start("inbox", serve))
    await until_all_are_acknowledged(js)

    for wallet in WALLETS:
        events = await events_of(inbox, wallet)
        expected = [id for id, (to, _) in sent.items() if to == wallet]
        assert Counter(event.command for event in events) == Counter(expected)
        balance = 0
        for event in events:
            cents = sent[event.command][1]
            assert isinstance(event, inbox.Refused) == (balance + cents < 0)
            balance += cents if balance + cents >= 0 else 0
        assert (await inbox.wallets.load(wallet)).state == balance
    assert [record async for record in inbox.log.replay("set-aside")] == []


@pytest.mark.parametrize("serve", ["serve_with_nats_py", "serve_with_faststream"])
@pytest.mark.parametrize("replicas", [1])
async def test_a_refusal_is_final_and_no_bad_command_is_lost(inbox, open_queue, js, start, serve):
    await open_queue("workqueue")
    await start("inbox", serve)
    for body in (command("a", "w0", -5), command("b", "w0", 10), command("a", "w0", -5)):
        await js.publish("billing.book", body)
        await until_all_are_acknowledged(js)
    bad = [b"", b"\xff{", command("b", "w0", 11), command("c", "", 1), command("", "w0", 1)]
    for body in bad:
        await js.publish("billing.book", body, headers={"content-type": "application/json"})
    await until_all_are_acknowledged(js)

    expected = [inbox.Refused(command="a"), inbox.Booked(command="b", cents=10)]
    assert await events_of(inbox, "w0") == expected
    assert {record.data async for record in inbox.log.replay("set-aside")} == set(bad)


@pytest.mark.parametrize("serve", ["serve_with_nats_py", "serve_with_faststream"])
@pytest.mark.parametrize("replicas", [1])
async def test_a_command_outlasts_a_log_that_takes_no_write(
    inbox, open_queue, js, nc, start, serve
):
    await open_queue("workqueue")
    naks = await nc.subscribe("$JS.EVENT.ADVISORY.CONSUMER.MSG_NAKED.>")
    config = (await js.stream_info("WALLETS")).config
    await js.update_stream(config, max_bytes=1)
    await js.publish("billing.book", command("a", "w0", 5))
    await start("inbox", serve)
    await naks.next_msg(PATIENCE)

    await js.update_stream(config, max_bytes=-1)
    await until_all_are_acknowledged(js)
    assert await events_of(inbox, "w0") == [inbox.Booked(command="a", cents=5)]


@pytest.mark.parametrize("replicas", [1])
async def test_a_bug_of_the_receiver_sets_no_command_aside(inbox):
    inbox.wallets = Repository(inbox.wallets.store, initial=int, evolve=lambda *_: None)
    with pytest.raises(InvalidInput, match="evolve returned None"):
        await inbox.book_or_set_aside(command("a", "w0", 5))
    assert [record async for record in inbox.log.replay("set-aside")] == []
