"""A run's figures and violations, in words."""

from collections import Counter
from pathlib import Path

from tests.faults.checker import views
from tests.faults.history import History


def _tally(names) -> str:
    counts = Counter(names)
    return f"{counts.total():,}: " + ", ".join(f"{n:,} {name}" for name, n in counts.most_common())


def figures(history: History) -> str:
    evidence, commits = history.evidence, history.commits
    writes = [call for calls in history.ops.values() for call in calls]
    reads = [call for call in history.calls if "op" not in call.start]
    lines = [line for journal in evidence.journals.values() for line in journal]
    ages = [age for call in views(history) if (age := history.staleness(call))]
    batches = Counter(history.stream[m[0].sequence - 1]["batch"] for m in commits.values())
    longest = max((c.seconds for c in history.calls if c.start["kind"] != "connect"), default=0)
    start, end = evidence.run[0], evidence.run[-1]

    def fate(outcome: str) -> str:
        ids = (call.start["id"] for call in writes if call.outcome == outcome)
        return _tally("stored" if id in commits else "absent" for id in ids)

    rows = {
        "seed": evidence.settings["seed"],
        "servers": f"{len(evidence.copies)} of nats-server {start['server']}",
        "seconds": f"{end['at'] - start['at']:.0f}",
        "commits": _tally(c.start["kind"] for c in writes if c.start["id"] in commits),
        "messages": f"{len(history.stream):,}",
        "shared a batch": f"{sum(n for batch, n in batches.items() if batch and n > 1):,}",
        "chained": f"{len(history.chained):,}",
        "faults": _tally(fault["name"] for fault in history.faults),
        "write calls": _tally(call.outcome for call in writes),
        "OutcomeUnknown": fate("OutcomeUnknown"),
        "cancelled": fate("cancelled"),
        "killed in a call": fate("open"),
        "last repeats": _tally(calls[-1].outcome for calls in history.ops.values() if calls[1:]),
        "other calls": _tally(call.outcome for call in reads),
        "views checked": f"{len(views(history)):,}",
        "stale views": f"{len(ages):,}, by at most {max(ages, default=0):.1f} s",
        "followed": f"{sum(line['type'] == 'fed' for line in lines):,}",
        "projected": f"{len(evidence.applied or ()):,}",
        "longest call": f"{longest:.2f} s, with a timeout of {evidence.settings['timeout']:g} s",
    }
    return "\n".join(f"{name:<17}{value}" for name, value in rows.items())


def verdict(history: History, violations: dict[str, list[str]], folder: Path) -> str:
    if not violations:
        return "no violation"
    lines = []
    for rule, found in violations.items():
        lines += [f"VIOLATED {len(found):,} times: {rule}", *(f"    {text}" for text in found[:5])]
    seed = history.evidence.settings["seed"]
    return "\n".join([*lines, f"The seed was {seed}, and the history is kept in {folder}"])
