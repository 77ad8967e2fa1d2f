"""Streams that lose messages, are restored, or are copies of others."""

import asyncio
import json
import shutil

import pytest

from natsoc import Behind, HistoryLost, Log
from natsoc.testing import Server
from tests.projections.support import DURABLE, EVERY, Model, on
from tests.support import PATIENCE, api, in_state, until


async def delete(nc, model, sequence):
    await api(nc, f"STREAM.MSG.DELETE.{model.log.stream}", {"seq": sequence})


async def age_out(nc, model, keep):
    await api(nc, f"STREAM.PURGE.{model.log.stream}", {"keep": keep})


async def worked_up_to(model, *numbers):
    view = await model.running()
    await view.wait(await model.write(*numbers), PATIENCE)
    await view.stop()


@on(*EVERY)
async def test_a_gap_ends_the_run_and_remains_the_cause_of_behind(model, nc):
    first = await model.write(1)
    last = await model.write(2, 3)
    await delete(nc, model, 2)
    view = model.projection()
    with pytest.raises(HistoryLost, match="lacks sequences 2 to 2.*allow_gaps"):
        await (await model.start(view))
    assert await model.shown() == [1]
    askers = [view] if model.kind == "memory" else [view, model.projection()]
    for asker in askers:
        await asker.wait(first, PATIENCE)
        status = await asker.status()
        assert (status.state, status.position, type(status.error)) == ("lost", first, HistoryLost)
        with pytest.raises(Behind) as behind:
            await asker.wait(last, 0)
        assert isinstance(behind.value.__cause__, HistoryLost)


@pytest.mark.parametrize("gone", [1, 3, 4], ids=["first", "inside a commit", "last"])
@on("memory", "sqlite")
async def test_a_gap_anywhere_is_noticed_and_allow_gaps_goes_past_it(model, nc, gone):
    await model.write(1)
    last = await model.commit(2, 3, 4)
    await delete(nc, model, gone)
    with pytest.raises(HistoryLost):
        await (await model.start(model.projection()))
    assert await model.shown() == ([] if gone == 1 else [1])

    view = await model.running(allow_gaps=True)
    await view.wait(last, PATIENCE)
    assert await model.shown() == [n for n in (1, 2, 3, 4) if n != gone]
    assert (await view.status()).error is None


async def tear(nc, n):
    """The first of two messages, as a server that ran out of storage leaves it."""
    stamp = {"Natsoc-Commit": f"{'0' * 24} 1 2"}
    await nc.request("test.b.Counted", b'{"n": %d}' % n, timeout=PATIENCE, headers=stamp)


@pytest.mark.parametrize("buried", [False, True], ids=["at the end", "buried"])
@pytest.mark.parametrize(
    "kind", [*EVERY, pytest.param("memory", marks=pytest.mark.natsoc(replicas=3), id="three")]
)
async def test_no_part_of_a_torn_commit_is_handled(model, nc, buried):
    first = await model.write(1)
    await tear(nc, 2)
    if buried:
        await model.write(3)
    view = model.projection()
    with pytest.raises(HistoryLost, match="only a first part of the commit at sequence 2"):
        await asyncio.wait_for(await model.start(view), PATIENCE)
    status = await view.status()
    assert (model.calls, status.state, status.position) == ([1], "lost", first)


async def test_allow_gaps_goes_past_a_torn_commit_once_it_is_deleted_or_buried(model, nc):
    await tear(nc, 1)
    with pytest.raises(HistoryLost, match="only a first part"):
        await asyncio.wait_for(await model.start(model.projection(allow_gaps=True)), PATIENCE)
    await delete(nc, model, 1)
    await tear(nc, 2)
    last = await model.write(3)
    await (await model.running(allow_gaps=True)).wait(last, PATIENCE)
    assert model.calls == [2, 3]


@pytest.mark.parametrize("keep", [0, 1])
@on(*DURABLE)
async def test_a_checkpoint_that_merely_aged_out_is_no_loss(model, nc, keep):
    await worked_up_to(model, 1, 2)
    if keep:
        await model.write(3)
    await age_out(nc, model, keep)
    view = await model.running()
    await view.wait(await model.write(4), PATIENCE)
    assert model.calls == ([1, 2, 3, 4] if keep else [1, 2, 4])


@on("kv", "sqlite")
async def test_events_that_aged_out_unseen_are_a_loss(model, nc):
    await worked_up_to(model, 1)
    await model.write(2, 3, 4)
    await age_out(nc, model, keep=1)
    with pytest.raises(HistoryLost, match="2 to 3"):
        await (await model.start(model.projection()))


async def back_up(nc, stream):
    """The server's own snapshot, as `nats stream backup` takes it."""
    inbox = nc.new_inbox()
    chunks = await nc.subscribe(inbox)
    description = await api(nc, f"STREAM.SNAPSHOT.{stream}", {"deliver_subject": inbox})
    parts = []
    while (chunk := await chunks.next_msg(PATIENCE)).data:
        parts.append(chunk.data)
        if chunk.reply:
            await chunk.respond(b"")
    return {key: description[key] for key in ("config", "state")}, parts


async def restore(nc, stream, backup):
    description, parts = backup
    await api(nc, f"STREAM.DELETE.{stream}")
    subject = (await api(nc, f"STREAM.RESTORE.{stream}", description))["deliver_subject"]
    for part in [*parts, b""]:
        reply = await nc.request(subject, part, timeout=PATIENCE)
    assert "error" not in json.loads(reply.data)


