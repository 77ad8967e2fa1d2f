"""Errors say which kind they are, and `Problems` turns those kinds into HTTP answers."""

import httpx
import pytest
from fastapi import FastAPI
from fastapi.responses import StreamingResponse

import natsoc
from natsoc import (
    EXISTS,
    Conflict,
    HistoryLost,
    InvalidInput,
    KeyReused,
    NoSuchAggregate,
    OutcomeUnknown,
    Projection,
    Rejected,
    Unavailable,
    WrongVersion,
    atomically,
)
from natsoc.asgi import Problems
from tests.domain.support import accounts_on, deposit, deposits
from tests.support import as_rival, warnings_in


def append(accounts, id, expect):
    return accounts.store.append(id, deposits(1), expect=expect)


def execute(accounts, id, expect):
    return accounts.execute(id, deposit(1), expect=expect)


def unit(accounts, id, expect):
    def work(unit):
        return unit.execute(accounts, id, deposit(1), expect=expect)

    return atomically(accounts.store.log, work)


@pytest.mark.parametrize("call", [append, execute, unit])
@pytest.mark.parametrize(
    ("id", "expect", "kind"),
    [
        ("new", EXISTS, NoSuchAggregate),
        ("new", 1, WrongVersion),
        ("a", 0, WrongVersion),
        ("a", 2, WrongVersion),
    ],
)
async def test_an_expect_that_does_not_hold_has_an_error_of_its_own(
    accounts, call, id, expect, kind
):
    await accounts.execute("a", deposit(1))
    with pytest.raises(Conflict) as caught:
        await call(accounts, id, expect)
    assert (type(caught.value), caught.value.aggregate_id) == (kind, id)
    assert isinstance(caught.value, WrongVersion)


@pytest.mark.parametrize(("expect", "kind"), [(None, Conflict), (0, WrongVersion)])
async def test_a_lost_race_is_a_wrong_version_only_if_one_was_expected(site, expect, kind):
    accounts = accounts_on(await site.log(), attempts=1)
    rival = await site.accounts()
    await accounts.load("a")

    async def decide(account):
        await as_rival(rival.execute("a", deposit(1)))
        return deposits(1)

    with pytest.raises(Conflict) as caught:
        await accounts.execute("a", decide, expect=expect)
    assert type(caught.value) is kind


async def answer_to(endpoint, method="POST", **headers):
    app = FastAPI()
    app.add_middleware(Problems)
    app.api_route("/", methods=[method])(endpoint)
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
        return await client.request(method, "http://shop/", headers=headers)


def raising(error):
    async def endpoint():
        raise error

    return endpoint


def conflict(kind):
    return kind("secret", filter="account.a.>", expected=1, actual=2)


@pytest.mark.parametrize(
    ("error", "headers", "status", "retry_after"),
    [
        (conflict(NoSuchAggregate), {}, 404, None),
        (conflict(NoSuchAggregate), {"If-Match": "*"}, 404, None),
        (conflict(WrongVersion), {}, 409, None),
        (conflict(WrongVersion), {"If-Match": '"1"'}, 412, None),
        (conflict(Conflict), {"If-Match": '"1"'}, 409, "1"),
        (KeyReused("secret"), {}, 422, None),
        (Unavailable("secret"), {}, 503, "1"),
        (OutcomeUnknown("secret", key="secret"), {}, 504, "1"),
    ],
)
async def test_an_error_that_a_client_can_act_on_becomes_a_problem(
    error, headers, status, retry_after, caplog
):
    answer = await answer_to(raising(error), **headers)
    assert (answer.status_code, answer.headers.get("Retry-After")) == (status, retry_after)
    assert answer.headers["Content-Type"] == "application/problem+json"
    assert answer.json()["status"] == status and "secret" not in answer.text
    assert any("secret" in text for text in warnings_in(caplog)) == (status >= 500)


async def test_a_read_model_that_is_behind_gives_503(accounts):
    async def handle(event, _):
        pass

    view = Projection("view", [accounts.store], handle)
    written = await accounts.execute("a", deposit(1))

    async def endpoint():
        await view.wait(written.position, 0)

    answer = await answer_to(endpoint, "GET")
    assert answer.status_code == 503 and int(answer.headers["Retry-After"]) >= 1


@pytest.mark.parametrize(
    "error", [ValueError(), InvalidInput("x"), HistoryLost("x"), Rejected("x", code=1)], ids=repr
)
async def test_all_other_errors_pass_through(error):
    with pytest.raises(type(error)):
        await answer_to(raising(error))


async def test_an_error_in_a_task_group_is_answered_too():
    group = ExceptionGroup("tasks", [ExceptionGroup("inner", [Unavailable("x")])])
    assert (await answer_to(raising(group))).status_code == 503
    with pytest.raises(ExceptionGroup):
        await answer_to(raising(ExceptionGroup("tasks", [Unavailable("x"), ValueError()])))


async def test_an_answer_that_has_begun_is_not_replaced():
    async def lines():
        yield b"first"
        raise Unavailable("x")

    async def endpoint():
        return StreamingResponse(lines())

    with pytest.raises(Unavailable):
        await answer_to(endpoint)


def test_the_names_that_signatures_show_can_be_imported():
    assert {"Checkpoint", "Id", "OnError"} <= set(natsoc.__all__)
    assert isinstance(natsoc.KvCheckpoint(), natsoc.Checkpoint)
