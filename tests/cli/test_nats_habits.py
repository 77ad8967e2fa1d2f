"""What users of the `nats` command expect: contexts, durations, and a token as the user."""

import os
from pathlib import Path

import pytest

from natsoc import Log
from natsoc._cli.shared.durations import parse_duration
from natsoc.testing import FaultProxy, Server
from tests.cli.support import save_context

SECRET = "s3cr3t-word"
ANN = {"user": "ann", "password": SECRET}
CHECK = ["check", "ORDERS"]


@pytest.fixture(autouse=True)
def _no_url(_plain_environment, monkeypatch):
    monkeypatch.delenv("NATS_URL")


@pytest.fixture
async def locked():
    """The URL of a server in the domain `hub` that admits only ann."""
    config = f'authorization {{ user: ann, password: "{SECRET}" }}\njetstream {{ domain: hub }}'
    async with Server(config=config) as server:
        async with Log("ORDERS", subjects=["order.>"]).connect(server.url, **ANN):
            pass
        yield server.url


async def test_a_context_is_selected_or_named_or_a_file(natsoc, locked, monkeypatch, tmp_path):
    file = save_context("good", select=True, url=locked, **ANN)
    (await natsoc(*CHECK)).ok()
    assert "--server" in (await natsoc("--no-context", *CHECK)).failure(2)
    save_context("bad", select=True, url=locked, user="bob", password=SECRET)
    assert SECRET not in (await natsoc(*CHECK)).failure()
    (await natsoc(*CHECK, "--context", file)).ok()
    monkeypatch.setenv("NATS_CONTEXT", "good")
    (await natsoc(*CHECK)).ok()
    monkeypatch.setenv("NATS_CONTEXT", "bad")
    (await natsoc("--context", "good", *CHECK)).ok()
    Path(os.environ["XDG_CONFIG_HOME"]).rename(tmp_path / ".config")
    monkeypatch.delenv("XDG_CONFIG_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    (await natsoc(*CHECK, "--context", "good")).ok()


async def test_options_and_variables_beat_the_context(natsoc, locked, monkeypatch):
    wrong = {"user": "ann", "password": "old", "jetstream_domain": "elsewhere"}
    save_context("old", select=True, url=locked, **wrong)
    monkeypatch.setenv("NATS_PASSWORD", SECRET)
    assert "domain" in (await natsoc(*CHECK, "--timeout", "1s")).failure()
    (await natsoc(*CHECK, "--js-domain", "hub")).ok()


async def test_a_given_login_replaces_the_whole_of_the_contexts(natsoc, locked):
    save_context("other", select=True, url=locked, creds="/gone.creds", nsc="nsc://a/b/c")
    (await natsoc(*CHECK, "--user", "ann", "--password", SECRET)).ok()
    (await natsoc(*CHECK, "--context=other", "-s", locked.replace("//", f"//ann:{SECRET}@"))).ok()


async def test_a_selected_contexts_login_goes_only_to_its_own_servers(natsoc, locked, monkeypatch):
    save_context("mine", select=True, url=f"{locked}, {locked}/", **ANN)
    (await natsoc(*CHECK, "-s", locked.removeprefix("nats://"))).ok()
    async with FaultProxy(locked) as other:  # It would admit that login, if it got it.
        for urls in (other.url, f"{locked},{other.url}"):
            assert "Authorization" in (await natsoc(*CHECK, "-s", urls)).failure()
        monkeypatch.setenv("NATS_URL", other.url)
        assert "Authorization" in (await natsoc(*CHECK)).failure()
        (await natsoc(*CHECK, "--context", "mine")).ok()


async def test_a_selected_context_never_stops_a_command_that_names_its_server(
    natsoc, natsoc_url, natsoc_log, locked
):
    command = ["check", natsoc_log.stream, "-s", natsoc_url]
    save_context("mine", select=True, url=locked, jetstream_domain="hub", socks_proxy="proxy")
    (await natsoc(*command)).ok()
    file = save_context("mine", url=natsoc_url, socks_proxy="proxy")
    ran = await natsoc(*command)
    assert ran.status == 0 and "warning" in ran.err and "socks_proxy" in ran.err
    file.write_text("{")
    (await natsoc(*command)).ok()
    assert "is not a JSON object" in (await natsoc(*CHECK)).failure()
    file.unlink()
    (await natsoc(*command)).ok()
    assert "mine.json: No such file" in (await natsoc(*CHECK)).failure()


@pytest.mark.parametrize(
    "setting",
    [
        {"socks_proxy": SECRET},
        {"nsc": "nsc://a/b/c"},
        {"jetstream_api_prefix": "JS.other"},
        {"user_jwt": SECRET},
        {"windows_cert_store": "user"},
        {"from_a_later_release": True},
        {"creds": f"op://vault/{SECRET}"},
        {"token": "env://TOKEN"},
        {"nkey": SECRET},
        {"ca": ["a"]},
    ],
    ids=lambda setting: next(iter(setting)),
)
async def test_a_setting_that_cannot_be_honoured_is_named(natsoc, natsoc_url, setting):
    save_context("mine", select=True, url=natsoc_url, **setting)
    error = (await natsoc(*CHECK)).failure()
    assert f" {next(iter(setting))}" in error and "context mine" in error and SECRET not in error


async def test_a_contexts_user_is_a_user_even_without_a_password(natsoc):
    async with Server(config="authorization { users: [{ user: ann }] }") as server:
        async with Log("ORDERS", subjects=["order.>"]).connect(server.url, user="ann", password=""):
            pass
        save_context("mine", url=server.url, user="ann")
        (await natsoc(*CHECK, "--context", "mine")).ok()


async def test_a_given_user_without_a_password_is_a_token(natsoc, monkeypatch):
    async with Server(config=f'authorization {{ token: "{SECRET}" }}') as server:
        async with Log("ORDERS", subjects=["order.>"]).connect(server.url, token=SECRET):
            pass
        save_context("mine", url=server.url, token=SECRET)
        (await natsoc(*CHECK, "--context", "mine")).ok()
        monkeypatch.setenv("NATS_URL", server.url)
        monkeypatch.setenv("NATS_USER", SECRET)
        (await natsoc(*CHECK)).ok()
        assert SECRET not in (await natsoc(*CHECK, "--timeout", f"--user={SECRET}")).failure(2)
        assert SECRET not in (await natsoc(*CHECK, "--token", "--user", SECRET)).failure(2)
        monkeypatch.setenv("NATS_USER", "ann")
        (await natsoc(*CHECK, "--token", SECRET)).ok()
        (await natsoc(*CHECK, "-s", server.url.replace("//", f"//{SECRET}@"))).ok()


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("5s", 5), ("1m30s", 90), ("1.5h", 5400), ("250ms", 0.25), (".5s", 0.5), ("2000µs", 0.002)],
)
def test_a_duration_is_read_as_go_reads_it(text, seconds):
    assert parse_duration(text) == pytest.approx(seconds)


async def test_every_length_of_time_can_be_a_duration(natsoc, natsoc_url, filled, monkeypatch):
    monkeypatch.setenv("NATS_URL", natsoc_url)
    assert "within 0.05 s" in (await natsoc("projections", filled.stream, "--wait", "50ms")).ok()
    assert len((await natsoc("read", filled.stream, "--since", "1h30m", "--json")).objects) == 9
    for bad in ("5 s", "5x", "s", "1m30", "-5s"):
        assert "5s or 1m30s" in (await natsoc(*CHECK, f"--timeout={bad}")).failure(2)
    monkeypatch.setenv("NATS_TIMEOUT", "0s")
    assert "must be a positive" in (await natsoc("check", filled.stream)).failure()
    for good in ("1m30s", "7.5"):
        (await natsoc("check", filled.stream, "--timeout", good)).ok()
