"""The code in the docs runs, and their links lead somewhere.

The Python blocks of a page are one program, with top-level await and a fresh server at NATS_URL.
A block that starts with `# test_name.py` is a file for pytest instead.
"""

import os
import pkgutil
import re
import sys
import sysconfig
from pathlib import Path

import anyio
import pytest

from natsoc.testing import Server
from tests.pages import PYTHON, split

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/*.md")])
FENCED = re.compile(r"^```.*?^```$", re.MULTILINE | re.DOTALL)

RUNNER = """
import ast, asyncio, os, sys

with open("page.py", encoding="utf-8") as file:
    code = compile(file.read(), sys.argv[1], "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
NATS_URL = os.environ["NATS_URL"]
if awaitable := eval(code, globals()):
    asyncio.run(awaitable)
"""


def name_of(page):
    return str(page.relative_to(ROOT))


async def python(folder, *arguments):
    path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])  # for `natsoc`
    async with Server() as server:
        done = await anyio.run_process(
            [sys.executable, *arguments],
            cwd=folder,
            env={**os.environ, "NATS_URL": server.url, "PATH": path},
            check=False,
        )
    assert done.returncode == 0, (done.stdout + done.stderr).decode()


@pytest.mark.parametrize("page", [p for p in PAGES if PYTHON.search(p.read_text())], ids=name_of)
async def test_the_code_of_a_page_runs(page, tmp_path):
    program, files = split(page.read_text())
    for name, text in {"page.py": program, **files}.items():
        (tmp_path / name).write_text(text)
    if program:
        await python(tmp_path, "-c", RUNNER, str(page))
    if files:
        await python(tmp_path, "-m", "pytest", "-q", *files)


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", FENCED.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_links_of_a_page_lead_somewhere(page):
    for link in re.findall(r"\]\(([^):\s]+)\)", FENCED.sub("", page.read_text())):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_names_on_the_architecture_page_are_in_the_files_that_it_links():
    page = ROOT / "docs" / "architecture.md"
    links = re.findall(r"\[`([\w.]+)`\]\((\S+?\.py)\)", page.read_text())
    assert links
    for name, path in links:
        module = ".".join((page.parent / path).resolve().relative_to(ROOT).with_suffix("").parts)
        assert getattr(pkgutil.resolve_name(f"{module}:{name}"), "__module__", module) == module
