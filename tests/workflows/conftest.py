import pytest

from natsoc._time import Backoff
from natsoc._workflows import firings
from tests.domain.conftest import proxy, replicas, site, urls  # noqa: F401
from tests.support import PATIENCE
from tests.workflows.support import SUBJECTS, Shop


@pytest.fixture
def open_shop(site):  # noqa: F811
    """Each call stands for another process."""

    async def open(url=None, target=None, timeout=PATIENCE):
        return Shop(await site.log(url, subjects=SUBJECTS, timeout=timeout), target)

    return open


@pytest.fixture
async def shop(open_shop):
    return await open_shop()


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr(firings, "AFTER_FAILURE", Backoff(0.01, 0.05))
