from tests.domain.conftest import accounts, log, proxy, replicas, site, store, urls  # noqa: F401
from tests.projections.conftest import (  # noqa: F401
    database,
    kind,
    model,
    natsoc_subjects,
    nc,
    no_retries,
    proxied,
    quick_retries,
    url,
)
