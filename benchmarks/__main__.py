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
from benchmarks.calls import calls
from benchmarks.catch_up import catch_up
from benchmarks.commands import commands, replicated, singles
from benchmarks.contention import contention
from benchmarks.derived import derived
from benchmarks.idle import idle
from benchmarks.in_memory import in_memory
from benchmarks.ingest import ingest
from benchmarks.keys import cold_keys, key_memory, keyed_calls
from benchmarks.load import load, scale
from benchmarks.memory import memory, stuck
from benchmarks.overload import overload
from benchmarks.parallel import parallel
from benchmarks.privacy import marked_commands, marked_projections
from benchmarks.publish import publish
from benchmarks.purging import purging, purging_beside_commands
from benchmarks.race import Result
from benchmarks.read_models import by_hand, read_models
from benchmarks.replay import filtered, replay
from benchmarks.sagas import sagas
from benchmarks.setting import TINY, Setting, Sizes
from benchmarks.states import states
from benchmarks.tears import tears
from benchmarks.tenants import many_tenants
from benchmarks.timers import pending, timers
from benchmarks.unique import unique_values
from benchmarks.versus_postgres import postgres
from benchmarks.wait import wait
from benchmarks.workers import contested, created, stale, uncached
from natsoc.testing import Server

Benchmark = Callable[[Setting], AsyncIterator[Result]]

# Those that need the large stream come last, so that it weighs on no other.
WRITES: list[Benchmark] = [
    contested,
    stale,
    created,
    uncached,
    postgres,
    commands,
    replicated,
    singles,
    states,
    contention,
    overload,
    publish,
    ingest,
]
READS: list[Benchmark] = [wait, replay, filtered, catch_up, load, scale, memory]
GROUPS: dict[str, list[Benchmark]] = {
    "core": WRITES + READS,
    "projections": [in_memory, parallel, read_models, by_hand, derived, idle, stuck],
    "workflows": [timers, pending, sagas],
    "privacy": [marked_commands, marked_projections],
    "tenants": [many_tenants, unique_values],
    "stored-data": [tears, purging_beside_commands, purging],
    "single-calls": [calls],
    "keys": [keyed_calls, cold_keys, key_memory],
}
"""Each has its own tables in the docs."""
BENCHMARKS = {benchmark.__name__: benchmark for group in GROUPS.values() for benchmark in group}
DOCS = Path(__file__).parent.parent / "docs"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        help=f"groups ({', '.join(GROUPS)}), or some of {', '.join(BENCHMARKS)}; default: all",
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--tiny", action="store_true", help="only show that they still run")
    mode.add_argument("--save", action="store_true", help="rewrite the docs' tables and chart")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(BENCHMARKS) - set(GROUPS):
        parser.error(f"no benchmark is named {', '.join(unknown)}; see --help")
    groups = {name: GROUPS[name] for name in arguments.names or GROUPS if name in GROUPS}
    if chosen := [BENCHMARKS[name] for name in arguments.names if name in BENCHMARKS]:
        groups[""] = chosen
    if arguments.save and chosen:
        parser.error(f"--save needs whole groups: {', '.join(GROUPS)}")
    with tempfile.TemporaryDirectory(prefix="natsoc-bench-") as name:
        folder = Path(name).resolve()
        if not arguments.tiny and report.file_system(folder) in ("tmpfs", "ramfs"):
            parser.error(f"{folder.parent} is in memory; set TMPDIR to a folder on a disk")
        sizes = TINY if arguments.tiny else Sizes()
        for group, benchmarks in groups.items():
            results, version = asyncio.run(run(benchmarks, folder, sizes))
            text = f"{report.tables(results)}\n\n{report.machine(folder, version, results)}"
            print(text)
            if arguments.save:
                save(group, text)
            if group == "core":
                chart.draw(results, (DOCS if arguments.save else folder) / "performance.svg")


async def run(benchmarks: list[Benchmark], folder: Path, sizes: Sizes) -> tuple[list[Result], str]:
    results = []
    async with Server(store=folder / "store") as server, AsyncExitStack() as resources:
        setting = Setting(server.url, folder, sizes, resources)
        for benchmark in benchmarks:
            print(f"running {benchmark.__name__}", file=sys.stderr)
            async for result in benchmark(setting):
                print(report.progress(result), file=sys.stderr)
                results.append(result)
    return results, server.version


def save(group: str, text: str) -> None:
    page = DOCS / "performance.md"
    between = re.compile(rf"(?<=<!-- {group} -->\n).*(?=\n<!-- end of {group} -->)", re.DOTALL)
    page.write_text(between.sub(lambda _: text, page.read_text()))


main()
