import shutil
import tempfile
from pathlib import Path

import pytest

from tests.faults import evidence, harness
from tests.faults.history import History


@pytest.fixture
def folder(request):
    """Where a run keeps its history. It is removed unless the test fails."""
    path, failures = Path(tempfile.mkdtemp(prefix="natsoc-faults-")), request.session.testsfailed
    yield path
    if request.session.testsfailed == failures:
        shutil.rmtree(path)


@pytest.fixture
def run(folder):
    async def run(settings, schedule) -> History:
        print(f"seed {settings.seed}, history in {folder}")
        await harness.run(settings, folder, schedule)
        return History(evidence.load(folder))

    return run
