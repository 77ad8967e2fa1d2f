"""The evidence, indexed: what was stored, and what each call was told."""

import json
import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from operator import itemgetter
from zlib import crc32

from tests.faults.evidence import Evidence


@dataclass(slots=True)
class Stored:
    """A message of the final stream or of a purge's file, other than a marker."""

    sequence: int
    subject: str
    body: dict
    version: str | None
    digest: int
    group: str
    is_removal: bool


@dataclass(slots=True)
class Call:
    start: dict
    end: dict
    """For a call that never ended, the outcome is "open" and the time its process's last."""
    written: int
    """The newest position that its process had been told of when it began."""
    steps: list[dict] = field(default_factory=list)
    """When a replay gave a record."""

    @property
    def outcome(self) -> str:
        return self.end["outcome"]

    @property
    def tab(self) -> str | None:
        """The group of the tab that it is about, if any."""
        id = self.start.get("spec", self.start).get("tab")
        return id and f"tab.{id}"

    @property
    def seconds(self) -> float:
        """Its longest wait, less the time for which its process was kept from running."""
        times = [line["at"] - line["lag"] for line in (self.start, *self.steps, self.end)]
        return max(later - earlier for earlier, later in pairwise(times))

    def __str__(self) -> str:
        told = self.end.get("error") or self.end.get("position") or ""
        return f"{self.start['kind']} {self.start['id']} ({self.outcome} {told})".replace(" )", ")")


@dataclass
class Group:
    """One aggregate, pair or cell. Each list but `messages` starts with the empty history."""

    messages: list[Stored] = field(default_factory=list)
    sequences: list[int] = field(default_factory=lambda: [0])
    digests: list[int] = field(default_factory=lambda: [0])
    balances: list[int] = field(default_factory=lambda: [0])

    def add(self, message: Stored) -> None:
        name = f"{message.body['call']}/{message.body['part']}"
        self.messages.append(message)
        self.sequences.append(message.sequence)
        self.digests.append(crc32(name.encode(), self.digests[-1]))
        self.balances.append(self.balances[-1] + message.body.get("amount", 0))

    def count_at(self, sequence: int) -> int:
        return bisect_right(self.sequences, sequence) - 1


def group_of(subject: str) -> str:
    """For a filter too: the workload's filters each match one whole group."""
    has_tenant = subject.startswith(("wallet.", "member."))
    return ".".join(subject.split(".")[: 3 if has_tenant else 2])


