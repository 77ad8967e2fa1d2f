"""`make fuzz` runs these for minutes with fresh inputs: it sets FUZZ_EXAMPLES, a count per test."""

import pytest

pytest.register_assert_rewrite("tests.fuzz.support")
