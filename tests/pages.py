"""The Python code in a page of the docs."""

import re

PYTHON = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
TEST_FILE = re.compile(r"# (test_\w+\.py)\n")


def split(text):
    """A page's program, each line where it is on the page, and its test files."""
    program, files = "", {}
    for block in PYTHON.finditer(text):
        if named := TEST_FILE.match(block[1]):
            files[named[1]] = block[1]
        else:
            gap = text.count("\n", 0, block.start(1)) - program.count("\n")
            program += "\n" * gap + block[1]
    return program, files
