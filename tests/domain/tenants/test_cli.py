"""The command line on a stream with tenants."""

import sys

import pytest

import natsoc as library
from natsoc import EventStore, KvCheckpoint, Projection, Unique, Unsupported, atomically, context
from tests.domain.removal.support import entries, kept_in
from tests.domain.support import Deposited, deposit, deposits
from tests.domain.tenants.support import SUBJECTS, claim, listed
from tests.support import until

APPLICATION = """
from natsoc import Log
from tests.domain.tenants.support import Service

accounts = Service(Log({stream!r})).accounts
shared = Service(Log({stream!r}), per_tenant=False).accounts
"""


@pytest.fixture
def module(site, tmp_path, monkeypatch):
    name = f"tenants_{site.stream}"
    (tmp_path / f"{name}.py").write_text(APPLICATION.format(stream=site.stream), "utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    return name


async def fill(service):
    async def move(unit):
        await unit.execute(service.accounts, "1", deposit(-1))
        with context(tenant="a"):
            await unit.execute(service.accounts, "1", deposit(1))

    await EventStore(service.log, "other", Deposited).append("a%2Eb", deposits(9), expect=0)
    for tenant in ("a", "a.b"):
        for id in "12":
            await service.pay(tenant, id, 10, 20)
        await service.name(tenant, "1", f"Ann of {tenant}")
        with context(tenant=tenant):
            await claim(service.names, "ann", "1")
    with context(tenant="a.b"):
        await atomically(service.log, move, key="k")
    return move


async def test_read_shows_one_tenants_events(service, natsoc):
    await fill(service)
    subjects = [
        each["subject"] for each in (await natsoc("read", "--tenant=a.b", "--json")).objects
    ]
    assert len(subjects) == 8 and {each.split(".")[1] for each in subjects} == {"a%2Eb"}
    some = await natsoc("read", "account.*.2.>", "--tenant", "a.b", "--limit", 1, "--json")
    assert [each["subject"] for each in some.objects] == ["account.a%2Eb.2.Deposited"]
    nobody = await natsoc("read", "--tenant", "*")
    assert nobody.out == "" and "no event of tenant '*'" in nobody.err
    assert "--tenant" in (await natsoc("read", "--tenant", "")).failure()


async def test_another_programs_events_are_never_left_out_in_silence(site, service, natsoc):
    await site.foreign("account.a.1.Deposited", {"cents": 1})
    await service.pay("a", "1", 2)
    await site.foreign("account.a.1.Deposited", {"cents": 3}, {"Natsoc-Version": "3"})
    ran = await natsoc("read", "--tenant=a", "--json")
    assert ran.out.count("\n") == 2 and "left out 1 message" in ran.err
    layout = "--layout={store}.{tenant}.{id}.{type}"
    assert len((await natsoc("read", "--tenant=a", "--json", layout)).objects) == 3
    assert "needs --tenant" in (await natsoc("read", layout)).failure(2)
    assert "no {tenant}" in (await natsoc("read", "--tenant=a", "--layout=a.{id}")).failure(2)


async def test_one_tenants_part_of_a_request_also_warns_of_what_is_left_out(site, service, natsoc):
    await site.foreign("account.a.1.Deposited", {"cents": 1})
    with context(correlation_id="request"):
        await service.pay("a", "1", 2)
        await service.pay("b", "1", 3)
    await service.pay("a", "2", 4)
    ran = await natsoc("read", "--tenant=a", "--correlation=request", "--json")
    assert ran.out.count("\n") == 1 and "account.a.1.Deposited" in ran.out
    assert "left out 1 message" in ran.err


async def test_a_tenant_can_be_moved_to_a_stream_of_its_own(
    site, service, open_service, natsoc, tmp_path
):
    move = await fill(service)
    file = tmp_path / "tenant.jsonl"
    (await natsoc("export", file, "--tenant", "a.b")).ok()
    assert {subject.split(".")[1] for subject, _ in kept_in(file).values()} == {"a%2Eb"}
    await site.api("STREAM.DELETE")
    copy = site.another_stream("COPY")
    (await natsoc("import", file, stream=copy)).ok()
    assert "0 errors" in (await natsoc("check", "--deep", stream=copy)).out
    moved = await open_service(stream=copy)
    assert await listed(moved.store.tenants()) == ["a.b"]
    with context(tenant="a.b"):
        assert (await atomically(moved.log, lambda _: move(None), key="k")).duplicate
        assert await moved.balance("a.b", "1") == 29
        assert (await moved.names.owner("ann")).id == "1"
        log = await site.log(stream=copy, subjects=SUBJECTS)
        with pytest.raises(Unsupported, match="another secret"):
            await Unique(log, "name", secret=b"x" * 32, per_tenant=True).owner("ann")


async def test_check_tells_tenants_aggregates_apart(service, natsoc, module):
    await fill(service)
    for words in ([], ["--with", f"{module}:accounts"]):
        ran = await natsoc("check", "--deep", *words)
        assert ran.status == 0 and "of 12 aggregates" in ran.out and "guard filter" not in ran.out
    assert "would look new" in (await natsoc("check", "--deep", "--with", f"{module}:shared")).err


async def test_state_needs_the_tenant_of_a_store_that_has_them(service, natsoc, module):
    await fill(service)
    words = ["state", "1", "--with", f"{module}:accounts"]
    (shown,) = (await natsoc(*words, "--tenant", "a.b", "--json")).objects
    assert (shown["tenant"], shown["id"], shown["state"]) == ("a.b", "1", 29)
    assert "'1' of tenant 'a' at version 3" in (await natsoc(*words, "--tenant", "a")).ok()
    assert "give --tenant" in (await natsoc(*words)).failure(2)
    shared = await natsoc("state", "1", "--with", f"{module}:shared", "--tenant", "a")
    assert "leave out --tenant" in shared.failure(2)


async def test_parked_shows_the_tenant_as_text(service, natsoc, no_retries):
    async def fail(event, _):
        raise ValueError

    await service.pay("a\x1b[2J", "1", 1)
    view = Projection("view", [service.store], fail, checkpoint=KvCheckpoint(), park_after=1)
    async with library.running(view):
        await until(view.parked)
        (each,) = (await natsoc("parked", "view", "--json")).objects
        shown = (await natsoc("parked", "view")).ok()
    assert (each["tenant"], each["aggregate_id"]) == ("a\x1b[2J", "1")
    assert "TENANT" in shown and "\x1b" not in shown


async def test_a_purge_drops_the_snapshots_of_that_tenants_aggregate_alone(site, service, purge):
    for tenant in ("a", "a.b"):
        await service.pay(tenant, "1", 1, 1)
    without_snapshots = await site.log(subjects=SUBJECTS)
    store = EventStore(without_snapshots, "account", Deposited | library.Removed, per_tenant=True)
    with context(tenant="a.b"):
        await store.remove("1", expect=2)
    assert "2 events of 1 aggregate" in (await purge()).ok()
    assert [key.split(".")[1] for key in await entries(site, "snapshots")] == ["a/1"]
    assert await service.balance("a", "1") == 2


async def test_an_export_of_one_tenant_says_that_it_lacks_the_keys_of_purged_commits(
    service, natsoc, purge, tmp_path
):
    with context(tenant="a"):
        await atomically(service.log, lambda u: u.execute(service.accounts, 1, deposit(1)), key="k")
        await service.store.remove(1, expect=1)
    (await purge()).ok()
    ran = await natsoc("export", tmp_path / "a.jsonl", "--tenant", "a")
    assert "left out 1 key" in ran.err and len(kept_in(tmp_path / "a.jsonl")) == 1
