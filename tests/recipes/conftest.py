"""The pages name their streams, so each test has servers of its own."""

import asyncio
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from natsoc.testing import Cluster, FaultProxy, Server
from tests.support import PATIENCE, client


@pytest.fixture(params=[1, 3], ids=["R1", "R3"])
def replicas(request):
    return request.param


@pytest.fixture
async def servers(replicas):
    async with Server() if replicas == 1 else Cluster(replicas) as servers:
        yield servers


@pytest.fixture
async def nc(servers):
    async with client(servers.url) as nc:
        yield nc


@pytest.fixture
def js(nc):
    return nc.jetstream(timeout=PATIENCE)


@pytest.fixture
async def proxy(servers):
    async with FaultProxy(servers.url) as proxy:
        yield proxy


@pytest.fixture
async def start(proxy):
    """Runs a function of a page in a process of its own, behind the proxy."""
    started = []

    async def start(page, function):
        command = sys.executable, "-m", "tests.recipes.page", page, function, proxy.url
        started.append(
            await asyncio.create_subprocess_exec(*command, cwd=Path(__file__).parents[2])
        )
        return started[-1]

    yield start
    for process in started:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()
