"""A run's folder, as plain data. Like the checker, this uses none of natsoc's code."""

import filecmp
import json
import sqlite3
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from tests.faults.journal import read_lines


@dataclass
class Evidence:
    settings: dict
    run: list[dict]
    """The harness's journal: the faults, and how the run ended."""
    journals: dict[str, list[dict]]
    """One for each life of each client."""
    copies: list[list[dict]]
    """The final stream, as each node has it."""
    applied: list[int] | None = None
    """The sequences that the read model was given, in order."""
    balances: dict[str, int] = field(default_factory=dict)
    stderr: dict[str, str] = field(default_factory=dict)
    files: dict[str, list[dict]] = field(default_factory=dict)
    """The messages in each purge's file, by its name."""


def plain(sequence: int, subject: str, data: str, headers: dict[str, str]) -> dict:
    """What the checker needs of a message."""
    return {
        "sequence": sequence,
        "subject": subject,
        "data": data,
        "commit": headers.get("Natsoc-Commit"),
        "version": headers.get("Natsoc-Version"),
        "guard": headers.get("Nats-Expected-Last-Subject-Sequence-Subject"),
        "batch": headers.get("Nats-Batch-Id"),
        "metadata": headers.get("Natsoc-Metadata"),
        "is_removal": "Natsoc-Removed" in headers,
    }


def _exported(path: Path) -> list[dict]:
    """A file that lacks its closing line cannot be imported, and so keeps nothing."""
    lines = read_lines(path)
    if not lines or not lines[-1].get("natsoc_end"):
        return []
    return [plain(m["sequence"], m["subject"], m["data"], m["headers"]) for m in lines[1:-1]]


def _copies(folder: Path) -> list[list[dict]]:
    """A file that is the same as the first, byte for byte, is not parsed and held again."""
    paths = sorted(folder.glob("stream-*.jsonl"))
    copies = [read_lines(path) for path in paths[:1]]
    for path in paths[1:]:
        is_same = filecmp.cmp(paths[0], path, shallow=False)
        copies.append(copies[0] if is_same else read_lines(path))
    return copies


def load(folder: Path) -> Evidence:
    evidence = Evidence(
        settings=json.loads((folder / "settings.json").read_text()),
        run=read_lines(folder / "run.jsonl"),
        journals={path.stem: read_lines(path) for path in sorted(folder.glob("client-*.jsonl"))},
        copies=_copies(folder),
        stderr={path.stem: path.read_text() for path in folder.glob("*.stderr")},
        files={path.name: _exported(path) for path in folder.glob("purge-*.jsonl")},
    )
    if evidence.settings["projection"]:
        with closing(sqlite3.connect(folder / "model.db")) as db:
            rows = db.execute("SELECT sequence FROM applied ORDER BY rowid")
            evidence.applied = [sequence for (sequence,) in rows]
            evidence.balances = dict(db.execute("SELECT account, balance FROM balances"))
    return evidence
