"""`ReadYourWrites` round a FastAPI application."""

import asyncio
import socket
from contextlib import asynccontextmanager

import anyio
import httpx
import pytest
import uvicorn
from fastapi import FastAPI, HTTPException, Response
from fastapi.responses import StreamingResponse

from natsoc import EventStore, InvalidInput, Log, Position, Projection, Repository, atomically
from natsoc.asgi import ReadYourWrites
from tests.projections.support import Counted, Gate, Poison, on
from tests.support import PATIENCE, api, in_state, until

HEADER = "Natsoc-Position"


def service(model, **options):
    app = FastAPI(**options)
    counters = Repository(model.store, initial=int, evolve=lambda total, event: total + event.n)

    @app.post("/async/{n}")
    async def write(n: int):
        return str(await model.write(n))

    @app.post("/sync/{n}")
    def write_from_a_thread(n: int):
        return str(anyio.from_thread.run(model.write, n))

    @app.post("/task/{n}")
    async def write_in_tasks(n: int):
        return str(max(await asyncio.gather(model.write(n), model.write(n))))

    @app.post("/streamed/{n}")
    async def write_then_stream(n: int):
        return StreamingResponse(iter(['"', str(await model.write(n)), '"']))

    @app.post("/refused/{n}")
    async def write_then_refuse(n: int):
        raise HTTPException(409, str(await model.write(n)))

    @app.post("/execute/{id}")
    async def execute(id: str, key: str | None = None):
        return str((await counters.execute(id, lambda _: [Counted(n=1)], key=key)).position)

    @app.post("/append/{id}")
    async def append(id: str, key: str):
        return str((await model.store.append(id, [Counted(n=1)], expect=0, key=key)).position)

    @app.post("/publish/{id}")
    async def publish(id: str, key: str):
        return str(await model.log.publish(f"other.{id}", b"", expect=None, key=key))

    @app.post("/atomically/{id}")
    async def unit(id: str, key: str | None = None):
        async def work(unit):
            await unit.execute(counters, id, lambda _: [Counted(n=1), Counted(n=1)])

        return str((await atomically(model.log, work, key=key)).position)

    @app.api_route("/async", methods=["GET", "HEAD", "POST", "PUT", "DELETE", "OPTIONS"])
    async def read():
        return await model.shown()

    @app.get("/sync")
    def read_in_a_thread():
        return anyio.from_thread.run(model.shown)

    return app


