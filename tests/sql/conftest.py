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