class History:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.left = max(evidence.copies, key=len)
        """The final stream, with its gaps."""
        self.purged = _purged(evidence, self.left)
        """By sequence, the messages that are only in a purge's file."""
        self.stream = self.left
        """The stream as if nothing had been purged, so that the rules hold for those too."""
        if self.purged:
            self.stream = sorted([*self.left, *self.purged.values()], key=itemgetter("sequence"))
        self.raw = {message["sequence"]: message for message in self.stream}
        self.purges = [line for line in evidence.run if line["type"] == "purge"]
        """Each run of `natsoc purge`."""
        self._purged_from: dict[int, float] = {}
        for purge in self.purges:
            for message in evidence.files.get(purge["file"], ()):
                self._purged_from.setdefault(message["sequence"], purge["start"])
        self.messages = [_stored(m) for m in self.stream if not m["subject"].startswith("_natsoc.")]
        self._commit_at = {
            m["sequence"]: m["commit"].split()[0] for m in self.stream if m["commit"]
        }
        self.groups: dict[str, Group] = defaultdict(Group)
        self.commits: dict[str, list[Stored]] = {}
        """By the call that wrote them."""
        for message in self.messages:
            self.groups[message.group].add(message)
            self.commits.setdefault(message.body["call"], []).append(message)
        self.calls = [call for lines in evidence.journals.values() for call in _calls(lines)]
        self.calls.sort(key=lambda call: call.start["at"])
        self.ops: dict[str, list[Call]] = {}
        """A write, and its repeats under the same key."""
        for call in self.calls:
            if "op" in call.start:
                self.ops.setdefault(call.start["op"], []).append(call)
        self.faults = [line for line in evidence.run if line["type"] == "fault"]
        self._isolations = [
            (fault.get("stale_from", fault["start"]), fault["at"] + 1)
            for fault in self.faults
            if fault["isolates"]
        ]
        self._edits = [
            (fault["start"], fault["at"])
            for fault in self.faults
            if fault.get("name", "").endswith(" stream")
        ]
        self.head = next((line["head"] for line in evidence.run if line["type"] == "quiet"), 0)
        """Where the stream ended once all writers had stopped."""
        acks = sorted((c.end["at"], c.end["position"]) for c in self.calls if c.end.get("position"))
        self._ack_times = [time for time, _ in acks]
        self._acked = list(accumulate((position for _, position in acks), max))

    @property
    def last_acknowledged(self) -> int:
        return self._acked[-1] if self._acked else 0

    def acknowledged_at(self, sequence: int) -> float:
        """When a client was first told of that sequence, or of a later one."""
        index = bisect_right(self._acked, sequence - 1)
        return self._ack_times[index] if index < len(self._acked) else math.inf

    def acknowledged_by(self, time: float) -> int:
        """The newest position that a client had been told of before that time."""
        count = bisect_left(self._ack_times, time)
        return self._acked[count - 1] if count else 0

    def purged_from(self, sequence: int) -> float:
        """The earliest time at which that message can have been deleted."""
        return self._purged_from.get(sequence, math.inf) if sequence in self.purged else math.inf

    def newest_before(self, first: Stored, filter: str) -> int:
        """The last match before a commit. For the whole stream, that may be another's marker."""
        if filter != ">":
            group = self.groups[group_of(filter)]
            return group.sequences[group.count_at(first.sequence - 1)]
        commit = self._commit_at[first.sequence]
        sequence = first.sequence - 1
        while self._commit_at.get(sequence) == commit:
            sequence -= 1
        return sequence

    def groups_of(self, *stores: str) -> dict[str, Group]:
        return {name: g for name, g in self.groups.items() if name.partition(".")[0] in stores}

    def messages_of(self, store: str) -> list[Stored]:
        return [message for message in self.messages if message.group.startswith(f"{store}.")]

    def lines(self, type: str) -> list[dict]:
        journals = self.evidence.journals.values()
        return [line for lines in journals for line in lines if line["type"] == type]

    def has_drained(self, worker: str) -> bool:
        return any(line["worker"] == worker for line in self.lines("drained"))

    @property
    def chained(self) -> set[str]:
        """The calls whose commit follows another on the same account in one batch."""
        return {
            later.body["call"]
            for group in self.groups_of("account").values()
            for earlier, later in pairwise(group.messages)
            if earlier.body["call"] != later.body["call"]
            and (batch := self.raw[later.sequence].get("batch"))
            and batch == self.raw[earlier.sequence].get("batch")
        }

    def met_isolation(self, call: Call) -> bool:
        """Whether a node could give stale answers during the call, or in the second before."""
        return _overlaps(call, self._isolations)

    def met_an_edit(self, call: Call) -> bool:
        """Whether the stream's settings may have been unfit during the call."""
        return _overlaps(call, self._edits)

    def staleness(self, call: Call) -> float:
        """For how long the first message that a view lacks had been acknowledged when it began."""
        view = call.end["view"]
        missed = self.groups[view["group"]].sequences[view["count"] + 1 : view["count"] + 2]
        return max(0, call.start["at"] - self.acknowledged_at(missed[0])) if missed else 0


def _overlaps(call: Call, spans: list[tuple[float, float]]) -> bool:
    began, ended = call.start["at"], call.end["at"]
    return any(start <= ended and began <= end for start, end in spans)


def _purged(evidence: Evidence, left: list[dict]) -> dict[int, dict]:
    """A file numbers its share of a commit anew, so each gets back the place that it had."""
    present = {message["sequence"] for message in left}
    purged = {}
    for messages in evidence.files.values():
        for message in (m for m in messages if m["sequence"] not in present):
            body = _stored(message).body
            stamp = f"{message['commit'].split()[0]} {body['part']} {body['of']}"
            purged[message["sequence"]] = message | {"commit": stamp}
    return purged


def _stored(message: dict) -> Stored:
    subject, data = message["subject"], message["data"]
    digest = crc32((subject + data).encode())
    body, group = json.loads(data), group_of(subject)
    if subject.endswith(".Erased"):  # natsoc's own event names no call.
        body |= {"call": message["commit"].split()[0], "by": "erase", "part": 1, "of": 1}
    if subject.startswith(("member.", "name.")):  # Only `Unique` knows the size of such a commit.
        _, part, of = message["commit"].split()
        body |= json.loads(message["metadata"]) | {"part": int(part), "of": int(of)}
    is_removal = message.get("is_removal", False)
    if is_removal:
        body = json.loads(message["metadata"])
    return Stored(message["sequence"], subject, body, message["version"], digest, group, is_removal)


def _calls(lines: list[dict]) -> list[Call]:
    calls, written = {}, 0
    for line in lines:
        if line["type"] == "call":
            last = {"outcome": "open", "at": lines[-1]["at"], "lag": lines[-1]["lag"]}
            calls[line["id"]] = Call(line, last, written)
        elif line["type"] == "step":
            calls[line["id"]].steps.append(line)
        elif line["type"] == "end":
            calls[line["id"]].end = line
            written = max(written, line.get("position") or 0)
    return list(calls.values())
