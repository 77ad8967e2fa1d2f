"""A recipe's own code, taken from its page. As a program: `page NAME FUNCTION URL`."""

import asyncio
import sys
from pathlib import Path
from types import ModuleType

from tests.pages import split

DOCS = Path(__file__).parents[2] / "docs"


def load(name):
    """All but the page's demonstration. Its lease is short, so that takeovers are quick."""
    text, found, _ = (DOCS / f"{name}.md").read_text().partition("## Try it")
    assert found
    program, _ = split(text.replace("KvCheckpoint()", "KvCheckpoint(lease=0.5)"))
    module = ModuleType(name)
    exec(compile(program, f"{name}.md", "exec"), vars(module))
    return module


if __name__ == "__main__":
    name, function, url = sys.argv[1:]
    asyncio.run(getattr(load(name), function)(url))
