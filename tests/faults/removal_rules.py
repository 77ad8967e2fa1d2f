"""The checker's rules for removals and purges. Nothing here comes from natsoc."""

import json
import math
import re
import signal
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from tests.faults.history import Call, History, Stored

Found = Iterator[str]

SAYS_REMOVED = ("AggregateRemoved", "removed already", "purged")
"""The outcomes by which a call is told that its aggregate is removed."""
_UNITS = ("pay", "close")
_FALSE_ALARM = re.compile(r"natsoc: unexpected|Traceback|warning:|natsoc repair|lacks the message")
"""What a purge has no cause to say, of a stream and a file that nothing has damaged."""


def _removals(history: History) -> dict[str, Stored]:
    """The first `Removed` of each aggregate that has one."""
    return {m.group: m for m in reversed(history.messages) if m.is_removal}


def removal_is_final(history: History) -> Found:
    """No event follows `Removed`, and no call that begins once a client knows of it succeeds."""
    removals = _removals(history)
    for name, removal in removals.items():
        if (last := history.groups[name].sequences[-1]) != removal.sequence:
            yield f"{name} was removed at sequence {removal.sequence}, and goes on to {last}"
    for call in history.calls:
        removal = removals.get(call.tab)
        if not removal or call.start["at"] <= history.acknowledged_at(removal.sequence):
            continue
        if call.outcome in ("ok", "WrongVersion") and not _may_pass_a_removal(history, call):
            yield f"{call} began after {call.tab} was removed at sequence {removal.sequence}"


def _may_pass_a_removal(history: History, call: Call) -> bool:
    """The history can still be read, a unit's key lasts, and an isolated node can be stale."""
    kind = call.start["kind"]
    is_duplicate = call.end.get("duplicate", False)
    if kind == "read tab" or (is_duplicate and kind in _UNITS):
        return True
    rests_on_a_read = kind == "load tab" or is_duplicate or call.outcome == "WrongVersion"
    return rests_on_a_read and history.met_isolation(call)


def only_the_removed_are_called_so(history: History) -> Found:
    removals = _removals(history)
    began = {call.start["id"]: call.start["at"] for call in history.calls}
    for call in (call for call in history.calls if call.outcome in SAYS_REMOVED):
        removal = removals.get(call.tab)
        if not removal or began.get(removal.body["call"], math.inf) > call.end["at"]:
            yield f"{call} ended while its aggregate was not removed"
            continue
        true = {"sequence": removal.sequence, "version": int(removal.version)}
        if any(call.end.get(name, value) != value for name, value in true.items()):
            yield f"{call} was told {call.end}, and the removal has {true}"
        first = history.groups[call.tab].sequences[1]
        if call.outcome == "purged" and history.purged_from(first) > call.end["at"]:
            yield f"{call} got only the removal of {call.tab}, before any purge of it"
        if call.start["kind"] in _UNITS and (earlier := _stored_before(history, call)):
            yield f"the repeat {call} hides that {earlier} is stored"


def _stored_before(history: History, repeat: Call) -> Call | None:
    """The key of a unit outlasts the aggregates that it wrote to."""
    for call in history.ops[repeat.start["op"]]:
        if call.start["id"] in history.commits and call.end["at"] < repeat.start["at"]:
            return call
    return None


def _recorded(history: History) -> set[int]:
    """The sequences in every record of the tabs' gaps that has all its parts."""
    records = defaultdict(dict)
    for message in history.stream:
        if message["subject"].startswith("_natsoc.") and message["subject"].endswith(".gaps"):
            marker = json.loads(message["data"])
            records[marker["record"]][marker["part"]] = marker
    return {
        sequence
        for parts in records.values()
        for marker in parts.values()
        if len(parts) == marker["parts"] and marker["store"] == "tab.*.>"
        for first, last in marker["ranges"]
        for sequence in range(first, last + 1)
    }


def a_purge_loses_nothing(history: History) -> Found:
    """All that is gone is recorded, and all that is recorded is a removed history in a file."""
    removals = _removals(history)
    removed = {
        sequence
        for name, removal in removals.items()
        for sequence in history.groups[name].sequences[1:]
        if sequence < removal.sequence
    }
    left = {message["sequence"]: message for message in history.left}
    missing = set(range(1, max(left, default=0))) - left.keys()
    recorded = _recorded(history)
    filed = [message for messages in history.evidence.files.values() for message in messages]
    for sequence in sorted(missing - recorded):
        yield f"sequence {sequence} is gone, and not recorded"
    for sequence in sorted((missing | recorded) - {message["sequence"] for message in filed}):
        yield f"sequence {sequence} is gone or recorded, and in no file"
    for sequence in sorted((missing | recorded) - removed):
        yield f"sequence {sequence} is gone or recorded, and not of a removed aggregate's history"
    for message in filed:
        stored = left.get(message["sequence"], message)
        if any(stored[field] != message[field] for field in ("subject", "data", "version")):
            yield f"a file has {message} where the stream has {stored}"


def a_purge_finishes_or_says_why(history: History) -> Found:
    """A finished one leaves only `Removed` of all in its file. None raises a false alarm."""
    for purge in history.purges:
        file, status = purge["file"], purge["status"]
        if status not in (0, 1, -signal.SIGKILL) or _FALSE_ALARM.search(purge["error"]):
            yield f"the purge to {file} ended with status {status}: {purge['error']}"
        for message in history.evidence.files.get(file, ()) if purge["is_finished"] else ():
            if not message["is_removal"] and message["sequence"] not in history.purged:
                yield f"the purge to {file} is finished, and left sequence {message['sequence']}"


def no_purge_overtakes_a_projection(history: History) -> Found:
    """The tabs' projection gets every event at least once, in its tab's order, purged or not."""
    handled = defaultdict(lambda: math.inf)
    for line in history.lines("tallied"):
        handled[line["sequence"]] = min(handled[line["sequence"]], line["at"])
    for name, group in history.groups_of("tab").items():
        for earlier, later in pairwise(group.sequences[1:]):
            if handled[later] < handled[earlier]:
                yield f"sequence {later} of {name} was tallied before {earlier}"
    is_drained = history.has_drained("tabs")
    for sequence in (event.sequence for event in history.messages_of("tab")):
        is_due = is_drained and sequence <= history.last_acknowledged
        if handled[sequence] == math.inf and (is_due or sequence in history.purged):
            yield f"sequence {sequence} was never tallied"


RULES = [
    removal_is_final,
    only_the_removed_are_called_so,
    a_purge_loses_nothing,
    a_purge_finishes_or_says_why,
    no_purge_overtakes_a_projection,
]
