import pytest

from tests.domain.removal.conftest import kind, natsoc, purge  # noqa: F401
from tests.domain.tenants.support import SUBJECTS, Service
from tests.projections.conftest import database, no_retries  # noqa: F401


@pytest.fixture
def open_service(site):
    """Each call stands for another process."""

    async def open(url=None, stream=None, **options):
        return Service(await site.log(url, stream, subjects=SUBJECTS), **options)

    return open


@pytest.fixture
async def service(open_service):
    return await open_service()