def client_of(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")


def at(position, sequence=None, incarnation=None):
    stream, digits, own = str(position).split("-")
    return f"{stream}-{digits if sequence is None else f'{sequence:016x}'}-{incarnation or own}"


@pytest.fixture
async def serve(model):
    async def serve(hook=None, timeout=PATIENCE):
        view = await model.running(hook)
        return view, client_of(ReadYourWrites(service(model), view, timeout=timeout))

    return serve


@on("memory", "kv", "sqlite")
@pytest.mark.parametrize("style", ["async", "sync"])
async def test_a_read_with_the_token_of_a_write_waits_and_shows_it(serve, style):
    gate = Gate(1)
    _, client = await serve(gate)
    written = await client.post(f"/{style}/1")
    assert written.headers[HEADER] == written.json()
    reading = asyncio.create_task(client.get(f"/{style}", headers={HEADER: written.json()}))
    await gate.reached.wait()
    stale = await client.get(f"/{style}")
    assert stale.json() == [] and HEADER not in stale.headers and not reading.done()
    gate.open.set()
    assert (await reading).json() == [1]


@pytest.mark.parametrize("style", ["task", "streamed", "refused"])
async def test_any_kind_of_response_carries_the_greatest_position_written(model, serve, style):
    _, client = await serve()
    response = await client.post(f"/{style}/1")
    head = str(await model.log.head())
    assert response.headers.get_list(HEADER) == [head] and head in response.text


@pytest.mark.parametrize("call", ["execute", "append", "publish", "atomically"])
async def test_a_duplicate_carries_the_position_of_the_first_write(model, serve, call):
    _, client = await serve()
    first = await client.post(f"/{call}/x?key=k")
    head = await model.write(2)
    again = await client.post(f"/{call}/x?key=k")
    assert again.headers[HEADER] == first.headers[HEADER] == first.json()
    assert await model.log.head() == head


async def test_concurrent_requests_each_carry_their_own_position(serve):
    """Their commits share batches, and those on one aggregate share a queue."""
    _, client = await serve()
    paths = [f"/{call}/{id}" for call in ("execute", "atomically") for id in [*range(20), 0, 0]]
    responses = await asyncio.gather(
        *(client.post(path) for path in [*paths, "/sync/1", "/async/1"]),
        *(client.get("/async") for _ in range(20)),
    )
    tokens = [response.headers.get(HEADER) for response in responses]
    assert tokens[:-20] == [response.json() for response in responses[:-20]]
    assert len(set(tokens[:-20])) == len(paths) + 2 and tokens[-20:] == [None] * 20


async def test_a_model_that_is_behind_gives_503_and_does_not_say_why(serve):
    view, client = await serve(Poison(1), timeout=0.02)
    token = (await client.post("/async/1")).headers[HEADER]
    await in_state(view, "failing")
    get, head = [
        await client.request(m, "/async", headers={HEADER: token}) for m in ("GET", "HEAD")
    ]
    for response in (get, head):
        assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
        assert response.headers["Content-Type"] == "application/problem+json"
        assert response.headers["Cache-Control"] == "no-store"
    assert get.json()["status"] == 503 and "Boom" not in get.text


@on("memory", "kv", "sqlite")
async def test_a_token_far_in_the_future_costs_the_timeout_and_nothing_else(model, serve):
    _, client = await serve(timeout=0.05)
    token = at(await model.write(1), 2**63 - 1)
    async with asyncio.timeout(4):  # less than the log's timeout
        responses = await asyncio.gather(
            *(client.get("/async", headers={HEADER: token}) for _ in range(30))
        )
    assert {response.status_code for response in responses} == {503}
    await until(lambda: "natsoc watch" not in {task.get_name() for task in asyncio.all_tasks()})
    assert (await client.post("/async/2")).status_code == 200


async def test_a_bad_or_foreign_token_gives_400(model, serve):
    _, client = await serve()
    good = await model.write(1)
    for token in [
        "17",
        str(good)[:-1],
        f"{good} {good}",
        f"{good},x",
        "x" * 60_000,
        b"\xff\xfe",
        "00000001-0000000000000001-00000000",
        at(good, 2**63),
        at(good, incarnation="0badc0de"),
        f"{good},{at(good, 0, '0badc0de')}",
    ]:
        response = await client.get("/async", headers={HEADER: token})
        assert response.status_code == 400, token
        assert "position" in response.json()["detail"] and len(response.content) < 500


async def test_of_several_tokens_the_greatest_counts_and_an_empty_one_is_none(model, serve):
    view, client = await serve(Poison(2), timeout=0)
    shown = await model.write(1)
    await view.wait(shown, PATIENCE)
    shown = str(shown)
    stuck = str(await model.write(2))
    for values, status in [
        ([""], 200),
        ([shown, shown], 200),
        ([stuck, shown], 503),
        ([f"{shown}, {stuck}"], 503),
    ]:
        response = await client.get("/async", headers=[(HEADER, value) for value in values])
        assert response.status_code == status, values


@pytest.mark.parametrize("method", ["POST", "PUT", "DELETE", "OPTIONS"])
async def test_other_methods_neither_wait_nor_look_at_the_token(model, serve, method):
    _, client = await serve(Poison(1), timeout=0)
    for token in (str(await model.write(1)), "nonsense"):
        assert (await client.request(method, "/async", headers={HEADER: token})).json() == []


@on("sqlite")
async def test_a_service_that_only_reads_the_model_waits_for_it_too(model):
    await model.running()
    client = client_of(ReadYourWrites(service(model), model.projection(), timeout=PATIENCE))
    token = (await client.post("/async/1")).headers[HEADER]
    assert (await client.get("/async", headers={HEADER: token})).json() == [1]


async def test_a_log_that_is_not_connected_gives_503(model):
    view = model.projection(log=Log(model.log.stream))
    client = client_of(ReadYourWrites(service(model), view))
    response = await client.get("/async", headers={HEADER: str(await model.write(1))})
    assert response.status_code == 503 and response.headers["Retry-After"]


async def test_one_middleware_inside_another_hides_no_write_from_it(model):
    view = await model.running()
    seen_inside = []
    inner = ReadYourWrites(service(model), view)

    async def between(scope, receive, send):
        async def take_the_header(message):
            seen_inside.extend(v.decode() for n, v in message.pop("headers", ()) if b"natsoc" in n)
            await send(message)

        await inner(scope, receive, take_the_header)

    response = await client_of(ReadYourWrites(between, view)).post("/async/1")
    assert seen_inside == [response.json()] == [response.headers.get(HEADER)]


async def test_every_projection_of_every_stream_is_waited_for(model, url, nc):
    async with Log(f"{model.log.stream}_2", subjects=["second.>"]).connect(url) as second:
        try:
            poison = Poison(1)
            app = FastAPI()
            views = [await model.running(), await model.running(poison)]
            views.append(await model.running(log=second))

            @app.post("/")
            async def write_to_both(response: Response):
                response.headers[HEADER] = "the application's own"
                here = await model.write(1)
                return [str(here), str(await second.publish("second.x", b"", expect=None))]

            hasty, patient = (
                client_of(ReadYourWrites(app, *views, timeout=t)) for t in (0, PATIENCE)
            )
            written = await hasty.post("/")
            token = {HEADER: written.headers[HEADER]}
            assert token[HEADER].split(",") == written.json()
            await views[0].caught_up(PATIENCE)
            await views[2].caught_up(PATIENCE)
            assert (await hasty.get("/openapi.json", headers=token)).status_code == 503
            poison.at.clear()
            assert (await patient.get("/openapi.json", headers=token)).status_code == 200
            await model.close()
        finally:
            await api(nc, f"STREAM.DELETE.{second.stream}")


async def test_under_uvicorn_the_lifespan_runs_and_a_stream_is_not_held_back(model):
    view = model.projection()
    more = asyncio.Event()
    phases = []

    @asynccontextmanager
    async def lifespan(_):
        async with anyio.create_task_group() as tasks:
            await tasks.start(view.run)
            phases.append("up")
            yield
            await view.stop()
        phases.append("down")

    app = service(model, lifespan=lifespan)
    app.add_middleware(ReadYourWrites, view, timeout=PATIENCE)

    @app.middleware("http")
    async def in_a_task_of_its_own(request, call_next):
        return await call_next(request)

    @app.get("/feed")
    async def feed():
        async def lines():
            yield f"{await model.shown()}\n"
            await more.wait()
            yield "end\n"

        return StreamingResponse(lines())

    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="on", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        serving = asyncio.create_task(server.serve([listener]))
        try:
            async with httpx.AsyncClient(
                base_url=address, trust_env=False, timeout=PATIENCE
            ) as client:
                token = (await client.post("/sync/1")).headers[HEADER]
                assert Position.parse(token).sequence == 1
                assert HEADER not in (await client.get("/async")).headers  # on the same connection
                async with client.stream("GET", "/feed", headers={HEADER: token}) as response:
                    lines = response.aiter_lines()
                    assert await anext(lines) == "[1]"
                    more.set()
                    assert [line async for line in lines] == ["end"]
                refused = await client.head("/async", headers={HEADER: "x"})
                assert (refused.status_code, refused.content) == (400, b"")
        finally:
            more.set()
            server.should_exit = True
            await serving
    assert phases == ["up", "down"]


async def test_a_websocket_passes_through_untouched(model):
    calls = []

    async def app(*arguments):
        calls.append(arguments)

    arguments = ({"type": "websocket", "headers": [(b"natsoc-position", b"x")]}, object(), object())
    await ReadYourWrites(app, model.projection())(*arguments)
    assert calls == [arguments]


def test_bad_arguments_are_refused():
    async def handle(event, target):
        pass

    view = Projection("view", [EventStore(Log("ONE"), "test", Counted)], handle)
    for arguments in [(FastAPI(),), (view,), (FastAPI(), [view]), (view, view), (None, view)]:
        with pytest.raises(InvalidInput, match="an application, then one or more projections"):
            ReadYourWrites(*arguments)
    with pytest.raises(InvalidInput, match="timeout"):
        ReadYourWrites(FastAPI(), view, timeout=None)


async def test_a_write_to_a_log_that_no_projection_reads_gives_its_token_too(model, serve, nc, url):
    async def app(scope, receive, send):
        if scope["method"] == "POST":
            written.append(await log.publish("unread.a", b"", expect=None))
        await Response()(scope, receive, send)

    name = f"{model.log.stream}_UNREAD"
    written = []
    view = await model.running()
    async with Log(name, subjects=["unread.>"]).connect(url) as log:
        client = client_of(ReadYourWrites(app, view, timeout=PATIENCE))
        token = (await client.post("/")).headers[HEADER]
    await api(nc, f"STREAM.DELETE.{name}")
    assert token == str(written[0])
    unknown = "00000001-0000000000000001-00000000"
    for tokens in (token, f"{unknown},{await model.write(1)}"):
        assert (await client.get("/", headers={HEADER: tokens})).status_code == 200
