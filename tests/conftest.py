import gc
import os
import signal
import time

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from natsoc._domain.personal.keys import master_check
from natsoc._pytest_plugin import _run
from natsoc._wire import absence, consumer, look
from tests.support import keep_folder

# A shell starts background jobs with Ctrl-C ignored, which the tests' children would inherit.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

# Seeded, so that a run can be repeated; no deadline, since the machine may be busy.
settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")


def pytest_collection_finish():
    """Keep the loaded suite out of garbage collections.

    Walking it stops the event loop for up to two seconds on a busy machine. That is enough for
    writes under way to miss their deadlines, in whichever test is running.
    """
    # Hypothesis checks at its first use what refers to its generator, and sees nothing frozen.
    given(st.none())(lambda _: None)()
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def natsoc_url(natsoc_url):
    if not os.environ.get("NATS_URL"):  # Leave nothing on a server that outlives the run.
        _run(keep_folder(natsoc_url))
    return natsoc_url


@pytest.fixture(scope="session")
def natsoc_cluster(natsoc_cluster):
    _run(keep_folder(natsoc_cluster.url, replicas=3))
    return natsoc_cluster


@pytest.fixture(autouse=True)
def steady_traffic(monkeypatch):
    """No request depends on how much time has passed, so a test can count or drop them.

    The tests of those requests override this, and other processes never have it.
    """
    monkeypatch.setattr(look, "TRUST_SECONDS", 3600)
    monkeypatch.setattr(master_check, "TRUST_SECONDS", 3600)
    monkeypatch.setattr(absence, "RECENT_SECONDS", 3600)


@pytest.fixture
def pass_time(monkeypatch):
    """Makes every look older, by a share of the time for which one is trusted."""
    passed = 0.0

    def pass_time(share=1.0):
        nonlocal passed
        passed += share * look.TRUST_SECONDS

    monkeypatch.setattr(look, "monotonic", lambda: time.monotonic() + passed)
    return pass_time


@pytest.fixture
def lasting_consumers(monkeypatch):
    """The server removes no unused consumer, so one that goes was deleted by natsoc."""
    monkeypatch.setattr(consumer, "_ABANDONED_SECONDS", 3600)
