import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.long
def test_mypy_knows_a_users_types_and_reports_their_mistakes():
    # Under --strict, an ignore comment that silences no error is itself an error.
    command = [sys.executable, "-m", "mypy", "--strict"]
    done = subprocess.run(
        [*command, HERE / "user_types.py"], cwd=HERE.parent.parent, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "no issues found in 1 source file" in done.stdout
