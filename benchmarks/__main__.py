"""Run the benchmarks on real servers, and print the results as Markdown."""

import argparse
import asyncio
import re
import sys
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack
from pathlib import Path

from benchmarks import chart, report
from benchmarks.catch_up import catch_up
from benchmarks.commands import commands, replicated, singles
from benchmarks.contention import contention
from benchmarks.ingest import ingest
from benchmarks.load import load, scale
from benchmarks.memory import memory
from benchmarks.overload import overload
from benchmarks.parallel import parallel
from benchmarks.publish import publish
from benchmarks.race import Result
from benchmarks.read_models import read_models
from benchmarks.replay import filtered, replay
from benchmarks.setting import TINY, Setting, Sizes
from benchmarks.versus_postgres import postgres
from benchmarks.wait import wait
from natsoc.testing import Server

Benchmark = Callable[[Setting], AsyncIterator[Result]]

# Those that need the large stream come last, so that it weighs on no other.
WRITES: list[Benchmark] = [
    postgres,
    commands,
    replicated,
    singles,
    contention,
    overload,
    publish,
    ingest,
]
READS: list[Benchmark] = [
    wait,
    replay,
    filtered,
    catch_up,
    read_models,
    parallel,
    load,
    scale,
    memory,
]
BENCHMARKS = {benchmark.__name__: benchmark for benchmark in WRITES + READS}
DOCS = Path(__file__).parent.parent / "docs"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(BENCHMARKS)}")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--tiny", action="store_true", help="only show that they still run")
    mode.add_argument("--save", action="store_true", help="rewrite the docs' table and chart")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"no benchmark is named {', '.join(unknown)}; see --help")
    if arguments.save and arguments.names:
        parser.error("--save needs all the benchmarks")
    with tempfile.TemporaryDirectory(prefix="natsoc-bench-") as name:
        folder = Path(name).resolve()
        if not arguments.tiny and report.file_system(folder) in ("tmpfs", "ramfs"):
            parser.error(f"{folder.parent} is in memory; set TMPDIR to a folder on a disk")
        sizes = TINY if arguments.tiny else Sizes()
        results, version = asyncio.run(run(arguments.names or list(BENCHMARKS), folder, sizes))
        text = f"{report.tables(results)}\n\n{report.machine(folder, version)}"
        print(text)
        if arguments.save:
            save(text)
        if not arguments.names:
            chart.draw(results, (DOCS if arguments.save else folder) / "performance.svg")


async def run(names: list[str], folder: Path, sizes: Sizes) -> tuple[list[Result], str]:
    results = []
    async with Server(store=folder / "store") as server, AsyncExitStack() as resources:
        setting = Setting(server.url, folder, sizes, resources)
        for name in names:
            print(f"running {name}", file=sys.stderr)
            async for result in BENCHMARKS[name](setting):
                print(report.row(result), *report.others(result), sep="\n", file=sys.stderr)
                results.append(result)
    return results, server.version


def save(text: str) -> None:
    page = DOCS / "performance.md"
    between = re.compile(r"(?<=<!-- results -->\n).*(?=\n<!-- end of results -->)", re.DOTALL)
    page.write_text(between.sub(lambda _: text, page.read_text()))


main()
