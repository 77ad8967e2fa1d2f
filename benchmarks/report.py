"""Results as Markdown."""

import math
import os
import platform
import re
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import psutil

from benchmarks.race import BASELINE, LIMIT, Result

_SCALES = {"µs": 10**6, "% of a core": 100, "ms": 1000, "MiB": 2**-20, "bytes": 1}
_PEERS = ("nats-jetstream-extra", "natsio", "jetstreamext")


def progress(result: Result) -> str:
    """For the console, which alone shows the target."""
    return _line([*_cells(result), _target(result), *_others(result)])


def tables(results: Sequence[Result]) -> str:
    """For the docs. A ratio reads one way in each table, and a limit is no baseline."""
    compared = [result for result in results if result.names[1] != LIMIT]
    speeds = [_cells(result) for result in compared if not result.at_most]
    costs = [_cells(result) for result in compared if result.at_most]
    alone = [_cells(result)[:2] for result in results if result.names[1] == LIMIT]
    others = [[result.work, "; ".join(_others(result))] for result in results if result.names[2:]]
    parts = {
        ("work", "natsoc", "baseline", "speed ratio"): speeds,
        ("work", "natsoc", "baseline", "cost ratio"): costs,
        ("work", "natsoc"): alone,
        ("work", "other baselines, with natsoc's speed ratio"): others,
    }
    return "\n\n".join(_table(head, rows) for head, rows in parts.items() if rows)


def machine(folder: Path, server: str, results: Sequence[Result]) -> str:
    names = {name for result in results for name in result.names}
    used = [BASELINE, *(peer for peer in _PEERS if peer in names)]
    cpus = Path("/proc/cpuinfo")
    models = re.findall(r"model name\s*: (.*)", cpus.read_text()) if cpus.exists() else []
    clients = ", ".join(f"{name} {found}" for name in used if (found := _version(name)))
    return (
        f"Measured on {os.cpu_count()} cores ({models[0] if models else platform.machine()}), "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()}, "
        f"{file_system(folder)}, with\nPython {platform.python_version()}, nats-server {server}, "
        f"{clients}."
    )


def file_system(folder: Path) -> str:
    mounts = [m for m in psutil.disk_partitions(all=True) if folder.is_relative_to(m.mountpoint)]
    return max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype


def _version(name: str) -> str | None:
    try:
        return version(name)
    except PackageNotFoundError:
        return None


def _cells(result: Result) -> list[str]:
    ours, baseline, *_ = result.names
    ratios = result.ratios(baseline)
    spread = f" ({_number(min(ratios))} to {_number(max(ratios))})" if len(ratios) > 1 else ""
    return [
        result.work,
        _cost(result, ours),
        f"{baseline}: {_cost(result, baseline)}",
        f"**{_number(result.ratio())}x**{spread}",
    ]


def _others(result: Result) -> list[str]:
    return [
        f"{name}: {_cost(result, name)} ({_number(_speed_ratio(result, name))}x)"
        for name in result.names[2:]
    ]


def _speed_ratio(result: Result, name: str) -> float:
    return 1 / result.ratio(name) if result.at_most else result.ratio(name)


def _table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join([_line(head), "|" + "---|" * len(head), *map(_line, rows)])


def _line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _cost(result: Result, name: str) -> str:
    cost = result.cost(name)
    if result.unit == "rate":
        return f"{float(f'{1 / cost:.3g}'):,.0f}/s"
    return f"{_number(cost * _SCALES[result.unit])} {result.unit}".replace(" %", "%")


def _target(result: Result) -> str:
    if result.at_least:
        target = f"at least {result.at_least:g}x"
    elif result.at_most and math.isfinite(result.at_most):
        target = f"at most {result.at_most:g}x"
    else:
        return "no target"
    return f"{'aim: ' if result.is_aim else ''}{target}{'' if result.met else ', **missed**'}"


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 20 else f"{value:.1f}" if value >= 3 else f"{value:.2f}"
