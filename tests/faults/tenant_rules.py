"""The checker's rules for tenants and unique values. Nothing here comes from natsoc.

Wallets and members are aggregates like any others, so the general rules hold for each tenant's
too. Those find a lost update, a write that is stored twice, and a read of another tenant's events.
"""

import hmac
import math
from collections import defaultdict
from collections.abc import Iterator
from functools import cache

from tests.faults.history import Call, History, Stored
from tests.faults.settings import SECRET

Found = Iterator[str]


def tenants_are_kept_apart(history: History) -> Found:
    """A write goes to the tenants that its call named, and is no repeat of another tenant's."""
    writes = {
        call.start["id"]: call for call in history.calls if "tenant" in call.start.get("spec", ())
    }
    ending_at = {
        history.commits[id][-1].sequence: writes[id] for id in writes.keys() & history.commits
    }
    for id, call in writes.items():
        spec = call.start["spec"]
        named = [f"{spec['tenant']}.{spec['id']}"]
        if "to_tenant" in spec:
            named.append(f"{spec['to_tenant']}.{spec['to_id']}")
        events = (m for m in history.commits.get(id, ()) if not m.group.startswith("name."))
        stored = [event.group.partition(".")[2] for event in events]
        if stored and stored != named:
            yield f"{call} wrote to {named}, and is stored in {stored}"
        other = ending_at.get(call.end.get("position"))
        if other and other.start["spec"]["tenant"] != spec["tenant"]:
            yield f"{call} in {spec['tenant']} was taken for a repeat of another tenant's {other}"


def each_event_is_handled_in_its_tenant(history: History) -> Found:
    """The projection gets every wallet's event, which names its tenant, and runs in that tenant."""
    groups = {event.sequence: event.group for event in history.messages_of("wallet")}
    audits = history.lines("audited")
    for line in audits:
        group = groups.get(line["sequence"])
        if line["group"] != group or line["ran_in"] != group.split(".")[1]:
            yield f"sequence {line['sequence']} of {group} was audited as {line}"
    if history.has_drained("tenants"):
        for sequence in sorted(groups.keys() - {line["sequence"] for line in audits}):
            if sequence <= history.last_acknowledged:
                yield f"sequence {sequence} was never audited"


@cache
def group_of_name(name: str) -> str:
    """The aggregate of a unique value, as docs/format.md gives it."""

    def digest(kind: str, text: str) -> str:
        return hmac.digest(SECRET, f"name\n{kind}\n\n{text}".encode(), "sha256").hex()[:32]

    return f"name.v{digest('secret', '')[:8]}{digest('value', name)}"


def _is_of_a_name(event: Stored) -> bool:
    return event.group.startswith("name.v")


def _member(tenant: str, id: str) -> str:
    return f"member.{tenant}.{id}"


def _owner_after(event: Stored) -> str | None:
    is_claim = event.subject.endswith(".Claimed")
    return _member(event.body["tenant"], event.body["owner"]) if is_claim else None


def a_value_has_one_owner(history: History) -> Found:
    """Both by the values' own events, and by those of the members."""
    owners: dict[str, str | None] = {}
    for event in filter(_is_of_a_name, history.messages_of("name")):
        owner = _owner_after(event)
        if owner and owners.get(event.group):
            yield f"{owner} claimed a value of {owners[event.group]} at sequence {event.sequence}"
        owners[event.group] = owner
    names: dict[str, list[str]] = {}
    holders: dict[str, set[str]] = defaultdict(set)
    for event in history.messages_of("member"):
        for name in names.get(event.group, ()):
            holders[name].remove(event.group)
        names[event.group] = event.body["names"]
        for name in event.body["names"]:
            holders[name].add(event.group)
            if len(holders[name]) > 1:
                yield f"{sorted(holders[name])} all have {name} at sequence {event.sequence}"


def claims_agree_with_their_owners(history: History) -> Found:
    """After each commit, a member's newest event lists just the values that name that member."""
    owners: dict[str, str | None] = {}
    claimed: dict[str | None, set[str]] = defaultdict(set)
    listed: dict[str | None, set[str]] = defaultdict(set)
    for call, events in history.commits.items():
        touched = set()
        for event in events:
            if event.group.startswith("member."):
                listed[event.group] = set(map(group_of_name, event.body["names"]))
                touched.add(event.group)
            elif _is_of_a_name(event):
                former, owner = owners.get(event.group), _owner_after(event)
                owners[event.group] = owner
                claimed[former].discard(event.group)
                claimed[owner].add(event.group)
                touched |= {former, owner}
        for member in touched - {None}:
            if listed[member] != claimed[member]:
                yield f"after {call}, {member} lists {listed[member]} and has {claimed[member]}"


def a_named_owner_held_the_value(history: History) -> Found:
    """What `Taken` and `owner` say was true during the call, or as long before as a read may be."""
    began = {call.start["id"]: call.start["at"] for call in history.calls}
    for call in (call for call in history.calls if "owner" in call.end):
        asked = call.start.get("spec", call.start)
        named = call.end["owner"] and _member(**call.end["owner"])
        if call.outcome == "Taken" and named == _member(asked["tenant"], asked["id"]):
            yield f"{call} was refused a value of its own"
        elif named not in (owners := _owners_during(history, call, asked["name"], began)):
            yield f"{call} was told that {named} has {asked['name']}, and not one of {owners}"


def _owners_during(
    history: History, call: Call, name: str, began: dict[str, float]
) -> list[str | None]:
    """From the last commit that the call had to see, to the last that it could have seen."""
    floor = call.written
    if not history.met_isolation(call):
        floor = max(floor, history.acknowledged_by(call.start["at"]))
    group = history.groups[group_of_name(name)]
    count = group.count_at(floor)
    # By commit, since a swap can release a value and claim it again, and nobody may see between.
    owners = {None: _owner_after(group.messages[count - 1]) if count else None}
    for event in group.messages[count:]:
        if began.get(event.body["call"], math.inf) > call.end["at"]:
            break
        owners[event.body["call"]] = _owner_after(event)
    return list(owners.values())


RULES = [
    tenants_are_kept_apart,
    each_event_is_handled_in_its_tenant,
    a_value_has_one_owner,
    claims_agree_with_their_owners,
    a_named_owner_held_the_value,
]
