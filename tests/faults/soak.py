"""The long fault run: `python -m tests.faults.soak`, or `make soak`."""

import argparse
import asyncio
import gc
import random
import shutil
import sys
import tempfile
from pathlib import Path
from time import monotonic

from tests.faults import evidence, harness
from tests.faults.checker import check
from tests.faults.history import History
from tests.faults.nemesis import CHANGES, CLUSTER_FAULTS, SINGLE_FAULTS, storm
from tests.faults.plants import PLANTS
from tests.faults.report import figures, verdict
from tests.faults.settings import Settings


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tests.faults.soak", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=random.randrange(10**6), help="default: a random one")
    add("--commits", type=int, default=100_000, help="run for at least this many (%(default)s)")
    add("--faults", type=int, default=200, help="and at least this many faults (%(default)s)")
    add("--minutes", type=float, default=60, help="fail if that takes longer (%(default)s)")
    add("--replicas", type=int, default=3, choices=(1, 3, 5), help="nodes (%(default)s)")
    add("--clients", type=int, default=3, help="client processes (%(default)s)")
    add("--writers", type=int, default=24, help="writing tasks in each (%(default)s)")
    add("--released", type=int, default=0, help="those that run the release (%(default)s)")
    add("--only", nargs="+", metavar="FAULT", help='the server faults, such as "kill leader"')
    add("--plant", choices=PLANTS, help="a bug to plant in the clients")
    add("--keep", action="store_true", help="keep the history of a run that passes, too")
    add("--check", type=Path, metavar="FOLDER", help="only check a history that was kept")
    options = parser.parse_args(arguments)
    if (
        min(options.commits, options.faults, options.clients, options.writers) < 1
        or not options.minutes > 0
    ):
        parser.error("--commits, --faults, --minutes, --clients and --writers must be above 0")
    if not 0 <= options.released <= options.clients:
        parser.error("--released must be from 0 to --clients")
    known = sorted(set(CLUSTER_FAULTS if options.replicas > 1 else SINGLE_FAULTS))
    if not set(options.only or ()) <= set(known):
        parser.error(f"--only takes some of: {', '.join(map(repr, known))}")
    if options.released and not options.only:  # The release stops a stream that is scaled.
        faults = CLUSTER_FAULTS if options.replicas > 1 else SINGLE_FAULTS
        options.only = [fault for fault in faults if fault not in CHANGES]
    if options.check and not (options.check / "stream-0.jsonl").exists():
        parser.error(f"{options.check} holds no finished run; give the folder that a run printed")
    return options


async def soak(options: argparse.Namespace, folder: Path) -> bool:
    """Whether it reached its size in time."""
    reached = False

    async def schedule(world: harness.World) -> None:
        start = shown = monotonic()

        def enough() -> bool:
            nonlocal reached, shown
            if monotonic() - shown > 30:
                shown = monotonic()
                print(f"{shown - start:5.0f} s: {world.commits:,} commits, {world.faults} faults")
            reached = world.commits >= options.commits and world.faults >= options.faults
            return reached or monotonic() - start > options.minutes * 60

        calm = min(3 * options.commits // options.faults, 1500)
        await storm(world, longest=15, calm=calm, enough=enough, servers=options.only)

    settings = Settings(
        seed=options.seed,
        replicas=options.replicas,
        clients=options.clients,
        writers=options.writers,
        contention=0.3,
        released=options.released,
        plant=options.plant,
    )
    await harness.run(settings, folder, schedule)
    return reached


def main(arguments: list[str] | None = None) -> int:
    options, reached = parse(arguments), True
    folder = options.check or Path(tempfile.mkdtemp(prefix=f"natsoc-soak-{options.seed}-"))
    if not options.check:
        print(f"seed {options.seed}, history in {folder}")
        reached = asyncio.run(soak(options, folder))
    history = History(evidence.load(folder))
    violations = check(history)
    print(figures(history), verdict(history, violations, folder), sep="\n")
    if not reached:
        print(f"The run ended short of {options.commits:,} commits and {options.faults} faults")
    elif not (violations or options.keep or options.check):
        shutil.rmtree(folder)
    return 1 if violations or not reached else 0


if __name__ == "__main__":
    gc.set_threshold(100_000)  # A history is millions of objects, and none of them is garbage.
    sys.stdout.reconfigure(line_buffering=True)
    sys.exit(main())
