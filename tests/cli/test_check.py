import nats
import pytest

from natsoc import Guard, Log
from natsoc.testing import Server
from tests import releases
from tests.cli.support import Paid, Placed, repository
from tests.support import api

FIT = {"subjects": ["order.>"], "allow_atomic": True, "allow_direct": True}


async def create(nc, name, **config):
    await api(nc, f"STREAM.CREATE.{name}", {"name": name, **config})


async def test_a_stream_that_natsoc_made_and_wrote_has_no_findings(natsoc, natsoc_log):
    store, _ = repository(natsoc_log)
    await store.append("1", [Placed(), Paid()], expect=0)
    await store.append("1", [Paid()], expect=2)
    async with natsoc_log.transaction(key="k") as tx:
        tx.expect(Guard("stock.1.>", 0))
        tx.expect(Guard("stock.2.>", 0))
        tx.publish("stock.2.counted", b"")
    out = (await natsoc("check", natsoc_log.stream, "--deep", "--strict")).ok()
    assert "4 messages of 2 aggregates" in out and "0 errors, 0 warnings" in out


async def test_every_finding_comes_with_its_cure(natsoc, nc, natsoc_stream):
    await create(nc, natsoc_stream, subjects=["order.>"], max_age=10**12)
    ran = await natsoc("check", natsoc_stream)
    *findings, verdict = ran.out.splitlines()
    assert ran.status == 1 and "not fit" in verdict and "3 errors, 1 warning" in verdict
    for problem, cure, word in zip(
        findings[::2],
        findings[1::2],
        ["allow_direct", "allow_atomic", "max_age", "_natsoc."],
        strict=True,
    ):
        assert word in problem and cure.startswith("  cure: ") and "nats stream edit" in cure


@pytest.mark.parametrize("retention", ["workqueue", "interest"])
async def test_a_stream_that_deletes_what_is_consumed_fails(natsoc, nc, natsoc_stream, retention):
    await create(nc, natsoc_stream, **FIT, retention=retention)
    ran = await natsoc("check", natsoc_stream)
    assert ran.status == 1 and f"error: stream {natsoc_stream} has retention" in ran.out


async def test_a_mere_risk_fails_only_when_strict(natsoc, nc, natsoc_stream):
    await create(nc, natsoc_stream, **FIT, allow_rollup_hdrs=True)
    assert "allow_rollup_hdrs" in (await natsoc("check", natsoc_stream)).ok()
    assert (await natsoc("check", natsoc_stream, "--strict")).status == 1


async def test_an_old_server_is_unfit_and_is_not_read(natsoc):
    async with Server(binary=releases.release("2.12.8")) as server:
        async with await nats.connect(server.url) as nc:
            await create(nc, "OLD", **FIT)
        ran = await natsoc("check", "OLD", "--deep", "-s", server.url)
        assert ran.status == 1 and "2.12.8" in ran.out and "not read" in ran.out
        assert "upgrade" in (await natsoc("read", "OLD", "-s", server.url)).failure()


async def test_deep_finds_the_gap_and_the_torn_commit_of_a_deleted_event(natsoc, nc, natsoc_log):
    await repository(natsoc_log)[0].append("1", [Placed(), Paid(), Paid()], expect=0)
    await nc.jetstream().delete_msg(natsoc_log.stream, 2)
    assert "lacks 1 of its 3 sequences" in (await natsoc("check", natsoc_log.stream)).ok()
    ran = await natsoc("check", natsoc_log.stream, "--deep")
    assert ran.status == 1
    assert "order.1.> has a gap from version 1 to 3 at sequence 3" in ran.out
    assert "at sequence 1 is torn: it has 2 of its 3" in ran.out


async def test_deep_finds_a_commit_torn_at_the_end_of_the_stream(natsoc, nc, natsoc_log):
    await repository(natsoc_log)[0].append("1", [Placed(), Paid()], expect=0)
    await nc.jetstream().delete_msg(natsoc_log.stream, 2)
    assert "has 1 of its 2" in (await natsoc("check", natsoc_log.stream, "--deep")).out


@pytest.mark.parametrize(("version", "said"), [("1", "repeats version 1"), ("x", "not a number")])
async def test_deep_finds_a_wrong_version(natsoc, nc, natsoc_log, version, said):
    await repository(natsoc_log)[0].append("1", [Placed()], expect=0)
    await nc.jetstream().publish("order.1.Paid", b"{}", headers={"Natsoc-Version": version})
    ran = await natsoc("check", natsoc_log.stream, "--deep")
    assert ran.status == 1 and said in ran.out


async def test_deep_names_writes_without_the_aggregates_own_filter(natsoc, natsoc_log):
    await natsoc_log.publish("order.1.Paid", b"", expect=None)
    await natsoc_log.publish("order.2.Paid", b"", expect=Guard("order.2.Paid", 0))
    await natsoc_log.publish("order.3.Paid", b"", expect=Guard("order.3.*", 0))
    await natsoc_log.publish("order.4.Paid", b"", expect=Guard("order.4.>", 0))
    out = (await natsoc("check", natsoc_log.stream, "--deep")).ok()
    assert [f"guard filter order.{n}.>" in out for n in (1, 2, 3, 4)] == [True, True, True, False]


async def test_deep_lists_ten_of_a_kind_and_counts_the_rest(natsoc, natsoc_log):
    for n in range(13):
        await natsoc_log.publish(f"order.{n}.Paid", b"", expect=None)
    out = (await natsoc("check", natsoc_log.stream, "--deep")).ok()
    assert out.count("lacks its aggregate's") == 10 and "3 more unguarded writes" in out
    assert "0 errors, 13 warnings" in out


@pytest.mark.parametrize("layout", ["order.eu.{id}.{type}", "order.eu.{id}", "order.{type}.{id}"])
async def test_deep_learns_a_layout_from_the_guards(natsoc, nc, natsoc_log, layout):
    store, _ = repository(natsoc_log, layout=layout)
    first = layout.format(id="1", type="Placed")
    await nc.jetstream().publish(first, b"{}")
    await store.append("1", [Paid()], expect=1)
    await store.append("2", [Placed(), Paid()], expect=0)
    out = (await natsoc("check", natsoc_log.stream, "--deep")).ok()
    assert f"filter {store.filter('1')}" in out
    assert "of 2 aggregates" in out and "0 errors, 1 warning" in out


async def test_deep_takes_a_layout_where_no_guard_shows_it(natsoc, nc, natsoc_log):
    for id in "12":
        subject = f"order.eu.{id}.Placed"
        await nc.jetstream().publish(subject, b"{}", headers={"Natsoc-Version": "1"})
    assert "give --layout" in (await natsoc("check", natsoc_log.stream, "--deep")).out
    layout = ["--layout", "{store}.eu.{id}.{type}"]
    assert "order.eu.2.>" in (await natsoc("check", natsoc_log.stream, "--deep", *layout)).ok()


async def test_a_mirror_is_judged_as_read_only(natsoc, natsoc_url, nc, filled, other):
    await create(nc, other, mirror={"name": filled.stream}, allow_direct=True)
    async with Log(other, read_only=True).connect(natsoc_url) as mirror, mirror.follow() as feed:
        for _ in range(9):
            await anext(feed)
    out = (await natsoc("check", other, "--deep")).ok()
    assert "is a mirror" in out and "9 messages" in out and "0 errors, 1 warning" in out
