"""The two promises, held against each release's tree from git. `make test-promises` runs these."""

import pytest

from tests.promises.support import RELEASED, unpack


@pytest.fixture(params=RELEASED)
def release(request, tmp_path):
    """A folder with the release's files."""
    return unpack(request.param, tmp_path / "release")
