"""The installed command as a process: pipes, terminals, signals and exit statuses."""

import asyncio
import json
import os
import pty
import signal
import sys
from contextlib import suppress

import anyio
import pytest

from natsoc.testing import FaultProxy
from tests.cli.support import FIXTURE, finish, flood, process


async def on_a_terminal(url, *arguments):
    def drain():
        shown = b""
        with suppress(OSError), open(ours, "rb", 0) as terminal:
            while more := terminal.read(65536):
                shown += more
        return shown.decode()

    ours, theirs = pty.openpty()
    env = {"TERM": "xterm", "COLUMNS": "100"}
    async with process(url, *arguments, env=env, stdout=theirs, stderr=theirs) as child:
        os.close(theirs)
        shown = await asyncio.to_thread(drain)
        assert await child.wait() == 0, shown
    return shown


async def test_without_the_extra_it_says_how_to_install_it():
    program = "import sys; sys.modules['typer'] = None; from natsoc._cli import main; main()"
    done = await anyio.run_process([sys.executable, "-c", program], check=False)
    assert done.returncode == 1 and done.stderr.count(b"\n") == 1
    assert b"pip install 'natsoc[cli]'" in done.stderr


async def test_help_and_version_need_no_server(natsoc, monkeypatch):
    monkeypatch.delenv("NATS_URL")
    assert "projections" in (await natsoc()).ok()
    assert (await natsoc("--version")).ok().startswith("natsoc ")
    assert "fly" in (await natsoc("fly")).failure(2)


async def test_an_unreachable_server_is_one_line(natsoc_url):
    async with FaultProxy(natsoc_url) as proxy:
        proxy.refuse()
        async with process(proxy.url, "check", "ORDERS", "--timeout", 0.3) as child:
            assert "cannot connect" in (await finish(child)).failure()


@pytest.mark.parametrize(("count", "options"), [(2000, []), (1, ["--follow"])])
async def test_reading_ends_quietly_when_the_pipe_closes(natsoc_url, natsoc_log, count, options):
    await flood(natsoc_log, count)
    ours, theirs = os.pipe()
    async with process(natsoc_url, "read", natsoc_log.stream, *options, stdout=theirs) as child:
        os.close(theirs)
        with open(ours) as pipe:
            assert (await asyncio.to_thread(pipe.readline)).startswith("COMMIT")
        (await finish(child)).ok()


async def test_follow_writes_each_line_at_once_until_ctrl_c(natsoc_url, natsoc_log):
    async with process(natsoc_url, "read", natsoc_log.stream, "--follow", "--json") as child:
        for sequence in (1, 2):
            await natsoc_log.publish("order.1.x", b"", expect=None)
            assert json.loads(await child.stdout.readline())["sequence"] == sequence
        child.send_signal(signal.SIGINT)
        assert await finish(child) == (-signal.SIGINT, "", "")


async def test_a_character_that_the_output_lacks_is_escaped(natsoc_url, filled):
    async with process(
        natsoc_url, "read", filled.stream, env={"PYTHONIOENCODING": "ascii"}
    ) as child:
        assert r"Zo\xeb" in (await finish(child)).ok()


async def test_a_full_disk_is_one_line(natsoc_url, filled):
    with open("/dev/full", "w") as full:
        async with process(natsoc_url, "export", filled.stream, "-", stdout=full) as child:
            assert "No space left" in (await finish(child)).failure()


async def test_import_reads_a_pipe(natsoc_url, natsoc_stream):
    async with process(natsoc_url, "import", natsoc_stream, "-") as child:
        assert "Imported 9" in (await finish(child, FIXTURE.read_bytes())).ok()


async def test_a_terminated_export_leaves_the_good_file_alone(natsoc_url, filled, tmp_path):
    (tmp_path / "f").write_text("good")
    async with FaultProxy(natsoc_url) as proxy:
        reading = proxy.drop_request(b"DIRECT.GET")
        command = ["export", filled.stream, tmp_path / "f", "--force", "--timeout", 60]
        async with process(proxy.url, *command) as child:
            await reading
            child.terminate()
            assert "interrupted" in (await finish(child)).failure(143)
    assert (tmp_path / "f").read_text() == "good" and os.listdir(tmp_path) == ["f"]


async def test_an_interrupted_import_says_how_to_go_on(natsoc, natsoc_url, natsoc_log):
    async with FaultProxy(natsoc_url) as proxy:
        stored = proxy.drop_reply(b'"batch"')
        async with process(
            proxy.url, "import", natsoc_log.stream, FIXTURE, "--timeout", 60
        ) as child:
            await stored
            child.send_signal(signal.SIGINT)
            assert "run the import again" in (await finish(child)).failure(130)
    assert "9 already there" in (await natsoc("import", natsoc_log.stream, FIXTURE)).ok()


async def test_a_terminal_gets_progress_bars_and_lines_that_fit(natsoc_url, natsoc_log, tmp_path):
    stream = natsoc_log.stream
    assert "Importing" in await on_a_terminal(natsoc_url, "import", stream, FIXTURE)
    await natsoc_log.publish("blob.long", b"x" * 500, expect=None)
    exported, table = await asyncio.gather(
        on_a_terminal(natsoc_url, "export", stream, tmp_path / "f"),
        on_a_terminal(natsoc_url, "read", stream),
    )
    assert "Exporting" in exported and "100%" in exported
    assert max(map(len, table.splitlines())) == 100 and table.rstrip().endswith("x...")
