"""The rules that every history must keep. Nothing here comes from natsoc.

Each payload names the call that wrote it and what that call had seen, so the rules need only three
headers of the stored format: `Natsoc-Commit`, `Natsoc-Version` and the guard's filter. `Removed`
has no payload, and is known by `Natsoc-Removed` and its metadata. A claim of a unique value names
its call in its metadata too. Purged events are taken from the purges' files, so every rule holds
for them as well.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator
from itertools import islice, zip_longest
from operator import attrgetter

from tests.faults import office_rules, removal_rules, tenant_rules
from tests.faults.history import Call, History
from tests.faults.removal_rules import SAYS_REMOVED

Found = Iterator[str]

SLACK = 0.5
"""Seconds by which a call may pass its timeout."""
STEPS = {"connect": 5, "erase": 6}
"""Each step of these calls has the whole timeout."""
_STORES = ("account", "points", "ticket", "person", "tab", "wallet", "member", "name")
_WITNESS = "name.secret"
"""The one aggregate whose guard is its subject, and no filter."""
_DECLINED = ("refused", "no-op", "Conflict", "WrongVersion", "Taken")
_FAILED = ("Unavailable", "Rejected", "InvalidInput", "Unsupported")
_STORED_NOTHING = (*_DECLINED, *SAYS_REMOVED, *_FAILED)
_EXPECTED = ("ok", *_DECLINED, *SAYS_REMOVED, "cancelled", "open", "OutcomeUnknown", "Unavailable")


def replicas_agree(history: History) -> Found:
    for node, copy in enumerate(history.evidence.copies):
        for own, other in zip_longest(copy, history.left):
            if own != other:
                yield f"node {node} has {own} where another has {other}"
                break
    if [message["sequence"] for message in history.stream] != [*range(1, len(history.stream) + 1)]:
        yield "the stream's sequences have a gap that no purge's file fills"
    if len(history.stream) < history.head:
        yield f"the stream ends at {len(history.stream)}, and once ended at {history.head}"


def commits_are_whole(history: History) -> Found:
    for call, messages in history.commits.items():
        first, size = messages[0].sequence, messages[0].body["of"]
        parts = [(message.sequence, message.body["part"]) for message in messages]
        if parts != [(first + n, n + 1) for n in range(size)]:
            yield f"call {call} wrote {size} messages, and the stream has (sequence, part) {parts}"
    for message, following in zip_longest(history.stream, history.stream[1:]):
        if message["commit"] is None and message["subject"].startswith("_natsoc."):
            continue  # A marker can stand alone.
        commit, place, size = message["commit"].split()
        if place != size and (following or {}).get("commit") != f"{commit} {int(place) + 1} {size}":
            yield f"commit {commit} breaks off at sequence {message['sequence']}"


def _copies(history: History, calls: list[Call]) -> list[str]:
    return [call.start["id"] for call in calls if call.start["id"] in history.commits]


def nothing_is_stored_twice(history: History) -> Found:
    for op, calls in history.ops.items():
        stored = [m for id in _copies(history, calls) for m in history.commits[id]]
        if len(starts := [m.sequence for m in stored if m.body["part"] == 1]) > 1:
            yield f"{op} is stored at {starts}: {', '.join(map(str, calls))}"
    made = {call.start["id"] for calls in history.ops.values() for call in calls}
    for call in history.commits.keys() - made:
        if "by" not in history.commits[call][0].body:  # The back office's have their own rules.
            yield f"the stream has a commit of {call}, a call that nobody made"


def acknowledged_means_stored(history: History) -> Found:
    for calls in history.ops.values():
        copies = _copies(history, calls)
        for call in (call for call in calls if call.outcome == "ok"):
            if not copies:
                yield f"{call} is not in the stream"
                continue
            last, end = history.commits[copies[0]][-1], call.end
            if end["position"] != last.sequence:
                yield f"{call} ends at sequence {last.sequence}"
            if "version" in end and str(end["version"]) != last.version:
                yield f"{call} was told version {end['version']}, and stored {last.version}"
            if end.get("duplicate") == (copies[0] == call.start["id"]):
                yield f"{call} was told duplicate={end['duplicate']}, and {copies[0]} is stored"


def refused_means_absent(history: History) -> Found:
    for calls in history.ops.values():
        for call in calls:
            if call.outcome in _STORED_NOTHING and (
                stored := history.commits.get(call.start["id"])
            ):
                yield f"{call} is stored at sequence {stored[0].sequence}"


def a_repeat_settles(history: History) -> Found:
    """A repeat that is refused says that no earlier call under its key was stored, or will be."""
    for calls in history.ops.values():
        stored = next((call for call in calls if call.start["id"] in history.commits), None)
        for call in (call for call in calls if call.outcome in _DECLINED) if stored else ():
            id, view = stored.start["id"], call.end.get("view")
            first = history.commits[id][0]
            seen = view and history.groups[view["group"]].sequences[: view["count"] + 1][-1]
            if not (view and seen >= first.sequence):
                if stored.end["at"] > call.start["at"] or _read_a_deposed_leader(history, call, id):
                    continue
                # The exception in docs/guarantees.md: a chain that was still on its way.
                rested_on = view and first.body.get("saw", {}).get(view["group"], 0)
                if view and stored.outcome != "ok" and rested_on > view["count"]:
                    continue
                # The same, where the refusal does not say which version it saw.
                may_be_on_its_way = history.acknowledged_at(first.sequence) > call.start["at"]
                if call.outcome == "Taken" and may_be_on_its_way:
                    continue
            yield f"the repeat {call} hides that {id} is stored"


def _read_a_deposed_leader(history: History, repeat: Call, stored: str) -> bool:
    """An earlier release refuses on a read, which is allowed to lack the stored commit."""
    if not history.evidence.settings.get("released"):
        return False
    end = history.commits[stored][-1].sequence
    if repeat.written >= end or not history.met_isolation(repeat):
        return False
    if view := repeat.end.get("view"):
        return view["count"] < history.groups[view["group"]].count_at(end)
    return repeat.start["kind"] == "append"  # Its version is checked by a read too.


def versions_count_up(history: History) -> Found:
    for name, group in history.groups_of(*_STORES).items():
        for count, message in enumerate(group.messages, 1):
            if message.version != str(count):
                yield f"event {count} of {name} has version {message.version}"
                break


def every_commit_is_guarded(history: History) -> Found:
    """Also in a chain: a cluster stops refusing rivals once the last such guard is stored."""
    for call, messages in history.commits.items():
        for name in {m.group for m in messages if m.group.startswith(_STORES)} - {_WITNESS}:
            last = max(message.sequence for message in messages if message.group == name)
            carriers = [history.raw[m.sequence] for m in messages if m.sequence >= last]
            if f"{name}.>" not in [message["guard"] for message in carriers]:
                yield f"{call} has no guard on {name} from its last event there on"


def no_update_is_lost(history: History) -> Found:
    """Whatever a commit rested on was still the newest when it was stored."""
    for call, (first, *_) in history.commits.items():
        for name, version in first.body.get("saw", {}).items():
            if version != (actual := history.groups[name].count_at(first.sequence - 1)):
                yield f"{call} decided on version {version} of {name}, and was stored on {actual}"
        for filter, sequence in first.body.get("guards", {}).items():
            if sequence != (actual := history.newest_before(first, filter)):
                yield f"{call} guarded {filter} at {sequence}, and was stored after {actual}"


def money_is_conserved(history: History) -> Found:
    accounts = history.groups_of("account")
    for name, group in accounts.items():
        if min(group.balances) < 0:
            yield f"{name} went down to {min(group.balances)}"
    # From the calls, not the events: a transfer brings in nothing, and no write counts twice.
    brought = sum(
        sum(calls[0].start["spec"].get("amounts", ()))
        for calls in history.ops.values()
        if _copies(history, calls)
    )
    if brought != (held := sum(group.balances[-1] for group in accounts.values())):
        yield f"deposits less withdrawals are {brought}, and the accounts hold {held}"


def views(history: History) -> list[Call]:
    """Loads and replays, and the states that commands returned, refused on or left alone."""
    return [call for call in history.calls if "view" in call.end]


def reads_are_prefixes(history: History) -> Found:
    for call in views(history):
        view = call.end["view"]
        group, count = history.groups[view["group"]], view["count"]
        if count > len(group.messages):
            yield f"{call} saw {count} messages of {view['group']}, which has {len(group.messages)}"
            continue
        true = {
            "digest": group.digests[count],
            "balance": group.balances[count],
            "last": group.sequences[count],
            "version": count,
        }
        if any(view.get(name, value) != value for name, value in true.items()):
            yield f"{call} saw {view}, and that prefix is {true}"
        elif count and any(
            following.body["call"] == group.messages[count - 1].body["call"]
            for following in group.messages[count : count + 1]
        ):
            yield f"{call} ends inside a commit, at sequence {group.sequences[count]}"


def a_refused_unit_saw_one_moment(history: History) -> Found:
    for call in (call for call in history.calls if call.end.get("saw")):
        spans = [history.groups[name].sequences[n : n + 2] for name, n in call.end["saw"].items()]
        if not all(spans):
            yield f"{call} saw {call.end['saw']}, which was never stored"
            continue
        newest = max(span[0] for span in spans)
        is_mixed = any(following < newest for _, *rest in spans for following in rest)
        if is_mixed and not history.met_isolation(call):
            yield f"{call} saw {call.end['saw']}, which never held together"


def reads_are_fresh(history: History) -> Found:
    """Own writes and `at_least` always show. So do others', unless a node was frozen or rejoins."""
    for call in views(history):
        view, floor = call.end["view"], max(call.written, call.start.get("at_least", 0))
        if view["count"] < (due := history.groups[view["group"]].count_at(floor)):
            yield f"{call} saw {view['count']} messages of {view['group']}; {due} precede {floor}"
        elif (age := history.staleness(call)) and not history.met_isolation(call):
            yield f"{call} missed a write to {view['group']} acknowledged {age:.3f} s before"


