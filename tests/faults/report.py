"""A run's figures and violations, in words."""

from collections import Counter
from pathlib import Path

from tests.faults.checker import STEPS, views
from tests.faults.history import History

# What the letters of `office.evolve_notes` stand for.
NOTES = {"r": "readable", "e": "erased", "E": "marks of an erasure", "w": "wrong"}


def _tally(names) -> str:
    counts = Counter(names)
    return f"{counts.total():,}: " + ", ".join(f"{n:,} {name}" for name, n in counts.most_common())


def _end_of(purge: dict) -> str:
    if purge["is_finished"]:
        return "complete" if purge["events"] else "with nothing to do"
    if purge["status"] < 0:
        return f"killed {purge['kill_at']}"
    return "refused for a projection" if "let it catch up" in purge["error"] else "failed"


def figures(history: History) -> str:
    evidence, commits = history.evidence, history.commits
    writes = [call for calls in history.ops.values() for call in calls]
    reads = [call for call in history.calls if "op" not in call.start]
    kinds = {call.start["id"]: call.start["kind"] for call in writes}
    mails, erasures = history.lines("mailed"), [c for c in reads if c.start["kind"] == "erase"]
    ages = [age for call in views(history) if (age := history.staleness(call))]
    batches = Counter(history.raw[m[0].sequence]["batch"] for m in commits.values())
    single = (call for call in history.calls if call.start["kind"] not in STEPS)
    longest = max((call.seconds for call in single), default=0)
    start, end = evidence.run[0], evidence.run[-1]

    in_tenants = [call for call in writes if "tenant" in call.start["spec"]]
    stored_in_tenants = [call.start for call in in_tenants if call.start["id"] in commits]
    keys = Counter(start["key"] for start in stored_in_tenants if start["key"])
    told_owners = (call for call in history.calls if "owner" in call.end)

    def fate(outcome: str) -> str:
        ids = (call.start["id"] for call in writes if call.outcome == outcome)
        return _tally("stored" if id in commits else "absent" for id in ids)

    rows = {
        "seed": evidence.settings["seed"],
        "servers": f"{len(evidence.copies)} of nats-server {start['server']}",
        "seconds": f"{end['at'] - start['at']:.0f}",
        "commits": _tally(kinds.get(id) or m[0].body.get("by") for id, m in commits.items()),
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
        "followed": f"{len(history.lines('fed')):,}",
        "projected": f"{len(evidence.applied or ()):,}",
        "mailed": _tally("after parking" if line["retried"] else "others" for line in mails),
        "mailed again": f"{len(mails) - len({line['sequence'] for line in mails}):,}",
        "erasures": _tally(call.outcome for call in erasures),
        "notes read": _tally(NOTES[key] for call in reads for key in call.end.get("notes", "")),
        "removals": _tally(kinds.get(m.body["call"]) for m in history.messages if m.is_removal),
        "purges": _tally(map(_end_of, history.purges)),
        "purged events": f"{len(history.purged):,}",
        "in tenants": _tally(start["spec"]["tenant"] for start in stored_in_tenants),
        "shared keys": f"{sum(n > 1 for n in keys.values()):,}, each stored in several tenants",
        "audited": f"{len(history.lines('audited')):,}",
        "unique values": _tally(
            event.subject.rpartition(".")[2]
            for event in history.messages_of("name")
            if event.group.startswith("name.v")
        ),
        "owners checked": _tally(call.start["kind"] for call in told_owners),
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
