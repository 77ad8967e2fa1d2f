from tests.domain.conftest import log, proxy, replicas, site, store, urls  # noqa: F401
from tests.domain.removal.conftest import bank, open_bank  # noqa: F401
from tests.domain.tenants.conftest import open_service, service  # noqa: F401
