"""`Unique`: claiming and releasing values, in races, in tenants and with a wrong secret."""

import asyncio
import json
import sys
from pathlib import Path
from uuid import uuid4

import httpx
import pytest
from fastapi import FastAPI

from natsoc import (
    InvalidInput,
    Log,
    Owner,
    Taken,
    Unavailable,
    Unique,
    Unsupported,
    atomically,
    context,
)
from natsoc._domain import attempt
from natsoc._domain.clock import Clock
from natsoc._domain.unique import MOST_VALUES
from natsoc.asgi import Problems
from tests.domain.removal.support import stored
from tests.domain.support import (
    accounts_on,
    deposit,
    measure,
    on_one_node_and_three,
    on_three_nodes,
)
from tests.domain.tenants.support import SECRET, SUBJECTS, claim, release
from tests.support import PATIENCE, as_rival, never_cancelled

ANN = "ann@example.com"


@pytest.fixture
def open_emails(site):
    async def open(url=None, secret=SECRET, **options):
        return Unique(await site.log(url, subjects=SUBJECTS), "name", secret=secret, **options)

    return open


@pytest.fixture
async def emails(open_emails):
    return await open_emails()


@on_one_node_and_three
async def test_a_value_has_one_owner_until_that_one_releases_it(site, emails, open_emails):
    other = await open_emails()
    user = uuid4()
    assert await other.owner(ANN) is None
    await claim(emails, ANN, user)
    assert (await claim(other, ANN, user)).position is None
    with pytest.raises(Taken) as caught:
        await claim(other, ANN, "bob")
    assert caught.value.owner == await other.owner(ANN) == Owner(tenant=None, id=user)
    assert ANN not in str(caught.value) and str(user) not in str(caught.value)
    assert (await release(other, ANN, "bob")).position is None
    await release(emails, ANN, user)
    await claim(other, ANN, "bob")  # although it has the first owner cached
    await release(emails, None, user)
    assert await emails.owner(ANN) == Owner(id="bob")
    assert "ann" not in repr(await stored(site))


async def test_a_claim_is_stored_with_its_unit_or_not_at_all(site, emails, open_emails):
    accounts = accounts_on(emails._store.log)
    rival = await open_emails()
    await claim(rival, "first", "x")

    async def sign_up(unit):
        await emails.claim(unit, ANN, owner="ann")
        await unit.execute(accounts, "ann", deposit(1), expect=0)
        await as_rival(claim(rival, ANN, "bob"))

    with pytest.raises(Taken):
        await atomically(accounts.store.log, sign_up)
    assert (await accounts.load("ann")).version == 0
    await release(emails, None, "ann")
    assert await emails.owner(ANN) == Owner(id="bob")


async def test_a_repeated_sign_up_is_a_duplicate_although_it_has_a_new_id(emails):
    await claim(emails, ANN, uuid4(), key="request")
    assert (await claim(emails, ANN, uuid4(), key="request")).duplicate


async def test_two_owners_can_swap_their_values_in_one_unit(emails):
    await claim(emails, "x", 1)
    await claim(emails, "y", 2)

    async def swap(unit):
        await asyncio.gather(emails.release(unit, "x", owner=1), emails.release(unit, owner=2))
        await asyncio.gather(emails.claim(unit, "x", owner=2), emails.claim(unit, "y", owner=1))

    await atomically(emails._store.log, swap)
    await release(emails, None, 1)
    assert [await emails.owner(value) for value in "xy"] == [Owner(id=2), None]


async def test_two_tasks_of_one_unit_cannot_both_get_a_value(emails):
    async def both(unit):
        claims = [emails.claim(unit, ANN, owner=owner) for owner in "ab"]
        return await asyncio.gather(*claims, return_exceptions=True)

    results = (await atomically(emails._store.log, both)).value
    (taken,) = filter(None, results)
    assert taken.owner == await emails.owner(ANN)


async def test_an_owner_is_a_tenants_and_a_value_everyones(emails):
    with context(tenant="acme"):
        await claim(emails, ANN, 1)
    with context(tenant="zeta"):
        with pytest.raises(Taken):
            await claim(emails, ANN, 1)
        await release(emails, ANN, 1)
        await release(emails, None, 1)
    assert await emails.owner(ANN) == Owner(tenant="acme", id=1)


