"""Results as Markdown."""

import math
import os
import platform
import re
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import psutil

from benchmarks.race import Result

_SCALES = {"ms": 1000, "MiB": 2**-20, "bytes": 1}
_CLIENTS = ("nats-py", "nats-jetstream-extra", "natsio", "jetstreamext")


def row(result: Result) -> str:
    ours, baseline, *_ = result.names
    ratios = result.ratios(baseline)
    spread = f" ({_number(min(ratios))} to {_number(max(ratios))})" if len(ratios) > 1 else ""
    cells = [
        result.work,
        _cost(result, ours),
        f"{baseline}: {_cost(result, baseline)}",
        f"**{_number(result.ratio())}x**{spread}",
        _target(result),
    ]
    return _line(cells)


def others(result: Result) -> list[str]:
    return [
        _line([result.work, name, _cost(result, name), f"{_number(result.ratio(name))}x"])
        for name in result.names[2:]
    ]


def tables(results: Sequence[Result]) -> str:
    lines = [*_head("work", "natsoc", "baseline", "ratio (range)", "target"), *map(row, results)]
    if rest := [line for result in results for line in others(result)]:
        lines += [
            "",
            *_head("work", "other client, or limit", "its figure", "natsoc's ratio to it"),
            *rest,
        ]
    return "\n".join(lines)


def machine(folder: Path, server: str) -> str:
    cpus = Path("/proc/cpuinfo")
    models = re.findall(r"model name\s*: (.*)", cpus.read_text()) if cpus.exists() else []
    clients = ", ".join(f"{name} {found}" for name in _CLIENTS if (found := _version(name)))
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


def _head(*names: str) -> list[str]:
    return [_line(names), "|" + "---|" * len(names)]


def _line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _cost(result: Result, name: str) -> str:
    cost = result.cost(name)
    if result.unit == "rate":
        return f"{float(f'{1 / cost:.3g}'):,.0f}/s"
    return f"{_number(cost * _SCALES[result.unit])} {result.unit}"


def _target(result: Result) -> str:
    if result.at_least:
        target = f"at least {result.at_least:g}x"
    elif result.at_most and math.isfinite(result.at_most):
        target = f"at most {result.at_most:g}x"
    else:
        return "none"
    return f"{'aim: ' if result.is_aim else ''}{target}{'' if result.met else ', **missed**'}"


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 20 else f"{value:.1f}" if value >= 3 else f"{value:.2f}"
