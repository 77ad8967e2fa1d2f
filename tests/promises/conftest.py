"""The two promises, held against each release's tree from git. `make test-promises` runs these."""

import pytest

from tests.promises.support import RELEASED, unpack


@pytest.fixture(params=RELEASED)
def commit(request):
    return request.param


@pytest.fixture
def release(commit, tmp_path):
    """A folder with the release's files."""
    return unpack(commit, tmp_path / "release")