async def test_per_tenant_each_has_its_own_values_which_nothing_links(site, open_emails):
    emails = await open_emails(per_tenant=True)
    for tenant in ("acme", "zeta"):
        with context(tenant=tenant):
            await claim(emails, ANN, 1)
            assert await emails.owner(ANN) == Owner(tenant=tenant, id=1)
    subjects = [subject for subject, _ in (await stored(site)).values()]
    assert len({each.split(".")[2] for each in subjects if each.endswith(".Claimed")}) == 2
    with pytest.raises(Unsupported, match="per_tenant"):
        await (await open_emails()).owner(ANN)


async def test_all_of_an_owners_values_can_be_released_at_once(emails):
    async def claim_many(unit, values):
        for value in values:
            await emails.claim(unit, value, owner="ann")

    for half in (range(MOST_VALUES // 2), range(MOST_VALUES // 2, MOST_VALUES)):
        await atomically(emails._store.log, lambda unit, half=half: claim_many(unit, half))
    with pytest.raises(InvalidInput, match="at most 500"):
        await claim(emails, "one more", "ann")
    await release(emails, None, "ann")
    assert not any(await asyncio.gather(*map(emails.owner, range(MOST_VALUES))))


@pytest.mark.parametrize("per_tenant", [False, True])
async def test_a_process_with_another_secret_fails(site, open_emails, per_tenant):
    right = await open_emails(per_tenant=per_tenant)
    wrong = await open_emails(secret="another long secret", per_tenant=per_tenant)
    with context(tenant="acme"):
        assert await wrong.owner(ANN) is None
        await claim(right, ANN, "ann")
    before = await site.count()
    for call in (wrong.owner(ANN), claim(wrong, ANN, "bob"), release(wrong, None, "ann")):
        with context(tenant="zeta"), pytest.raises(Unsupported, match="another secret"):
            await call
    assert await site.count() == before


@on_one_node_and_three
async def test_of_two_secrets_that_race_for_the_first_claim_one_fails(emails, open_emails):
    rival = await open_emails(secret=b"x" * 32)

    async def work(unit):
        await emails.claim(unit, ANN, owner="ann")
        await as_rival(claim(rival, ANN, "bob"))

    with pytest.raises(Unsupported, match="another secret"):
        await atomically(emails._store.log, work)
    assert await rival.owner(ANN) == Owner(id="bob")


async def test_a_sign_in_reads_only_the_newest_event_and_its_commits_end(
    emails, open_emails, proxy
):
    for owner in range(10):
        await claim(emails, ANN, owner)
        await release(emails, ANN, owner)
    await claim(emails, ANN, "ann")
    other = await open_emails(proxy.url)
    await other.owner("nobody")
    traffic = await measure(proxy, other.owner(ANN))
    assert (traffic.result, len(traffic.requests)) == (Owner(id="ann"), 2)


async def test_bad_input_is_refused_and_never_quoted(site, emails):
    for secret in (b"short", "", None, 2**200):
        with pytest.raises(InvalidInput, match="16 or more"):
            Unique(Log("S"), "name", secret=secret)
    for value in ("", None, ANN.encode(), [ANN], 1.5, True):
        with pytest.raises(InvalidInput, match="a unique value") as caught:
            await claim(emails, value, "ann")
        assert ANN not in str(caught.value)
    with pytest.raises(InvalidInput, match="an owner"):
        await claim(emails, ANN, None)
    with pytest.raises(InvalidInput, match="unit of `atomically`"):
        await emails.claim(None, ANN, owner="ann")
    with pytest.raises(InvalidInput, match="phone"):
        await claim(Unique(emails._store.log, "phone", secret=SECRET), "1", "ann")
    assert await site.count() == 0
    for odd in ("a.*> \r\n", "\ud800", "x" * 10**6):
        await claim(emails, odd, "ann")
        assert await emails.owner(odd) == Owner(id="ann")


async def test_over_http_a_taken_value_is_409_without_its_owner(emails):
    app = FastAPI()
    app.add_middleware(Problems)

    @app.post("/")
    async def sign_up():
        await claim(emails, ANN, "bob")

    with context(tenant="acme"):
        await claim(emails, ANN, "user-17")
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://t") as http:
        answer = await http.post("/")
    assert answer.status_code == 409 and "retry-after" not in answer.headers
    assert "acme" not in answer.text and "user-17" not in answer.text


@pytest.mark.long
@on_three_nodes
async def test_processes_that_claim_release_and_swap_never_share_a_value(site, emails):
    """Each unit also adds its change to its user's own aggregate, as a service would."""
    workers = [
        await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "tests.domain.tenants.claimant", url, site.stream, str(number)),
            cwd=Path(__file__).parents[3],
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
        )
        for number, url in enumerate(site.urls)
    ]
    try:
        async with asyncio.timeout(3 * PATIENCE):
            for worker in workers:
                assert await worker.stdout.readline() == b"ready\n"
            reports = await asyncio.gather(*(worker.communicate(b"go\n") for worker in workers))
    finally:
        for worker in workers:
            if worker.returncode is None:
                worker.kill()
            await worker.wait()
    assert [worker.returncode for worker in workers] == [0, 0, 0]

    owners = {}
    handovers = 0
    changes = [record async for record in emails._store.log.replay("account.>")]
    for record in changes:
        _, tenant, user, _ = record.subject.split(".")
        owner = Owner(tenant=tenant, id=user)
        value = json.loads(record.data)["value"]
        owners = {each: holder for each, holder in owners.items() if holder != owner}
        if value is not None:
            assert owners.setdefault(value, owner) == owner, record.sequence
            handovers += 1
    for value in range(3):
        assert await emails.owner(value) == owners.get(value)
    counts = [json.loads(out) for out, _ in reports]
    assert len(changes) == sum(each["stored"] for each in counts)
    assert handovers > 10 and sum(each["taken"] for each in counts) > 10


