"""The ratios to hand-written nats-py, as a picture."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.race import BASELINE, Result


def draw(results: Sequence[Result], path: Path) -> None:
    shown = sorted(
        (result for result in results if result.at_least and result.names[1] == BASELINE),
        key=Result.ratio,
    )
    figure = Figure(figsize=(8.5, 1 + 0.38 * len(shown)), layout="constrained")
    axes = figure.subplots()
    ratios = [result.ratio() for result in shown]
    bars = axes.barh(
        [result.work.replace("`", "") for result in shown],
        ratios,
        color=["#1f77b4" if ratio >= 1 else "#999999" for ratio in ratios],
    )
    axes.bar_label(bars, [f"{ratio:.1f}x" for ratio in ratios], padding=6)
    axes.axvline(1, color="black", linewidth=0.8, linestyle=":")
    axes.set_xlabel("natsoc's speed; hand-written nats-py is 1")
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "natsoc"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
