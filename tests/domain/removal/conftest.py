import asyncio

import pytest

from natsoc._cli.app import run
from tests.cli.support import Ran
from tests.domain.removal.support import Bank, server_options, until_deleted
from tests.projections.conftest import database, no_retries  # noqa: F401


@pytest.fixture
def kind():
    """The kind of database that the `database` fixture opens."""
    return "sqlite"


@pytest.fixture
def open_bank(site):
    """Each call stands for another process."""

    async def open(url=None, config=None, timeout=30, **options):
        return Bank(await site.log(url, config=config, timeout=timeout), **options)

    return open


@pytest.fixture
async def bank(open_bank):
    return await open_bank()


@pytest.fixture
async def other(bank, open_bank):
    return await open_bank()


@pytest.fixture
def natsoc(site, capsys):
    """Runs a command on the test's stream, in a thread of this process."""

    async def invoke(command, *arguments, url=None, stream=None):
        words = [command, stream or site.stream, *arguments, *server_options(url or site.urls[0])]
        status = await asyncio.to_thread(run, list(map(str, words)))
        if command in ("purge", "repair") and url is None:
            await until_deleted(site)
        return Ran(status, *capsys.readouterr())

    return invoke


@pytest.fixture
def purge(natsoc):
    """Purges every removed aggregate, with hardly any wait for running projections to answer."""

    async def invoke(*arguments, wait="1ms"):
        keep = () if "--to" in arguments else ("--discard",)
        return await natsoc("purge", "--before", "0s", "--wait", wait, *keep, *arguments)

    return invoke
