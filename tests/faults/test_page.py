"""docs/guarantees.md cites only tests and rules that exist."""

import re
from pathlib import Path

from tests.faults.checker import RULES

TESTS = Path(__file__).parents[1]
PAGE = (TESTS.parent / "docs" / "guarantees.md").read_text()


def test_every_test_that_the_page_cites_exists():
    missing, source = [], ""
    cited = re.findall(r"`([\w/]+/test_\w+\.py|test_\w+)`", PAGE)
    for name in cited:
        if name.endswith(".py"):
            source = (TESTS / name).read_text()
        elif f"def {name}(" not in source:
            missing.append(name)
    assert cited and not missing


def test_the_page_cites_every_rule_and_no_other():
    cited = re.findall(r"\w+", " ".join(re.findall(r"^- Rules?: (.*)$", PAGE, re.MULTILINE)))
    assert set(cited) == {rule.__name__ for rule in RULES}