@pytest.mark.parametrize(("claims_in", "releases_in"), [("acme", None), (None, "acme")])
@pytest.mark.parametrize("value", [ANN, None])
async def test_a_release_on_the_wrong_side_of_a_context_is_an_error(
    emails, claims_in, releases_in, value
):
    with context(tenant=claims_in):
        await claim(emails, ANN, 1)
        await release(emails, value, "one who has none")
    with context(tenant=releases_in), pytest.raises(InvalidInput, match="nothing was freed"):
        await release(emails, value, 1)


async def test_claims_that_run_together_keep_to_the_limit(emails):
    async def claim_all(unit):
        claims = [emails.claim(unit, value, owner=1) for value in range(1, MOST_VALUES + 10)]
        refused = await asyncio.gather(*claims, return_exceptions=True)
        assert len(list(filter(None, refused))) == 10
        raise LookupError

    await claim(emails, 0, 1)
    with pytest.raises(LookupError):
        await atomically(emails._store.log, claim_all)


@pytest.mark.parametrize("call", [claim, release])
async def test_a_first_claim_or_release_has_one_timeout_for_all_its_reads(
    site, emails, proxy, monkeypatch, call
):
    """The unit's clock stops for the caller's code, and must not for the read of the witness."""
    await claim(emails, ANN, "ann")
    far = Unique(await site.log(proxy.url, subjects=SUBJECTS, timeout=1), "name", secret=SECRET)
    clocks = []
    monkeypatch.setattr(attempt, "Clock", lambda: clocks.append(Clock()) or clocks[-1])
    proxy.stall()
    with pytest.raises(Unavailable):
        await call(far, ANN, "ann")
    proxy.resume()
    assert clocks[0].stopped < 0.9


async def test_a_first_look_up_has_one_timeout_for_all_its_reads(site, emails, monkeypatch):
    await claim(emails, ANN, "ann")
    other = Unique(await site.log(subjects=SUBJECTS, timeout=1), "name", secret=SECRET)

    async def never_ends(id, **options):
        await asyncio.Future()

    monkeypatch.setattr(other._store, "read", never_ends)
    with pytest.raises(Unavailable, match="were not read in time"):
        await never_cancelled(other.owner(ANN))
