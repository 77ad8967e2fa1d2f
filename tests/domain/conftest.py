import nats
import pytest

from natsoc._log.write.tickets import NO_TICKET, Tickets
from tests.domain.support import Site, accounts_on, store_on


@pytest.fixture
def replicas():
    return 1


@pytest.fixture
def urls(request, replicas, natsoc_url):
    return request.getfixturevalue("natsoc_cluster").urls if replicas > 1 else [natsoc_url]


@pytest.fixture
async def site(urls, replicas, natsoc_stream):
    site = Site(urls, natsoc_stream, replicas, await nats.connect(urls[0]))
    async with site.exits:
        site.exits.push_async_callback(site.nc.close)
        for bucket in ("snapshots", "checkpoints", "timers", "keys"):
            stream = f"KV_natsoc-{bucket}-{natsoc_stream}"
            site.exits.push_async_callback(site.api, "STREAM.DELETE", stream=stream, check=False)
        yield site


@pytest.fixture
async def proxy(site):
    return await site.proxy()


@pytest.fixture
async def log(site):
    return await site.log()


@pytest.fixture
def store(log):
    return store_on(log)


@pytest.fixture
def accounts(log):
    return accounts_on(log)


@pytest.fixture
def no_turns(monkeypatch):
    """Nobody yields to a call that has lost. Else a rival that a test awaits inside that call's
    `decide` would wait for a fifth of the timeout, at each attempt."""
    monkeypatch.setattr(Tickets, "first_rival", lambda *_: NO_TICKET)