def followers_see_each_message_once(history: History) -> Found:
    """A follower may lack only what was being purged by the time that it went past."""
    for name, lines in history.evidence.journals.items():
        for follow in (line for line in lines if line["type"] == "follow"):
            pattern = re.escape(follow["filter"]).replace(r"\*", "[^.]+").replace(">", ".+")
            matches = re.compile(pattern).fullmatch
            first = bisect_right(history.messages, follow["after"], key=attrgetter("sequence"))
            due = (
                (message.sequence, message.digest)
                for message in islice(history.messages, first, None)
                if matches(message.subject)
            )
            for line in (line for line in lines if line["type"] == "fed"):
                got = line["sequence"], line["digest"]
                wanted = next(due, None)
                while wanted and wanted[0] < got[0] and history.purged_from(wanted[0]) < line["at"]:
                    wanted = next(due, None)
                if got != wanted:
                    yield f"{name} was fed (sequence, digest) {got} instead of {wanted}"
                    break
            else:
                left = next(due, None)
                if lines[-1]["type"] == "done" and left and left[0] <= history.head:
                    yield f"{name} caught up without sequence {left[0]}"


def the_read_model_equals_a_replay(history: History) -> Found:
    if (applied := history.evidence.applied) is None:
        return
    events = history.messages_of("account")
    sequences = [event.sequence for event in events]
    due = sequences[: max(len(applied), sum(sequence <= history.head for sequence in sequences))]
    for got, wanted in zip_longest(applied, due):
        if got != wanted:
            yield f"the read model applied sequence {got} instead of {wanted}"
            break
    balances: dict[str, int] = {}
    for event in events[: len(due)]:
        balances[event.group] = balances.get(event.group, 0) + event.body["amount"]
    if balances != history.evidence.balances:
        yield "the read model's balances differ from a replay's"
    following = dict(zip([0, *sequences], events, strict=False))
    for name, lines in history.evidence.journals.items():
        for line in (line for line in lines if line["type"] == "model"):
            unseen = following.get(line["newest"])
            if unseen and history.commits[unseen.body["call"]][0].sequence <= line["newest"]:
                yield f"{name} saw the read model inside a commit, at {line['newest']}"
            elif unseen and unseen.sequence <= line["waited"]:
                yield f"{name} waited for {line['waited']}, and saw only {line['newest']}"


