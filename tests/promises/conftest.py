"""The two promises, held against each release's tree from git. `make test-promises` runs these."""

import subprocess

import pytest

from tests.promises.support import RELEASED, ROOT


@pytest.fixture(params=RELEASED)
def release(request, tmp_path):
    """A folder with the release's files."""
    archive = subprocess.run(["git", "archive", request.param], cwd=ROOT, capture_output=True)
    assert archive.returncode == 0, f"{archive.stderr.decode()}; try: git fetch --unshallow"
    (folder := tmp_path / "release").mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder
