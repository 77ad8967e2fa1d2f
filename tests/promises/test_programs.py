"""A program written against a release keeps working, but for the breaks in the changelog."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.promises.breaks import accepted_breaks
from tests.promises.support import ROOT, importing_from

RACY = {"fedbae0": ["tests/examples/test_processes.py::test_scarce_stock_stays_right"]}
"""A release's tests that can fail by chance on any natsoc. The next release has sound versions.
The one listed asserts that a kill cuts off a request, but never makes sure that one is under way.
"""


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "tests", ["tests/test_docs.py::test_the_code_of_a_page_runs", "tests/examples"]
)
def test_a_releases_own_programs_pass_on_todays_package(commit, release, tests):
    shutil.rmtree(release / "natsoc")
    (release / "tests" / "conftest.py").unlink()  # It reaches into that release's private modules.
    left_out = [f"--deselect={test}" for test in RACY.get(commit, ())]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-n", "2", *left_out, tests],
        cwd=release,
        env=importing_from(release, ROOT),
        capture_output=True,
        text=True,
    )
    output = done.stdout + done.stderr
    failed = set(re.findall(r"^(?:FAILED|ERROR) (\S+)", done.stdout, re.MULTILINE))
    assert done.returncode == bool(failed) and "skipped" not in done.stdout, output
    assert failed <= accepted_breaks(commit), output