def calls_end_in_time(history: History) -> Found:
    for call in history.calls:
        steps = STEPS.get(call.start["kind"], 1)
        if call.seconds > steps * history.evidence.settings["timeout"] + SLACK:
            yield f"{call} took {call.seconds:.2f} s"


def only_natsoc_errors_escape(history: History) -> Found:
    """And of those, none that blames the caller, or the stream while nothing is wrong with it."""
    for call in history.calls:
        is_late = call.start["kind"].startswith("wait") and call.outcome == "Behind"
        is_unfit = call.outcome == "Unsupported" and history.met_an_edit(call)
        if call.outcome not in _EXPECTED and not is_late and not is_unfit:
            yield str(call)
    for name, text in history.evidence.stderr.items():
        if text:
            yield f"{name} wrote to stderr: {text[-3000:]}"


def work_resumes(history: History) -> Found:
    yield from (line["why"] for line in history.evidence.run if line["type"] == "stuck")


def every_node_is_healthy(history: History) -> Found:
    """Once the faults have ended. No message of natsoc's may stop a stream on any node."""
    for line in (line for line in history.evidence.run if line["type"] == "health"):
        yield from (
            f"node {n} says: {says}" for n, says in enumerate(line["nodes"]) if says != "ok"
        )


RULES = [
    replicas_agree,
    commits_are_whole,
    nothing_is_stored_twice,
    acknowledged_means_stored,
    refused_means_absent,
    a_repeat_settles,
    versions_count_up,
    every_commit_is_guarded,
    no_update_is_lost,
    money_is_conserved,
    reads_are_prefixes,
    a_refused_unit_saw_one_moment,
    reads_are_fresh,
    followers_see_each_message_once,
    the_read_model_equals_a_replay,
    *office_rules.RULES,
    *removal_rules.RULES,
    *tenant_rules.RULES,
    calls_end_in_time,
    only_natsoc_errors_escape,
    work_resumes,
    every_node_is_healthy,
]


def check(history: History) -> dict[str, list[str]]:
    """The violations of each rule that is broken."""
    return {rule.__name__: found for rule in RULES if (found := list(rule(history)))}
