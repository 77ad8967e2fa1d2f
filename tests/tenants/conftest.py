import pytest

from tests.domain.conftest import proxy, replicas, site, urls  # noqa: F401
from tests.projections.conftest import database, no_retries  # noqa: F401
from tests.stored.conftest import kind, natsoc, purge  # noqa: F401
from tests.tenants.support import SUBJECTS, Service


@pytest.fixture
def open_service(site):  # noqa: F811
    """Each call stands for another process."""

    async def open(url=None, stream=None, **options):
        return Service(await site.log(url, stream, subjects=SUBJECTS), **options)

    return open


@pytest.fixture
async def service(open_service):
    return await open_service()
