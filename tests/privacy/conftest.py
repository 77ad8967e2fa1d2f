import pytest

from tests.domain.conftest import proxy, replicas, site, urls  # noqa: F401
from tests.privacy.support import MASTER_KEY, SUBJECTS, Shop
from tests.support import PATIENCE


@pytest.fixture
def open_shop(site):  # noqa: F811
    """Each call stands for another process."""

    async def open(url=None, masters=(MASTER_KEY,), timeout=PATIENCE):
        return Shop(await site.log(url, subjects=SUBJECTS, timeout=timeout), masters)

    return open


@pytest.fixture
async def shop(open_shop):
    return await open_shop()


@pytest.fixture
async def other(shop, open_shop):
    return await open_shop()
