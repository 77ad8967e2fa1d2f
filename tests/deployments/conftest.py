import pytest

pytest.register_assert_rewrite("tests.deployments.support")

from natsoc.testing import FaultProxy, Server  # noqa: E402
from tests.support import client, keep_folder  # noqa: E402


@pytest.fixture
async def server():
    async with Server() as server:
        await keep_folder(server.url)
        yield server


@pytest.fixture
async def nc(server):
    async with client(server.url) as nc:
        yield nc


@pytest.fixture
async def proxy(server):
    async with FaultProxy(server.url) as proxy:
        yield proxy


@pytest.fixture
def no_fallback(caplog):
    """A feed that cannot have its consumer still works, by polling, and only says so in the log."""
    yield
    assert not [r.getMessage() for r in caplog.get_records("call") if "polling" in r.getMessage()]


@pytest.fixture(params=[1, 3], ids=["one node", "three replicas"])
def place(request, natsoc_url, natsoc_stream):
    """A URL, and the arguments of a log there."""
    url = natsoc_url if request.param == 1 else request.getfixturevalue("natsoc_cluster").url
    return url, {"stream": natsoc_stream, "replicas": request.param}


@pytest.fixture
async def hub():
    async with Server(config="jetstream { domain: hub }", leafnodes=True) as hub:
        yield hub


@pytest.fixture
async def leaf(hub):
    config = f"""jetstream {{ domain: edge }}
        leafnodes {{ remotes: [{{ url: "{hub.leafnode_url}" }}], reconnect: 1 }}"""
    async with Server(config=config) as leaf:
        yield leaf
