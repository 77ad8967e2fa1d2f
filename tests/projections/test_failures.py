"""What follows when a handler, a decoder or the checkpoint store fails."""

import asyncio
import logging

import pytest

from natsoc import Behind, DecodeError, InvalidInput, NatsocError, Projection, Unavailable
from tests.projections.support import DURABLE, EVERY, Boom, Poison, answering, execute, on
from tests.support import PATIENCE, in_state, until


@on(*EVERY)
async def test_a_failing_event_is_retried_and_holds_back_the_checkpoint_and_later_events(model):
    second = await model.write(1, 2)
    last = await model.write(3, 4)
    poison = Poison(3)
    view = await model.running(poison)
    await until(lambda: model.calls.count(3) >= 3)
    status = await view.status()
    assert (status.state, status.position, status.lag) == ("failing", second, 2)
    assert isinstance(status.error, Boom)
    assert await model.shown() == [1, 2] and 4 not in model.calls

    poison.at.clear()
    await view.wait(last, PATIENCE)
    assert await model.shown() == [1, 2, 3, 4]
    assert (await in_state(view, "working")).error is None


@on(*DURABLE)
async def test_the_failed_event_comes_first_after_a_restart(model):
    last = await model.write(1, 2, 3, 4)
    view = await model.running(Poison(3))
    await in_state(view, "failing")
    await view.stop()
    model.calls.clear()
    view = await model.running()
    await view.wait(last, PATIENCE)
    assert model.calls == [3, 4] and (await view.status()).error is None


@on("memory", "kv")
async def test_without_a_transaction_a_retry_repeats_only_the_failed_event(model):
    last = await model.commit(1, 2, 3)
    poison = Poison(2)
    view = await model.running(poison)
    await until(lambda: model.calls.count(2) >= 2)
    poison.at.clear()
    await view.wait(last, PATIENCE)
    assert await model.shown() == [1, 2, 3]


@on(*EVERY)
async def test_on_error_hears_of_every_failure_with_its_record_and_attempt(model):
    failures = [2, 3, 3, 3]
    asked = []

    async def flaky(n, _):
        if failures and failures[0] == n:
            raise Boom(failures.pop(0))

    last = await model.write(1, 2, 3)
    await (await model.running(flaky, on_error=answering("retry", asked))).wait(last, PATIENCE)
    assert [(error.args[0], record.sequence, attempt) for error, record, attempt in asked] == [
        (2, 2, 1),
        (3, 3, 1),
        (3, 3, 2),
        (3, 3, 3),
    ]
    assert await model.shown() == [1, 2, 3]


@on(*EVERY)
async def test_skip_leaves_out_one_event_and_keeps_the_rest_of_its_commit(model):
    await model.write(1)
    await model.commit(2, 3, 4, 5)
    last = await model.write(6)
    view = await model.running(Poison(3, 5, 6), on_error=answering("skip"))
    await view.wait(last, PATIENCE)
    assert await model.shown() == [1, 2, 4]


@on(*EVERY)
async def test_stop_makes_run_raise_the_error_and_keeps_what_came_before(model):
    first = await model.write(1)
    last = await model.write(2, 3)
    view = model.projection(Poison(2), on_error=answering("stop"))
    with pytest.raises(Boom):
        await (await model.start(view))
    status = await view.status()
    assert (status.state, status.position, type(status.error)) == ("stopped", first, Boom)
    assert await model.shown() == [1]
    with pytest.raises(Behind) as behind:
        await view.wait(last, 0.01)
    assert isinstance(behind.value.__cause__, Boom)


@on("kv")
async def test_a_failure_that_another_process_has_overcome_is_no_longer_reported(model):
    last = await model.write(1)
    view = model.projection(Poison(1), on_error=answering("stop"))
    with pytest.raises(Boom):
        await (await model.start(view))
    await (await model.running()).wait(last, PATIENCE)
    assert (await view.status()).error is None


async def test_no_answer_from_on_error_means_retry(model):
    await model.write(1)
    await model.running(Poison(1), on_error=answering(None))
    await until(lambda: model.calls == [1, 1] or len(model.calls) > 2)


async def test_a_wrong_answer_from_on_error_ends_the_run(model):
    await model.write(1)
    with pytest.raises(InvalidInput, match="not 'ignore'"):
        await (await model.start(model.projection(Poison(1), on_error=answering("ignore"))))


async def test_an_error_in_on_error_ends_the_run(model):
    async def broken(*_):
        raise KeyError("oops")

    await model.write(1)
    with pytest.raises(KeyError):
        await (await model.start(model.projection(Poison(1), on_error=broken)))


@pytest.mark.parametrize("subject", ["test.b.Counted", "test.b.Unknown"])
async def test_an_unreadable_event_is_a_failure_like_the_handlers(model, subject):
    await model.log.publish(subject, b"{", expect=None)
    last = await model.write(1)
    asked = []
    await (await model.running(on_error=answering("skip", asked))).wait(last, PATIENCE)
    ((error, record, _),) = asked
    assert isinstance(error, DecodeError) and record.data == b"{" and model.calls == [1]


