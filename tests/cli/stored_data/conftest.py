from tests.domain.conftest import proxy, replicas, site, urls  # noqa: F401
from tests.domain.removal.conftest import bank, kind, natsoc, open_bank, other, purge  # noqa: F401
from tests.projections.conftest import database, no_retries  # noqa: F401
