import pytest

from natsoc._wire import tap
from tests.log.support import Site


@pytest.fixture
def _cluster(request):
    # Asked for here, since a fixture with an event loop of its own cannot start inside another's.
    three = request.node.callspec.params.get("site") == "three"
    return request.getfixturevalue("natsoc_cluster") if three else None


@pytest.fixture(params=["hook", "public"])
async def site(request, monkeypatch, natsoc_url, natsoc_stream, _cluster):
    """One node by either receive path, or with `three` a cluster."""
    if request.param == "public":
        monkeypatch.setattr(tap, "can_tap", lambda client: False)
    async with Site(_cluster.url if _cluster else natsoc_url, natsoc_stream, _cluster) as site:
        yield site


@pytest.fixture
async def log(site):
    log = await site.log()
    await site.routed()
    return log


@pytest.fixture
async def proxy(site):
    return await site.proxy()


@pytest.fixture
async def far(site, proxy):
    """A log behind `proxy`, on the same stream as `log`."""
    far = await site.log(proxy.url)
    await site.routed()
    return far