async def test_a_cancellation_that_escapes_from_a_handler_is_a_failure(model):
    async def awaits_a_cancelled_future(n, _):
        if n == 2:
            future = asyncio.get_running_loop().create_future()
            future.cancel()
            await future

    last = await model.commit(1, 2, 3)
    view = await model.running(awaits_a_cancelled_future, on_error=answering("skip"))
    await view.wait(last, 5)
    assert await model.shown() == [1, 3]


async def test_a_handler_that_is_not_async_ends_the_run_and_is_not_repeated(model):
    calls = []
    await model.write(1)
    run = await model.start(Projection("view", [model.store], lambda e, _: calls.append(e)))
    with pytest.raises(InvalidInput, match="async"):
        await asyncio.wait_for(run, 5)
    assert len(calls) == 1


@on(*DURABLE)
async def test_another_process_sees_what_the_worker_is_failing_on(model):
    last = await model.write(1)
    poison = Poison(1)
    await model.running(poison)
    reader = model.projection()

    async def error():
        return (await reader.status()).error

    assert str(await until(error)) == "Boom: 1"
    with pytest.raises(Behind, match="Boom: 1") as behind:
        await reader.wait(last, 0)
    assert isinstance(behind.value.__cause__, NatsocError)
    poison.at.clear()
    await reader.wait(last, PATIENCE)
    assert await error() is None


@on(*DURABLE)
async def test_an_error_with_any_text_can_be_stored(model):
    async def odd(*_):
        raise Boom("\0\ud800" + "x" * 2_000_000)

    await model.write(1)
    logging.disable(logging.ERROR)
    try:
        await model.running(odd)
        reader = model.projection()

        async def error():
            return (await reader.status()).error

        assert str(await until(error)).startswith("Boom: ?xxx")
        await model.close()
    finally:
        logging.disable(logging.NOTSET)


@on("kv")
async def test_a_lost_acknowledgement_of_the_checkpoint_repeats_nothing(model, proxied):
    async with proxied(timeout=2) as (proxy, log):
        view = await model.running(log=log)
        lost = proxy.drop_reply(b'{"stream":"KV_')
        await model.write(1)
        await lost
        await view.wait(await model.write(2), PATIENCE)
        assert model.calls == [1, 2]


@on("kv")
async def test_a_failure_of_the_checkpoint_store_cannot_be_skipped(model, proxied):
    async with proxied(timeout=2) as (proxy, log):
        asked = []
        view = await model.running(log=log, on_error=answering("skip", asked))
        proxy.drop_request(b"PUB $KV.")
        async with model.log.transaction(key="makes a marker") as tx:
            tx.publish("other.raw", b"")
        await until(lambda: asked)
        await view.wait(await model.write(1), PATIENCE)
        error, record, _ = asked[0]
        assert isinstance(error, Unavailable) and record.subject == "other.raw"
        assert model.calls == [1]


@on("memory", "sqlite")
async def test_retries_and_skips_are_logged_with_the_event_and_one_traceback(model, caplog):
    async def third_time(error, record, attempt):
        return "skip" if attempt == 3 else "retry"

    last = await model.write(1, 2)
    await (await model.running(Poison(2), on_error=third_time)).wait(last, PATIENCE)
    logged = [r for r in caplog.records if r.name == "natsoc" and "sequence 2" in r.getMessage()]
    assert [(r.levelname, bool(r.exc_info)) for r in logged] == [
        ("ERROR", True),
        ("ERROR", False),
        ("ERROR", False),
        ("WARNING", False),
    ]
    assert "projection view" in logged[0].getMessage() and "skips" in logged[3].getMessage()


async def test_an_exception_that_is_false_is_reported_like_any_other(model):
    class Problems(Exception):
        def __len__(self):
            return 0

    async def fail(*_):
        raise Problems

    position = await model.write(1)
    view = await model.running(fail)
    assert isinstance((await in_state(view, "failing")).error, Problems)
    with pytest.raises(Behind, match="Problems"):
        await view.wait(position, 0)
    with pytest.raises(Problems):
        await model.projection(fail, on_error=answering("stop")).run()


@on("sqlite")
async def test_a_renewal_that_fails_while_it_is_idle_is_no_events_failure(model, caplog):
    async def rename(old, new):
        await execute(model.engine, f"ALTER TABLE {old} RENAME TO {new}")

    asked = []
    view = await model.running(lease=2, on_error=answering("stop", asked))
    await view.wait(await model.write(1), PATIENCE)
    await rename("natsoc_checkpoints", "away")
    await until(lambda: caplog.text.count("cannot renew") >= 6 or asked)
    await rename("away", "natsoc_checkpoints")
    await view.wait(await model.write(2), PATIENCE)
    assert asked == []
