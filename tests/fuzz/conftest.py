"""`FUZZ_EXAMPLES=20000 pytest tests/fuzz --timeout=0` fuzzes for minutes, with fresh inputs."""

import pytest

pytest.register_assert_rewrite("tests.fuzz.support")
