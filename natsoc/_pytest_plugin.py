"""Fixtures that give each test a real server and a clean stream.

pytest loads this module wherever natsoc is installed, so everything else is imported on first use.
"""

from __future__ import annotations

import os
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import pytest

if TYPE_CHECKING:
    from collections.abc import AsyncIterator, Coroutine, Iterator
    from contextlib import AbstractAsyncContextManager

    from natsoc import Log
    from natsoc.testing import Cluster

_T = TypeVar("_T")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "natsoc(subjects=, replicas=, config=): arguments for the natsoc_log fixture"
    )


@pytest.fixture(scope="session")
def natsoc_url() -> Iterator[str]:
    """The URL of the session's server: `NATS_URL` if set, else one started for the session."""
    if url := os.environ.get("NATS_URL"):
        yield url
        return
    from natsoc.testing import Server

    with _entered(Server()) as server:
        yield server.url


@pytest.fixture(scope="session")
def natsoc_cluster(_natsoc_cluster_urls: list[str]) -> Iterator[Cluster]:
    """Three nodes shared by the whole session. A test that kills nodes starts its own `Cluster`."""
    from natsoc.testing import Cluster

    with _entered(Cluster(3)) as cluster:
        _natsoc_cluster_urls.append(cluster.url)
        yield cluster
        _natsoc_cluster_urls.remove(cluster.url)


@pytest.fixture
def natsoc_stream(natsoc_url: str, _natsoc_cluster_urls: list[str]) -> Iterator[str]:
    """An unused stream name. The stream is deleted afterwards, also from `natsoc_cluster`."""
    from natsoc.testing._api import delete_stream

    name = f"TEST_{os.urandom(6).hex().upper()}"
    yield name
    for url in (natsoc_url, *_natsoc_cluster_urls):
        _run(delete_stream(url, name))


@pytest.fixture
def natsoc_subjects() -> list[str]:
    """The subjects of `natsoc_log`, unless the `natsoc` marker names them. Override it freely."""
    return ["test.>"]


@pytest.fixture
def natsoc_log(
    request: pytest.FixtureRequest, _natsoc_connection: AbstractAsyncContextManager[Log]
) -> Log:
    """A connected `Log` on a new stream. With `replicas` above 1 it is on `natsoc_cluster`."""
    # A connection works only in the loop that opened it, so follow the test's choice of loop.
    marker = request.node.get_closest_marker("asyncio")
    if marker and _HAS_PYTEST_ASYNCIO:
        runner = marker.kwargs.get("loop_scope") or request.config.getini(
            "asyncio_default_test_loop_scope"
        )
    elif "anyio_backend" in request.fixturenames:
        runner = "anyio"
    else:
        pytest.fail(
            "natsoc_log needs an async test run by pytest-asyncio 1.0+ or by anyio; "
            "install the `testing` extra and mark the test with @pytest.mark.asyncio",
            pytrace=False,
        )
    log: Log = request.getfixturevalue(f"_natsoc_log_{runner}")
    return log


@pytest.fixture(scope="session")
def _natsoc_cluster_urls() -> list[str]:
    return []


@pytest.fixture
def _natsoc_connection(
    request: pytest.FixtureRequest, natsoc_url: str, natsoc_stream: str, natsoc_subjects: list[str]
) -> AbstractAsyncContextManager[Log]:
    from natsoc import Log

    options: dict[str, Any] = {"subjects": natsoc_subjects}
    for marker in reversed(list(request.node.iter_markers("natsoc"))):
        if marker.args:
            pytest.fail("the natsoc marker takes keywords only: subjects=[...]", pytrace=False)
        options.update(marker.kwargs)
    replicated = (options.get("replicas") or 1) > 1
    url = request.getfixturevalue("natsoc_cluster").url if replicated else natsoc_url
    return Log(natsoc_stream, **options).connect(url)


def _log_fixture(decorator: Any) -> Any:
    async def connect(_natsoc_connection: AbstractAsyncContextManager[Log]) -> AsyncIterator[Log]:
        async with _natsoc_connection as log:
            yield log

    return decorator(connect)


_natsoc_log_anyio = _log_fixture(pytest.fixture(name="_natsoc_log_anyio"))

try:
    import pytest_asyncio

    for _scope in ("function", "class", "module", "package", "session"):
        _name = f"_natsoc_log_{_scope}"
        globals()[_name] = _log_fixture(pytest_asyncio.fixture(name=_name, loop_scope=_scope))
except (ImportError, TypeError):  # TypeError: a release from before `loop_scope`
    _HAS_PYTEST_ASYNCIO = False
else:
    _HAS_PYTEST_ASYNCIO = True


@contextmanager
def _entered(manager: AbstractAsyncContextManager[_T]) -> Iterator[_T]:
    value = _run(manager.__aenter__())
    try:
        yield value
    finally:
        _run(manager.__aexit__(None, None, None))


def _run(coroutine: Coroutine[Any, Any, _T]) -> _T:
    """Run in a thread of its own, which leaves this thread's event loop, if any, as it was."""
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, coroutine).result()
