"""The checker's rules for the back office. Nothing here comes from natsoc."""

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import datetime
from itertools import accumulate, pairwise

from tests.faults.history import Call, History, Stored

Found = Iterator[str]


def _returned(history: History, kind: str) -> list[Call]:
    return [call for call in history.calls if (call.start["kind"], call.outcome) == (kind, "ok")]


def mail_is_sent_in_order(history: History) -> Found:
    """Every event at least once, after its account's earlier ones, and before a wait returns."""
    began, ended = defaultdict(lambda: math.inf), defaultdict(lambda: math.inf)
    for line in history.lines("mailed"):
        began[line["sequence"]] = min(began[line["sequence"]], line["began"])
        ended[line["sequence"]] = min(ended[line["sequence"]], line["at"])
    for name, group in history.groups_of("account").items():
        for earlier, later in pairwise(group.sequences[1:]):
            if began[later] + 1e-6 < ended[earlier]:  # A line's `at` is rounded.
                yield f"sequence {later} of {name} was mailed before {earlier}"
    sequences = [event.sequence for event in history.messages_of("account")]
    all_sent = [0, *accumulate((ended[sequence] for sequence in sequences), max)]
    for call in _returned(history, "wait for mails"):
        if all_sent[bisect_right(sequences, call.start["until"])] > call.end["at"]:
            yield f"{call} returned with mail up to {call.start['until']} still to send"
    for sequence in sequences if history.has_drained("mails") else ():
        if ended[sequence] == math.inf and sequence <= history.last_acknowledged:
            yield f"sequence {sequence} was never mailed"


def each_step_is_stored_once(history: History) -> Found:
    steps = [m for m in history.messages_of("points") if m.body["by"] == "saga"]
    counts, newest = Counter(step.body["source"] for step in steps), Counter()
    for step in steps:
        if step.body["source"] < newest[step.group]:
            yield f"the step for {step.body['source']} follows that for {newest[step.group]}"
        newest[step.group] = step.body["source"]
    is_drained = history.has_drained("saga")
    for event in history.messages_of("account"):
        most = int(event.body["part"] == 1 and event.body["amount"] > 0)
        least = most if is_drained and event.sequence <= history.last_acknowledged else 0
        if not least <= counts[event.sequence] <= most:
            yield f"sequence {event.sequence} has {counts[event.sequence]} steps, and not {most}"


def deadlines_fire_once(history: History) -> Found:
    """A firing follows directly on a deadline that has come, and none is left at the end."""
    is_drained = history.has_drained("timer")
    for name, group in history.groups_of("ticket").items():
        due = None
        for event in group.messages:
            now = event.body.get("now")
            if now and not (due and datetime.fromisoformat(due) <= datetime.fromisoformat(now)):
                yield f"{name} fired at {now} (sequence {event.sequence}), when due at {due}"
            due = event.body.get("due")
        if due and is_drained and group.sequences[-1] <= history.last_acknowledged:
            yield f"{name} was due at {due}, and never fired"


def _erased_at(events: list[Stored]) -> dict[int, float]:
    """For each note's sequence, the version of its owner's next `Erased` in the aggregate."""
    found, following = {}, {}
    for version, event in reversed(list(enumerate(events, 1))):
        if "secret" in event.body:
            found[event.sequence] = following.get(event.body["owner"], math.inf)
        else:
            following[event.body["owner"]] = version
    return found


def erased_data_is_gone(history: History) -> Found:
    """And all other data is kept. A read may be as stale as any while a node is isolated."""
    erasures: dict[str, list[Call]] = defaultdict(list)
    for call in _returned(history, "erase"):
        erasures[call.start["owner"]].append(call)
    erased_at, gone_at = {}, {}
    for group in history.groups_of("person").values():
        erased_at |= _erased_at(group.messages)
    for note in (m for m in history.messages_of("person") if "secret" in m.body):
        stored = history.acknowledged_at(note.sequence)
        later = [call for call in erasures[note.body["owner"]] if call.start["at"] > stored]
        gone_at[note.sequence] = min((call.end["at"] for call in later), default=math.inf)
        if note.body["secret"]:
            yield f"sequence {note.sequence} has its secret in the clear"
        if later and erased_at[note.sequence] == math.inf:
            yield f"{later[0]} passed over sequence {note.sequence}"
    for call in _returned(history, "notes"):
        notes, events = call.end["notes"], history.groups[call.start["group"]].messages
        if len(notes) > len(events):
            yield f"{call} saw {len(notes)} events of {len(events)}"
        for letter, event in zip(notes, events, strict=False):
            if (version := erased_at.get(event.sequence)) is None:
                allowed = "E"
            elif version == math.inf:
                allowed = "r"
            else:
                is_past = gone_at[event.sequence] < call.start["at"]
                is_gone = version <= len(notes) or (is_past and not history.met_isolation(call))
                allowed = "e" if is_gone else "er"
            if letter not in allowed:
                yield f"{call} read sequence {event.sequence} as {letter!r}, and not {allowed!r}"


RULES = [mail_is_sent_in_order, each_step_is_stored_once, deadlines_fire_once, erased_data_is_gone]