@pytest.mark.parametrize("since", [(), (7, 8, 9)], ids=["shorter", "grown again"])
@on(*DURABLE)
async def test_a_stream_restored_under_its_checkpoint_is_a_loss_until_a_reset(
    model, nc, url, since
):
    first = await model.write(1)
    backup = await back_up(nc, model.log.stream)
    await worked_up_to(model, 2, 3)
    await restore(nc, model.log.stream, backup)
    for n in since:
        await nc.request("test.b.Counted", b'{"n": %d}' % n, timeout=PATIENCE)

    async with Log(model.log.stream).connect(url) as log:
        view = model.projection(log=log, allow_gaps=True)
        reader = model.projection(log=log)
        with pytest.raises(HistoryLost, match="restored from a backup"):
            await (await model.start(view))
        # The checkpoint is past this sequence, but in a history that is gone.
        for asker in (view, reader):
            with pytest.raises(Behind) as behind:
                await asker.wait(first, 0)
            assert isinstance(behind.value.__cause__, HistoryLost)

        await reader.reset()
        await model.start(reader)
        await view.caught_up(PATIENCE)
        assert await model.shown() == [1, *since] and (await view.status()).state == "stopped"
        await reader.stop()


async def test_a_server_restored_from_older_files_ends_a_running_projection(tmp_path):
    log = Log("RESTORED", subjects=["test.>"])
    model = Model(log, "memory")
    store = tmp_path / "store"
    backup = tmp_path / "backup"
    async with Server(store=store) as server:
        async with log.connect(server.url):
            first = await model.write(1)
        await server.stop()
        shutil.copytree(store, backup)
        await server.restart()
        async with log.connect(server.url):
            view = model.projection()
            run = await model.start(view)
            await view.wait(await model.write(2, 3), PATIENCE)
            await server.kill()
            shutil.rmtree(store)
            shutil.copytree(backup, store)
            await server.restart()
            with pytest.raises(HistoryLost, match="restored from a backup"):
                await asyncio.wait_for(run, PATIENCE)
            with pytest.raises(Behind):
                await view.wait(first, 0)


@on("kv", "sqlite")
async def test_a_stream_created_anew_is_a_loss(model, nc, url, natsoc_subjects):
    await worked_up_to(model, 1)
    await api(nc, f"STREAM.DELETE.{model.log.stream}")
    async with Log(model.log.stream, subjects=natsoc_subjects).connect(url) as log:
        position = await log.publish("other.raw", b"", expect=None)
        view = model.projection(log=log)
        with pytest.raises(Behind):
            await view.wait(position, 0)
        with pytest.raises(HistoryLost, match="reset or rename"):
            await (await model.start(view))


@pytest.mark.parametrize("worked", [True, False], ids=["running", "stopped"])
@on("sqlite")
async def test_a_namesake_on_another_stream_is_refused_and_harms_nothing(model, nc, url, worked):
    view = await model.running()
    name = f"{model.log.stream}_2"
    position = await model.write(1)
    await view.wait(position, PATIENCE)
    if not worked:
        await view.stop()
    async with Log(name, subjects=["namesake.>"]).connect(url) as log:
        try:
            with pytest.raises(HistoryLost, match="another stream"):
                await asyncio.wait_for(await model.start(model.projection(log=log)), 5)
        finally:
            await api(nc, f"STREAM.DELETE.{name}")
    await model.projection().wait(position, 0)


@pytest.mark.parametrize("copy", ["mirror", "filtered source"])
async def test_a_copy_of_the_stream_feeds_a_projection(model, nc, url, copy):
    name = f"{model.log.stream}_COPY"
    origin = {"name": model.log.stream}
    async with model.log.transaction() as tx:
        tx.publish("test.b.Counted", b'{"n": 1}')
        tx.publish("other.raw", b"")
    config = (
        {"mirror": origin}
        if copy == "mirror"
        else {"sources": [{**origin, "filter_subject": "test.>"}]}
    )
    await api(nc, f"STREAM.CREATE.{name}", {"name": name, "allow_direct": True, **config})
    try:
        async with Log(name, read_only=True).connect(url) as log:
            view = await model.running(log=log)
            await until(lambda: model.calls == [1])
            await view.caught_up(PATIENCE)
            await model.write(2)
            await until(lambda: model.calls == [1, 2])
            await in_state(view, "working")
            await view.stop()
            await (await model.running(log=log)).caught_up(PATIENCE)
            assert model.calls == [1, 2, 1, 2]
            await model.close()
    finally:
        await api(nc, f"STREAM.DELETE.{name}")


@on("kv")
async def test_a_checkpoint_of_an_earlier_stream_keeps_its_position(
    model, nc, url, natsoc_subjects
):
    await worked_up_to(model, 1)
    before = str((await model.projection().status()).position)
    await api(nc, f"STREAM.DELETE.{model.log.stream}")
    async with Log(model.log.stream, subjects=natsoc_subjects).connect(url) as log:
        view = model.projection(log=log, concurrency=4)
        with pytest.raises(HistoryLost, match="an earlier stream"):
            await view.run()
        assert str((await view.status()).position) == before
