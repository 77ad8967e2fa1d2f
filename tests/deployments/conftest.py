import pytest

pytest.register_assert_rewrite("tests.deployments.support")

from natsoc.testing import Server  # noqa: E402
from tests.support import client  # noqa: E402


@pytest.fixture
async def server():
    async with Server() as server:
        yield server


@pytest.fixture
async def nc(server):
    async with client(server.url) as nc:
        yield nc


@pytest.fixture
def no_fallback(caplog):
    """A feed that cannot have its consumer still works, by polling, and only says so in the log."""
    yield
    assert not [r.getMessage() for r in caplog.get_records("call") if "polling" in r.getMessage()]
