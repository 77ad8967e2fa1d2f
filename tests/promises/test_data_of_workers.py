"""Parked events, timers and keys, which every release but the first stores."""

import json
import sys
from pathlib import Path

import anyio
import pytest

from natsoc.testing import Server
from tests.promises.support import RELEASED, ROOT, importing_from


async def office(tree, url, step):
    command = [sys.executable, Path(__file__).with_name("office.py"), url, step]
    done = await anyio.run_process(command, env=importing_from(tree), check=False)
    assert done.returncode == 0, done.stderr.decode()
    found = json.loads(done.stdout)
    assert Path(found.pop("package")).is_relative_to(tree)
    return found


@pytest.mark.parametrize("commit", RELEASED[1:])
@pytest.mark.parametrize("order", [1, -1], ids=["the release first", "today's first"])
async def test_each_goes_on_from_the_others_parked_events_timers_and_keys(release, order):
    writer, reader = [release, ROOT][::order]
    async with Server() as server:
        await office(writer, server.url, "store")
        found = await office(reader, server.url, "open")
    assert found == {"names": ["Ann", ""], "greeted": ["ann"], "indexed": 3, "fired": 1}
