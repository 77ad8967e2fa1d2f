"""Who may call the order service. A remote caller is only an address in the ASGI scope."""

import logging

import pytest
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware

from examples.orders.api.access import key_prefix
from examples.orders.app import create_app
from examples.orders.settings import Settings
from tests.examples.support import TOKEN, bearer, caller, essence, problem, serving

REMOTE = "192.0.2.7"
LOCAL_ONLY = (403, "local-only")
UNAUTHORIZED = (401, "unauthorized")


@pytest.fixture(scope="module")
def local_app():
    """It is never started, since neither a refusal nor the API docs need NATS."""
    return create_app(Settings())


@pytest.fixture(scope="module")
def token_app():
    return create_app(Settings(token=TOKEN))


async def get_docs(app, address="127.0.0.1", headers=None):
    async with caller(app, address) as http:
        return await http.get("/docs", headers=headers)


@pytest.mark.parametrize("address", ["127.0.0.1", "127.8.9.1", "::1", "::ffff:127.0.0.1"])
async def test_without_a_token_a_loopback_caller_is_answered(local_app, address):
    assert (await get_docs(local_app, address)).status_code == 200


@pytest.mark.parametrize(
    "address",
    [REMOTE, "172.17.0.1", "2001:db8::1", f"::ffff:{REMOTE}", "::", "", "localhost", None],
)
async def test_without_a_token_any_other_caller_is_told_the_cure(local_app, address):
    refused = await get_docs(local_app, address, bearer(TOKEN))
    assert problem(refused) == LOCAL_ONLY
    assert "ORDERS_TOKEN" in refused.json()["detail"]


@pytest.mark.parametrize(
    "header",
    ["Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto", "X-Real-IP", "Via"],
)
async def test_a_request_through_a_proxy_on_the_same_host_is_not_local(local_app, header):
    for value in ("127.0.0.1", ""):
        assert problem(await get_docs(local_app, headers={header: value})) == LOCAL_ONLY


async def test_a_request_through_a_proxy_that_speaks_http_1_0_is_not_local(local_app):
    async def proxied(scope, receive, send):
        await local_app(scope | {"http_version": "1.0"}, receive, send)

    assert problem(await get_docs(proxied)) == LOCAL_ONLY


async def test_a_remote_caller_cannot_claim_a_loopback_address(local_app):
    trusting = ProxyHeadersMiddleware(local_app, trusted_hosts="*")
    refused = await get_docs(trusting, REMOTE, {"X-Forwarded-For": "127.0.0.1"})
    assert problem(refused) == LOCAL_ONLY


async def test_only_a_loopback_host_is_local(local_app):
    for host in ("localhost", "LOCALHOST:8000", "127.0.0.1:8000", "[::1]:8000"):
        assert (await get_docs(local_app, headers={"Host": host})).status_code == 200, host
    for host in ("a.example", "localhost.a.example", "127.0.0.1.a.example:80", "0.0.0.0", "[", ""):
        assert problem(await get_docs(local_app, headers={"Host": host})) == LOCAL_ONLY, host


async def test_only_the_services_own_pages_can_send_commands_from_a_browser(shop):
    order = await shop.new_order()
    for origin in ("https://a.example", "null", "http://localhost:3000", ""):
        refused = await shop.post(f"{order}/cancel", headers={"Origin": origin})
        assert problem(refused) == LOCAL_ONLY, origin

    cancelled = await shop.post(f"{order}/cancel", headers={"Origin": "http://localhost"})
    assert cancelled.status_code == 200


async def test_with_a_token_a_caller_from_anywhere_is_answered(token_app):
    proxied = {"Host": "shop.example", "X-Forwarded-For": REMOTE}
    for scheme in ("Bearer ", "bearer  "):
        headers = proxied | {"Authorization": scheme + TOKEN}
        assert (await get_docs(token_app, REMOTE, headers)).status_code == 200


async def test_with_a_token_even_a_local_caller_must_send_exactly_that(token_app):
    wrong = ["", "Bearer", "Bearer ", TOKEN, f"Basic {TOKEN}", f"Bearer {TOKEN[:-1]}"]
    wrong += [f"Bearer {TOKEN}0", f"Bearer {TOKEN.upper()}", "Bearer é".encode(), b"Bearer \xff"]
    for headers in [None, *({"Authorization": value} for value in wrong)]:
        refused = await get_docs(token_app, headers=headers)
        assert problem(refused) == UNAUTHORIZED, headers
        assert refused.headers["WWW-Authenticate"] == "Bearer"
        assert "ORDERS_TOKEN" in refused.json()["detail"]


async def test_an_empty_token_that_skipped_validation_admits_no_empty_bearer():
    app = create_app(Settings().model_copy(update={"token": ""}))
    assert problem(await get_docs(app, REMOTE, {"Authorization": "Bearer "})) == LOCAL_ONLY


@pytest.mark.parametrize(("token", "refusal"), [(None, LOCAL_ONLY), (TOKEN, UNAUTHORIZED)])
async def test_a_stranger_gets_only_health_checks_and_no_figures(settings, token, refusal):
    # If the service looked at this header, it would answer 400.
    position = {"Natsoc-Position": "nonsense"}
    async with (
        serving(settings.model_copy(update={"token": token})) as shop,
        caller(shop.app, REMOTE, position) as stranger,
    ):
        paths = (await shop.read("/openapi.json"))["paths"]
        requests = {(method, path) for path in paths for method in paths[path]}
        requests -= {("get", "/health"), ("get", "/ready")}
        requests |= {("get", "/openapi.json"), ("get", "/health/x"), ("post", "/health")}
        for method, path in requests:
            assert problem(await stranger.request(method, path)) == refusal, path

        assert await stranger.read("/health") == {"alive": True}
        assert await stranger.read("/ready") == {"ready": True, "projections": {}}
        assert "orders" in (await shop.read("/ready"))["projections"]


async def test_a_websocket_is_checked_too(token_app):
    sent = []

    async def send(message):
        sent.append(message)

    await token_app({"type": "websocket", "path": "/health", "headers": []}, None, send)
    assert (sent[0]["type"], sent[0]["status"]) == ("websocket.http.response.start", 401)


async def test_each_token_has_keys_of_its_own_and_is_not_stored(settings, caplog):
    caplog.set_level(logging.INFO)
    answers = []
    for token in (None, TOKEN, "1e" * 32, TOKEN, None):
        async with serving(settings.model_copy(update={"token": token})) as shop:
            await shop.restock(key="k")
            answers.append((await shop.place(key="k")).raise_for_status())
            available = await shop.available()
            stored = [
                f"{r.subject} {r.data} {dict(r.headers)}" async for r in shop.service.log.replay()
            ]

    assert len({answer.json()["id"] for answer in answers}) == 3
    assert essence(answers[3]) == essence(answers[1])
    assert essence(answers[4]) == essence(answers[0])
    assert available == {"lyon": 3 * 8}
    for secret in (TOKEN, key_prefix(TOKEN).strip()):
        assert not any(secret in text for text in [*stored, caplog.text])


def test_the_prefix_of_keys_never_changes():
    """With another prefix, a repeat from before an upgrade would place a second order."""
    assert key_prefix(None) == ""
    assert key_prefix(TOKEN) == "1ec1f253cb450f585b55e8cb56b90ca7 "
