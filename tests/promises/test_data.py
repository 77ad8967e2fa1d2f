"""A release and today's code share a stream, and each opens what the other stored."""

import asyncio
import json
import sys
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from itertools import product
from pathlib import Path

import anyio
import pytest

from natsoc.testing import Server
from tests.promises.breaks import accepted_breaks
from tests.promises.support import RELEASED, ROOT, importing_from
from tests.support import eventually

KINDS = ["execute", "append", "atomically"]


@asynccontextmanager
async def service(tree, url, stream, replicas=1):
    """A function that calls service.py, in a process that has the natsoc of `tree`."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, Path(__file__).with_name("service.py"), url, stream, str(replicas)),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        env=importing_from(tree),
        limit=2**24,
    )

    async def call(*request):
        process.stdin.write(f"{json.dumps(request)}\n".encode())
        answer = await process.stdout.readline()
        assert answer, f"the service in {tree} has failed"
        return json.loads(answer)

    call.tree = tree
    try:
        assert Path(await call("package")) == tree / "natsoc" / "__init__.py"
        yield call
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.communicate()


@pytest.fixture
def replicas():
    return 1


@pytest.fixture
def urls(request, replicas, natsoc_url):
    return request.getfixturevalue("natsoc_cluster").urls if replicas > 1 else [natsoc_url] * 2


@pytest.fixture
async def both(release, urls, natsoc_stream, replicas):
    async with AsyncExitStack() as stack:
        yield [
            await stack.enter_async_context(service(tree, url, natsoc_stream, replicas))
            for tree, url in zip((release, ROOT), urls, strict=False)
        ]


@pytest.fixture(params=["the release first", "today's first"])
def in_order(request, both):
    return both if request.param == "the release first" else both[::-1]


@pytest.mark.parametrize("replicas", [1, 3])
async def test_both_write_to_one_aggregate_at_once_and_know_each_others_keys(both):
    (old, new), written = both, {}
    for n, (mine, theirs) in enumerate([*product(KINDS, KINDS)] * 8):
        calls = [("write", mine, "a", f"old-{n}"), ("write", theirs, "a", f"new-{n}")]
        results = await asyncio.gather(old(*calls[0]), new(*calls[1]))
        assert not any(result["duplicate"] for result in results)
        written |= zip(calls, results, strict=True)

    for call, first in written.items():
        other = new if call[-1].startswith("old") else old
        assert await other(*call) == first | {"duplicate": True}

    events = await new("read", "a")
    assert events == await old("read", "a")
    assert await new("read", "other") == await old("read", "other")
    assert [event["version"] for event in events] == list(range(1, 2 * len(written) + 1))
    assert all(event["saw"] in (None, event["version"] - 1) for event in events)
    assert [event["by"] for event in events[::2]] == [event["key"] for event in events[1::2]]
    assert {event["by"] for event in events} == {call[-1] for call in written}


async def test_each_uses_the_others_snapshot_and_the_keys_in_it(commit, in_order):
    writer, reader = in_order
    first = await writer("write", "execute", "a", "first")

    async def has_a_snapshot():  # A save gives up quickly, so a busy machine may need another.
        await writer("write", "execute", "a", "second", 4)
        assert await writer("load_cold", "a") == {"count": 4, "folded": 0}

    await eventually(has_a_snapshot)
    await writer("write", "execute", "a", "third")
    lacks_exact = commit == RELEASED[0] and writer.tree != ROOT
    is_ignored = lacks_exact and "snapshots without exact" in accepted_breaks(commit)
    assert await reader("load_cold", "a") == {"count": 6, "folded": 6 if is_ignored else 2}
    assert await reader("write", "execute", "a", "first", 4) == first | {"duplicate": True}
    assert (await reader("load_cold", "a", True))["count"] == 6


@pytest.mark.parametrize("replicas", [1, 3])
async def test_each_knows_the_key_of_the_others_publish(in_order):
    writer, reader = in_order
    first = await writer("publish", "first", 0)
    second = await writer("publish", "second", first)
    for guard in (None, 0, first, second):
        assert await reader("publish", "first", guard) == first


@pytest.mark.parametrize("kind", ["kv", "sql"])
async def test_each_resumes_at_the_others_checkpoint_and_waits_for_its_token(both, kind, tmp_path):
    database = f"sqlite+aiosqlite:///{tmp_path}/model.db" if kind == "sql" else None
    for n in range(3):
        token = (await both[(n + 1) % 2]("write", "execute", "a", f"key-{n}"))["position"]
        assert await both[n % 2]("project", database, token) == [2 * n + 1, 2 * n + 2]


async def command_line(tree, *arguments):
    command = [sys.executable, "-c", "from natsoc._cli import main; main()", *map(str, arguments)]
    done = await anyio.run_process(command, cwd=tree, env=importing_from(tree), check=False)
    assert done.returncode == 0, done.stderr.decode()


async def test_each_imports_the_others_export(in_order, natsoc_url, natsoc_stream, tmp_path):
    (writer, reader), file = in_order, tmp_path / "export.jsonl"
    for kind in KINDS:
        await writer("write", kind, "a", kind)
    await command_line(writer.tree, "export", natsoc_stream, file, "--server", natsoc_url)
    async with Server() as elsewhere:
        await command_line(reader.tree, "import", "COPY", file, "--server", elsewhere.url)
        for tree in (writer.tree, reader.tree):
            async with service(tree, elsewhere.url, "COPY") as copy:
                for id in ("a", "other"):
                    assert await copy("read", id) == await writer("read", id) != []
                for kind in ("execute", "atomically"):
                    assert (await copy("write", kind, "a", kind))["duplicate"]
