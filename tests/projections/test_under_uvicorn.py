"""`natsoc.running` as the lifespan of a service with several worker processes."""

import asyncio
import os
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from natsoc import KvCheckpoint
from natsoc._projections.live import survey
from tests.projections.support import on
from tests.support import PATIENCE, api, soon, until

pytestmark = [pytest.mark.natsoc(timeout=PATIENCE), pytest.mark.long]
WORKERS = 3


@on("kv")
async def test_a_lost_projection_a_reset_from_outside_and_sigterm(model, nc, url, tmp_path):
    def lines(name):
        path = tmp_path / name
        return [int(line) for line in path.read_text().split()] if path.exists() else []

    async def all_are(name, *states):
        reports = await survey(model.log._connected(), 0.2)
        return sorted(report.state for report in reports if report.name == name) == sorted(states)

    async def ignore(_):
        pass

    checkpoint = KvCheckpoint(lease=3600)
    outside = model.projection(name="strict", checkpoint=checkpoint, start="now", clear=ignore)
    await outside.reset()
    await model.write(1, 2)
    await api(nc, f"STREAM.MSG.DELETE.{model.log.stream}", {"seq": 1})

    settings = {"SERVICE_FOLDER": str(tmp_path), "SERVICE_STREAM": model.log.stream}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "uvicorn", "tests.projections.service:app"),
            *("--workers", str(WORKERS), "--fd", str(listener.fileno())),
            *("--timeout-worker-healthcheck", str(2 * PATIENCE)),
            cwd=Path(__file__).parents[2],
            env=os.environ | settings | {"SERVICE_NATS": url},
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
    try:
        async with httpx.AsyncClient(base_url=address, trust_env=False, timeout=PATIENCE) as client:
            await until(lambda: len(lines("started")) == WORKERS, 2 * PATIENCE)
            await until(lambda: all_are("strict", *["lost"] * WORKERS))
            assert (await client.post("/3")).json() == ["strict"]
            await until(lambda: lines("tolerant") == [2, 3])

            await outside.reset()
            await until(lambda: all_are("strict", "working", *["standby"] * (WORKERS - 1)))
            assert (await client.post("/4")).json() == []
            await until(lambda: lines("strict") == [4])

            await client.post("/99")
        await until(lambda: lines("strict in hand") and lines("tolerant in hand"))
        server.send_signal(signal.SIGTERM)
        await until(
            lambda: {*lines("strict in hand"), *lines("tolerant in hand")} <= {*lines("stopping")}
        )
        (tmp_path / "release").touch()
        await soon(server.wait())
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        await server.wait()
    assert sorted(lines("stopped")) == sorted(lines("started"))
    assert (lines("strict"), lines("tolerant")) == ([4, 99], [2, 3, 4, 99])
    await model.start(outside)
    assert (await outside.status()).state == "working", "the lease was not handed over"
