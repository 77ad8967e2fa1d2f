"""Each of the checker's rules, on a small history that is sound until one thing is doctored."""

import json
import subprocess
import sys
from pathlib import Path
from zlib import crc32

import pytest

from tests.faults import office_rules, removal_rules, tenant_rules
from tests.faults.checker import RULES, check
from tests.faults.evidence import Evidence
from tests.faults.history import History


def message(sequence, subject, call, part, of, version=None, **body):
    data = json.dumps({"call": call, "part": part, "of": of, **body})
    stamp = f"commit-{call} {part} {of}"
    return {
        "sequence": sequence,
        "subject": subject,
        "data": data,
        "commit": stamp,
        "version": version,
        "guard": f"{subject.rpartition('.')[0]}.>",
    }


class Sound:
    """A deposit, a transfer that is settled by a repeat, a guarded publish, and their readers."""

    def __init__(self):
        self.settings = {"timeout": 2}
        saw = {"account.a": 2, "account.b": 0}
        self.stream = [
            message(1, "account.a.Moved", "deposit", 1, 2, "1", amount=4, saw={}),
            message(2, "account.a.Moved", "deposit", 2, 2, "2", amount=6, saw={}),
            message(3, "account.a.Moved", "transfer", 1, 2, "3", amount=-7, saw=saw),
            message(4, "account.b.Moved", "transfer", 2, 2, "1", amount=7, saw=saw),
            message(5, "cell.x", "publish", 1, 1, guards={"cell.x": 0, ">": 4}),
        ]
        self.replica = None
        self.writer, self.reader, self.calls, self.ends = [], [], {}, {}
        self.write("deposit", {"amounts": [4, 6]}, "ok", position=2, version=2, duplicate=False)
        self.write("transfer", {}, "OutcomeUnknown")
        self.write("repeat", {}, "ok", op="transfer", position=4, duplicate=True)
        self.write("publish", {}, "ok", position=5)
        self.write("loser", {}, "Conflict")
        self.write("lost", {}, "cancelled")
        self.add(self.writer, "own load", {"kind": "load"}, outcome="ok", view=self.view(3))
        self.add(self.reader, "load", {"kind": "load"}, outcome="ok", view=self.view(3))
        self.model = self.line(self.reader, "model", waited=5, newest=4)
        self.line(self.reader, "follow", filter="account.>", after=1)
        self.fed = [
            self.line(self.reader, "fed", sequence=n, digest=self.digest(n)) for n in (2, 3, 4)
        ]
        self.line(self.reader, "done")
        self.run = [{"type": "quiet", "head": 5}]
        self.applied, self.balances = [1, 2, 3, 4], {"account.a": 3, "account.b": 7}
        self.stderr = {"reader": ""}
        self.files, self.gone = {}, set()

    def line(self, journal, type, **fields):
        at = len(self.writer) + len(self.reader)
        journal.append({"type": type, "at": at, "lag": 0, **fields})
        return journal[-1]

    def add(self, journal, id, start, **end):
        self.calls[id] = self.line(journal, "call", id=id, **start)
        self.ends[id] = self.line(journal, "end", id=id, **end)

    def write(self, id, spec, outcome, op=None, **end):
        start = {"kind": "write", "op": op or id, "spec": spec}
        self.add(self.writer, id, start, outcome=outcome, **end)

    def view(self, count):
        digest = crc32(b"".join([b"deposit/1", b"deposit/2", b"transfer/1"][:count]))
        balance = [0, 4, 10, 3][count]
        return {"group": "account.a", "count": count, "digest": digest, "balance": balance}

    def digest(self, sequence):
        stored = self.stream[sequence - 1]
        return crc32((stored["subject"] + stored["data"]).encode())

    def edit(self, sequence, **body):
        stored = self.stream[sequence - 1]
        stored["data"] = json.dumps(json.loads(stored["data"]) | body)

    def store(self, call):
        self.stream.append(message(len(self.stream) + 1, "cell.y", call, 1, 1))
        return self

    def guard_stream_after_a_marker(self, guarded, stamp=None):
        """The marker is at sequence 6. It stands alone, or opens the commit at 7 with its stamp."""
        self.stream.append(message(6, "_natsoc.S.guard", "lost", 0, 1) | {"commit": stamp})
        self.stream.append(message(7, "cell.y", "lost", 1, 1, guards={">": guarded}))

    def replay(self, *waits):
        """One that waits so long for each record, and lastly for its error."""
        at = self.line(self.reader, "call", id="replay", kind="replay")["at"]
        for wait in waits:
            self.line(self.reader, "step", id="replay", at=(at := at + wait))
        self.reader[-1].update(type="end", outcome="Unavailable")

    def isolate(self, start=0, end=100, **more):
        self.run.append({"type": "fault", "isolates": True, "start": start, "at": end, **more})
        return self

    def edit_settings(self, start, end):
        fault = {"name": "edit stream", "isolates": False, "start": start, "at": end}
        self.run.append({"type": "fault", **fault})
        self.ends["loser"].update(outcome="Unsupported")

    def see(self, id, count, **start):
        self.ends[id]["view"] = self.view(count)
        self.calls[id].update(start)

    def refuse_unit(self, a, b):
        saw = {"account.a": a, "account.b": b}
        self.add(self.reader, "unit", {"kind": "transfer"}, outcome="refused", saw=saw)

    def fail_repeat(self, count=None, kind="write"):
        """Another process repeats the transfer, and is refused on `count` events or conflicts."""
        end = {"outcome": "refused", "view": self.view(count)} if count else {"outcome": "Conflict"}
        self.add(self.reader, "again", {"kind": kind, "op": "transfer", "spec": {}}, **end)
        return self

    def released(self):
        self.settings["released"] = 1
        return self

    def tell_reader(self, position):
        self.ends["load"]["position"] = position

    def check(self):
        journals = {"writer": self.writer, "reader": self.reader}
        left = [stored for stored in self.stream if stored["sequence"] not in self.gone]
        copies = [left, self.replica or left]
        rest = self.applied, self.balances, self.stderr, self.files
        return check(History(Evidence(self.settings, self.run, journals, copies, *rest)))


class Office(Sound):
    """After those, each part of the back office does its work."""

    def __init__(self):
        super().__init__()
        self.mailed = [
            self.line(self.writer, "mailed", sequence=n, began=len(self.writer + self.reader))
            for n in (1, 4, 2, 3)
        ]
        self.add(self.writer, "wait", {"kind": "wait for mails", "until": 5}, outcome="ok")
        self.put("points.a.Awarded", by="saga", source=1)
        self.put("ticket.t.Set", due=NOON)
        self.put("ticket.t.Expired", by="timer", now=NOON)
        self.put("person.p.Noted", owner="ann", secret="")
        self.put("person.p.Noted", owner="bob", secret="")
        self.add(self.writer, "erase", {"kind": "erase", "owner": "ann"}, outcome="ok")
        self.put("person.p.Erased", by="erase", owner="ann")
        self.put("person.p.Noted", owner="ann", secret="")
        for id, notes in {"now": "erEr", "then": "er"}.items():
            start = {"kind": "notes", "group": "person.p"}
            self.add(self.writer, id, start, outcome="ok", notes=notes)
        for worker in ("mails", "saga", "timer"):
            self.line(self.writer, "drained", worker=worker)

    def put(self, subject, **body):
        sequence, group = len(self.stream) + 1, subject.rpartition(".")[0]
        version = 1 + sum(stored["subject"].startswith(f"{group}.") for stored in self.stream)
        self.stream.append(message(sequence, subject, f"c{sequence}", 1, 1, str(version), **body))
        if "by" not in body:
            self.write(f"c{sequence}", {}, "ok", position=sequence)

    def read(self, id, notes):
        self.ends[id]["notes"] = notes


class Tabs(Sound):
    """After those, tab t is charged, closed and purged, and tab u stays open."""

    def __init__(self):
        super().__init__()
        self.stream += [
            message(6, "tab.t.Moved", "charge", 1, 1, "1"),
            message(7, "tab.t.Moved", "close", 1, 2, "2"),
            message(8, "tab.t.Removed", "close", 2, 2, "3"),
            message(9, "tab.u.Moved", "other", 1, 1, "1"),
            message(10, "_natsoc.S.gaps", "purge", 1, 1) | {"commit": None},
        ]
        self.stream[7].update(data="{}", metadata=self.stream[7]["data"], is_removal=True)
        self.record(store="tab.*.>", record="r", part=1, parts=1, ranges=[[6, 7]])
        self.call("charge", "charge", "ok", position=6, duplicate=False)
        self.call("close", "close", "ok", position=8, duplicate=False)
        self.call("other", "charge", "ok", tab="u", position=9, duplicate=False)
        self.call("late", "charge", "AggregateRemoved")
        self.call("remove", "remove", "removed already", sequence=8, version=3)
        self.tallied = [self.line(self.writer, "tallied", sequence=n) for n in (6, 7, 8, 9)]
        self.line(self.writer, "drained", worker="tabs")
        began = self.line(self.writer, "beat")["at"]
        self.purge = {"type": "purge", "file": "f", "start": began}
        self.purge |= {"status": 0, "error": "", "is_finished": True}
        self.run.append(self.purge)
        self.files["f"] = [{"is_removal": False} | stored for stored in self.stream[5:8]]
        self.gone = {6, 7}
        self.call("read", "read tab", "purged", version=3)

    def call(self, id, kind, outcome, tab="t", op=None, **end):
        is_read = kind.endswith(" tab")
        start = {"tab": tab} if is_read else {"op": op or id, "spec": {"tab": tab}}
        self.add(self.writer, id, {"kind": kind, **start}, outcome=outcome, **end)

    def record(self, **fields):
        self.edit(10, **fields)

    def purge_too(self, sequence):
        """It is recorded and filed like the others."""
        self.record(ranges=[[6, 7], [sequence, sequence]])
        self.files["f"].append({"is_removal": False} | self.stream[sequence - 1])
        self.gone.add(sequence)

    def kill_purge(self):
        """After its first deletion."""
        self.purge.update(status=-9, is_finished=False)
        self.gone.remove(7)

    def follow_tabs(self, *sequences):
        self.line(self.writer, "follow", filter="tab.>", after=0)
        return [self.line(self.writer, "fed", sequence=n, digest=self.digest(n)) for n in sequences]


class Tenants(Sound):
    """After those, two tenants write to wallet w, and the members m of both contest the name n."""

    def __init__(self):
        super().__init__()
        self.stream += [
            message(6, "wallet.acme.w.Moved", "adjust", 1, 1, "1", saw={"wallet.acme.w": 0}),
            message(7, "wallet.zeta.w.Moved", "lend", 1, 2, "1", saw={"wallet.zeta.w": 0}),
            message(8, "wallet.acme.w.Moved", "lend", 2, 2, "2"),
        ]
        self.write("adjust", {"tenant": "acme", "id": "w"}, "ok", position=6, duplicate=False)
        loan = {"tenant": "zeta", "id": "w", "to_tenant": "acme", "to_id": "w"}
        self.write("lend", loan, "ok", position=8, duplicate=False)
        self.audits = [
            self.line(self.writer, "audited", sequence=n, group=f"wallet.{tenant}.w", ran_in=tenant)
            for n, tenant in {6: "acme", 7: "zeta", 8: "acme"}.items()
        ]
        self.line(self.writer, "drained", worker="tenants")
        self.look_up("before", None)
        self.rename("claim", "acme", ["n"], "Claimed")
        self.refuse("rival", "zeta", owner="acme")
        self.rename("swap", "acme", ["n"], "Released", "Claimed")
        self.look_up("meanwhile", "acme")
        self.rename("release", "acme", [], "Released")
        self.rename("reclaim", "zeta", ["n"], "Claimed")
        self.look_up("after", "zeta")

    def rename(self, call, tenant, names, *changes):
        """One commit: the member's event, and those of the name."""
        events = [(f"member.{tenant}.m", "Named", {"names": names})]
        for change in changes:
            body = {"tenant": tenant, "owner": "m"} if change == "Claimed" else {}
            events.append((tenant_rules.group_of_name("n"), change, body))
        for part, (group, type, body) in enumerate(events, 1):
            version = 1 + sum(each["subject"].startswith(f"{group}.") for each in self.stream)
            place = len(self.stream) + 1, f"{group}.{type}", call, part, len(events), str(version)
            own = {"data": json.dumps(body), "metadata": json.dumps({"call": call})}
            self.stream.append(message(*place) | own)
        spec = {"tenant": tenant, "id": "m", "name": "n"}
        self.write(call, spec, "ok", position=len(self.stream), duplicate=False)

    def refuse(self, id, tenant, owner, op=None):
        spec = {"tenant": tenant, "id": "m", "name": "n"}
        self.write(id, spec, "Taken", op, owner={"tenant": owner, "id": "m"})

    def look_up(self, id, tenant):
        self.add(self.reader, id, {"kind": "look up", "name": "n"}, outcome="ok")
        self.tell(id, tenant)

    def tell(self, id, tenant):
        self.ends[id]["owner"] = tenant and {"tenant": tenant, "id": "m"}

    def take_for_a_repeat(self, position):
        self.write("twin", {"tenant": "bolt", "id": "w"}, "ok", position=position, duplicate=True)

    def repeat_the_release(self, is_acknowledged):
        """The first call's process is killed, and the repeat meets the state from before it."""
        self.ends["release"].update(outcome="open", position=None)
        self.refuse("again", "zeta", owner="acme", op="release")
        if not is_acknowledged:
            for line in self.calls["again"], self.ends["again"]:
                line["at"] = self.calls["reclaim"]["at"]
        self.reader += [self.writer.pop(-2), self.writer.pop()]


NOON = "2030-01-01T12:00:00Z"
DOCTORED = {
    "tenants_are_kept_apart": {
        "a write goes to another tenant": lambda h: h.calls["adjust"]["spec"].update(tenant="bolt"),
        "a unit stays in its first tenant": lambda h: h.stream[7].update(
            subject="wallet.zeta.w.Moved"
        ),
        "a member of another tenant": lambda h: h.calls["claim"]["spec"].update(tenant="bolt"),
        "a command's key is another tenant's": lambda h: h.take_for_a_repeat(6),
        "a unit's key is another tenant's": lambda h: h.take_for_a_repeat(8),
    },
    "each_event_is_handled_in_its_tenant": {
        "the event names another": lambda h: h.audits[2].update(group="wallet.zeta.w"),
        "the handler runs in another": lambda h: h.audits[2].update(ran_in="zeta"),
        "the handler runs in none": lambda h: h.audits[0].update(ran_in=None),
        "another store's event": lambda h: h.audits[0].update(sequence=1),
        "lost": lambda h: h.writer.remove(h.audits[1]),
    },
    "a_value_has_one_owner": {
        "a taken value is claimed": lambda h: h.rename("theft", "bolt", [], "Claimed"),
        "a claim returns, and stores nothing": lambda h: h.rename("theft", "bolt", ["n"]),
    },
    "claims_agree_with_their_owners": {
        "a release without its owner's event": lambda h: h.rename("x", "zeta", ["n"], "Released"),
        "an owner's event without its release": lambda h: h.rename("x", "zeta", []),
        "an owner's event without its claim": lambda h: h.rename("x", "bolt", ["other"]),
        "another's value is released": lambda h: h.rename("x", "bolt", [], "Released"),
        "the claim is another tenant's": lambda h: h.edit(10, tenant="bolt"),
    },
    "a_named_owner_held_the_value": {
        "one who never did": lambda h: h.isolate().tell("rival", "bolt"),
        "a former owner": lambda h: h.tell("after", "acme"),
        "a later owner": lambda h: h.isolate().tell("before", "acme"),
        "a taken value looks free": lambda h: h.tell("after", None),
        "before its own write": lambda h: h.isolate().refuse("late", "bolt", owner="acme"),
        "the middle of a swap": lambda h: (
            h.calls["meanwhile"].update(at=h.calls["swap"]["at"]),
            h.tell("meanwhile", None),
        ),
        "the claimant itself": lambda h: h.refuse("late", "zeta", owner="zeta"),
    },
    "removal_is_final": {
        "an event follows": lambda h: h.stream.append(
            message(11, "tab.t.Moved", "lost", 1, 1, "4")
        ),
        "a later command is acknowledged": lambda h: h.ends["late"].update(
            outcome="ok", position=9
        ),
        "a command's key outlasts it": lambda h: h.call(
            "again", "charge", "ok", op="charge", position=6, duplicate=True
        ),
        "a later load gives a state": lambda h: h.call("loaded", "load tab", "ok"),
        "a repeat minds its version": lambda h: h.ends["remove"].update(outcome="WrongVersion"),
    },
    "only_the_removed_are_called_so": {
        "an open tab": lambda h: h.call("wrong", "charge", "AggregateRemoved", tab="u"),
        "an account": lambda h: h.ends["loser"].update(outcome="AggregateRemoved"),
        "before the removal began": lambda h: h.ends["late"].update(at=h.ends["charge"]["at"]),
        "another position": lambda h: h.ends["remove"].update(sequence=7),
        "another version": lambda h: h.ends["read"].update(version=2),
        "no history before the purge": lambda h: h.purge.update(start=100),
        "a unit's key ends": lambda h: h.call("again", "close", "AggregateRemoved", op="close"),
    },
    "a_purge_loses_nothing": {
        "not recorded": lambda h: h.record(ranges=[[6, 6]]),
        "a part of the record is lacking": lambda h: h.record(parts=2),
        "recorded for another store": lambda h: h.record(store="account.*.>"),
        "in no file": lambda h: h.files["f"].pop(0),
        "recorded before it is in a file": lambda h: (h.kill_purge(), h.files["f"].pop(1)),
        "an open tab": lambda h: h.purge_too(9),
        "the removal itself": lambda h: h.purge_too(8),
        "the file differs": lambda h: h.files["f"][2].update(version="4"),
    },
    "a_purge_finishes_or_says_why": {
        "an event is left": lambda h: h.gone.remove(7),
        "a crash": lambda h: h.purge.update(status=1, error="natsoc: unexpected KeyError: 7"),
        "a false tear": lambda h: h.purge.update(status=1, error="run natsoc repair"),
        "wrong arguments": lambda h: h.purge.update(status=2),
    },
    "no_purge_overtakes_a_projection": {
        "a purged event is missed": lambda h: h.writer.remove(h.tallied[0]),
        "the last is missed": lambda h: h.writer.remove(h.tallied[3]),
        "out of order": lambda h: h.tallied[0].update(at=100),
    },
    "mail_is_sent_in_order": {
        "out of order": lambda h: h.mailed[3].update(sequence=2) or h.mailed[2].update(sequence=3),
        "two at once": lambda h: h.mailed[2].update(began=h.mailed[0]["began"] - 0.5),
        "a wait returns early": lambda h: h.ends["wait"].update(at=h.mailed[2]["at"]),
        "lost": lambda h: (h.writer.remove(h.mailed[1]), h.calls["wait"].update(until=3)),
    },
    "each_step_is_stored_once": {
        "twice": lambda h: h.put("points.a.Awarded", by="saga", source=1),
        "lost": lambda h: h.edit(6, by="timer"),
        "for another event": lambda h: h.put("points.a.Awarded", by="saga", source=3),
        "out of order": lambda h: h.put("points.a.Awarded", by="saga", source=0),
    },
    "deadlines_fire_once": {
        "early": lambda h: h.edit(8, now="2030-01-01T11:59:59.999999Z"),
        "after it was cleared": lambda h: h.edit(7, due=None),
        "twice": lambda h: h.put("ticket.t.Expired", by="timer", now=NOON),
        "never": lambda h: h.put("ticket.t.Set", due=NOON),
    },
    "erased_data_is_gone": {
        "in the clear": lambda h: h.edit(9, secret="1 Elm St"),
        "passed over": lambda h: h.calls["erase"].update(owner="bob"),
        "readable in an old version": lambda h: h.read("then", "rr"),
        "readable beside its Erased, in a partition": lambda h: h.isolate().read("now", "rrEr"),
        "another owner's is erased": lambda h: h.read("now", "eeEr"),
        "a later note is erased": lambda h: h.read("now", "erEe"),
        "a wrong value": lambda h: h.read("now", "ewEr"),
        "more than was stored": lambda h: h.read("now", "erErr"),
    },
    "replicas_agree": {
        "a replica is short": lambda h: setattr(h, "replica", h.stream[:4]),
        "a replica differs": lambda h: setattr(
            h, "replica", [*h.stream[:4], h.stream[4] | {"data": "{}"}]
        ),
        "a sequence is skipped": lambda h: h.stream[4].update(sequence=6),
        "the end is gone": lambda h: h.run[0].update(head=6),
    },
    "commits_are_whole": {
        "half a transfer": lambda h: h.stream.pop(3),
        "parts out of order": lambda h: (h.edit(1, part=2), h.edit(2, part=1)),
        "a marker alone": lambda h: h.stream.append(message(6, "_natsoc.S.guard", "m", 0, 1)),
    },
    "nothing_is_stored_twice": {
        "a resend": lambda h: h.store("publish"),
        "a repeat": lambda h: h.store("repeat"),
        "a call that nobody made": lambda h: h.store("ghost"),
    },
    "acknowledged_means_stored": {
        "absent": lambda h: h.ends["lost"].update(outcome="ok", position=5),
        "another position": lambda h: h.ends["deposit"].update(position=1),
        "another version": lambda h: h.ends["deposit"].update(version=3),
        "its own duplicate": lambda h: h.ends["deposit"].update(duplicate=True),
        "a duplicate not told": lambda h: h.ends["repeat"].update(duplicate=False),
    },
    "refused_means_absent": {
        "a conflict": lambda h: h.store("loser"),
        "unavailable": lambda h: h.ends["transfer"].update(outcome="Unavailable"),
        "a refusal": lambda h: h.ends["transfer"].update(outcome="refused"),
    },
    "a_repeat_settles": {
        "a conflict with itself": lambda h: h.ends["repeat"].update(outcome="Conflict"),
        "refused by its own effect": lambda h: h.ends["repeat"].update(outcome="refused"),
        "on an old state, in a partition": lambda h: h.isolate().fail_repeat(2),
        "an append, in a partition": lambda h: h.isolate().fail_repeat(kind="append"),
        "by a release, with no partition": lambda h: h.released().fail_repeat(2),
        "by a release, long after a partition": lambda h: h.released().isolate(0, 5).fail_repeat(2),
        "by a release, on its own effect": lambda h: h.released().isolate().fail_repeat(3),
        "by a release, on a guard": lambda h: h.released().isolate().fail_repeat(),
        "by a release that knew better": lambda h: (
            h.released().isolate().fail_repeat(2).tell_reader(4)
        ),
        "a release's append, with no partition": lambda h: h.released().fail_repeat(kind="append"),
    },
    "versions_count_up": {
        "a repeat": lambda h: h.stream[2].update(version="2"),
        "a gap": lambda h: h.stream[2].update(version="4"),
    },
    "no_update_is_lost": {
        "an old version": lambda h: h.edit(3, saw={"account.a": 0}),
        "a guard that had moved": lambda h: h.edit(5, guards={"account.b.>": 0}),
        "the stream had moved": lambda h: h.edit(5, guards={">": 2}),
        "a lone marker had moved it": lambda h: h.guard_stream_after_a_marker(5),
    },
    "money_is_conserved": {
        "more arrives than left": lambda h: h.edit(4, amount=8),
        "overdrawn": lambda h: (h.edit(3, amount=-11), h.edit(4, amount=11)),
    },
    "reads_are_prefixes": {
        "other events": lambda h: h.ends["load"]["view"].update(digest=1),
        "another balance": lambda h: h.ends["load"]["view"].update(balance=4),
        "another version": lambda h: h.ends["load"]["view"].update(version=2),
        "another guard": lambda h: h.ends["load"]["view"].update(last=2),
        "more than was stored": lambda h: h.ends["load"]["view"].update(count=4),
        "half a commit": lambda h: h.see("load", 1),
    },
    "reads_are_fresh": {
        "another's write": lambda h: h.see("load", 2),
        "long after a partition": lambda h: h.isolate(0, 5).see("load", 2),
        "while the lease holds": lambda h: h.isolate(stale_from=99).see("load", 2),
        "its own write": lambda h: h.isolate().see("own load", 2),
        "at_least": lambda h: h.isolate().see("load", 2, at_least=3),
    },
    "followers_see_each_message_once": {
        "a gap": lambda h: h.reader.remove(h.fed[1]),
        "a repeat": lambda h: h.reader.insert(-1, h.fed[2]),
        "a swap": lambda h: h.reader.insert(-2, h.reader.pop(-2)),
        "another message": lambda h: h.fed[0].update(digest=1),
        "caught up early": lambda h: h.reader.remove(h.fed[2]),
    },
    "the_read_model_equals_a_replay": {
        "applied twice": lambda h: h.applied.append(4),
        "the last is missing": lambda h: h.applied.pop(),
        "out of order": lambda h: h.applied.reverse(),
        "another balance": lambda h: h.balances.update({"account.b": 14}),
        "half a transfer shows": lambda h: h.model.update(waited=0, newest=3),
        "a wait returns early": lambda h: h.model.update(newest=2),
    },
    "calls_end_in_time": {
        "late": lambda h: h.ends["lost"].update(at=h.calls["lost"]["at"] + 2.6),
        "one step of a replay is late": lambda h: h.replay(1, 2.6, 1),
        "never": lambda h: h.writer.remove(h.ends["loser"]),
    },
    "only_natsoc_errors_escape": {
        "a foreign error": lambda h: h.ends["loser"].update(outcome="foreign"),
        "a false alarm": lambda h: h.ends["loser"].update(outcome="HistoryLost"),
        "unfit after the cure": lambda h: h.edit_settings(0, 1),
        "a task's traceback": lambda h: h.stderr.update(reader="Task exception was never"),
    },
    "every_commit_is_guarded": {
        "no guard": lambda h: h.stream[2].update(guard=None),
        "a guard before the last event": lambda h: h.stream[1].update(guard=None),
    },
    "a_refused_unit_saw_one_moment": {
        "half a transfer": lambda h: h.refuse_unit(2, 1),
        "a version that was never stored": lambda h: h.refuse_unit(3, 2),
    },
    "work_resumes": {"stuck": lambda h: h.run.append({"type": "stuck", "why": "no commits"})},
    "every_node_is_healthy": {
        "one is not": lambda h: h.run.append({"type": "health", "nodes": ["ok", "write error"]})
    },
}
ALLOWED = {
    "nothing is changed": lambda h: None,
    "a cancelled write is stored": lambda h: h.store("lost"),
    "an unknown write is absent": lambda h: h.ends["lost"].update(outcome="OutcomeUnknown"),
    "a read is stale in a partition": lambda h: h.isolate().see("load", 2),
    "a release refuses a repeat on such a read": lambda h: h.released().isolate().fail_repeat(2),
    "a release's append conflicts on such a read": lambda h: (
        h.released().isolate().fail_repeat(kind="append")
    ),
    "a unit is refused before the transfer": lambda h: h.refuse_unit(2, 0),
    "the stream is guarded at a lone marker": lambda h: h.guard_stream_after_a_marker(6),
    "a commit that guards the stream opens with a marker": lambda h: h.guard_stream_after_a_marker(
        5, stamp="commit-lost 0 1"
    ),
    "a call is refused by unfit settings": lambda h: h.edit_settings(0, 100),
    "a frozen process is late": lambda h: h.ends["own load"].update(at=100, lag=90),
    "a replay makes slow progress": lambda h: h.replay(2, 2, 2),
    "a killed follower is behind": lambda h: (h.reader.pop(), h.reader.pop()),
}
ALLOWED_OF_TABS = {
    "nothing is changed": lambda h: None,
    "a purge is killed": lambda h: h.kill_purge(),
    "a purge is refused": lambda h: h.run.insert(
        0, h.purge | {"status": 1, "error": "let it catch up", "is_finished": False}
    ),
    "a unit is repeated after its purge": lambda h: h.call(
        "again", "close", "ok", op="close", position=8, duplicate=True
    ),
    "a command's key has ended": lambda h: h.call(
        "again", "charge", "AggregateRemoved", op="charge"
    ),
    "a load is stale in a partition": lambda h: h.isolate().call("loaded", "load tab", "ok"),
    "an event is tallied again": lambda h: h.line(h.writer, "tallied", sequence=6),
    "a follower comes after the purge": lambda h: h.follow_tabs(8, 9),
}
ALLOWED_OF_TENANTS = {
    "nothing is changed": lambda h: None,
    "an event is audited again": lambda h: h.writer.append(h.audits[0]),
    "a look-up is stale in a partition": lambda h: h.isolate().tell("after", "acme"),
    "a look-up sees a claim that began meanwhile": lambda h: (
        h.ends["before"].update(at=h.calls["claim"]["at"]),
        h.tell("before", "acme"),
    ),
    "a repeat is refused while the first call is on its way": lambda h: h.repeat_the_release(False),
}
DOCTORED_IN_A_TENANT = {
    "no_update_is_lost": lambda h: h.edit(7, saw={"wallet.acme.w": 0}),
    "nothing_is_stored_twice": lambda h: h.calls["reclaim"].update(op="claim"),
    "acknowledged_means_stored": lambda h: h.take_for_a_repeat(6),
    "refused_means_absent": lambda h: h.ends["claim"].update(outcome="Taken"),
    "a_repeat_settles": lambda h: h.repeat_the_release(True),
    "commits_are_whole": lambda h: h.stream.pop(),
    "versions_count_up": lambda h: h.stream[6].update(version="2"),
    "every_commit_is_guarded": lambda h: h.stream[9].update(guard=None),
    "reads_are_prefixes": lambda h: h.ends["load"].update(
        view={"group": "wallet.zeta.w", "count": 1, "digest": crc32(b"adjust/1")}
    ),
}
DOCTORED_AROUND_A_PURGE = {
    "replicas_agree": lambda h: setattr(h, "replica", h.stream),
    "commits_are_whole": lambda h: h.files["f"][1].update(commit="another 1 2"),
    "acknowledged_means_stored": lambda h: h.files["f"].pop(0),
    "refused_means_absent": lambda h: h.ends["charge"].update(outcome="AggregateRemoved"),
    "versions_count_up": lambda h: h.files["f"][0].update(version="2"),
    "every_commit_is_guarded": lambda h: h.files["f"][0].update(guard=None),
    "followers_see_each_message_once": lambda h: h.follow_tabs(8, 9)[0].update(at=0),
}


def sound_history_for(rule):
    if rule in {each.__name__ for each in office_rules.RULES}:
        return Office()
    if rule in {each.__name__ for each in tenant_rules.RULES}:
        return Tenants()
    return Tabs() if rule in {each.__name__ for each in removal_rules.RULES} else Sound()


@pytest.mark.parametrize(("rule", "case"), [(r, case) for r in DOCTORED for case in DOCTORED[r]])
def test_a_doctored_history_breaks_the_rule(rule, case):
    history = sound_history_for(rule)
    DOCTORED[rule][case](history)
    assert rule in history.check()


@pytest.mark.parametrize("case", ALLOWED)
def test_what_the_guarantees_allow_is_no_violation(case):
    history = Sound()
    ALLOWED[case](history)
    assert history.check() == {}


@pytest.mark.parametrize("case", ALLOWED_OF_TABS)
def test_what_removal_and_purge_allow_is_no_violation(case):
    history = Tabs()
    ALLOWED_OF_TABS[case](history)
    assert history.check() == {}


@pytest.mark.parametrize("rule", DOCTORED_AROUND_A_PURGE)
def test_the_other_rules_hold_for_purged_events_too(rule):
    history = Tabs()
    DOCTORED_AROUND_A_PURGE[rule](history)
    assert rule in history.check()


@pytest.mark.parametrize("case", ALLOWED_OF_TENANTS)
def test_what_tenants_and_unique_values_allow_is_no_violation(case):
    history = Tenants()
    ALLOWED_OF_TENANTS[case](history)
    assert history.check() == {}


@pytest.mark.parametrize("rule", DOCTORED_IN_A_TENANT)
def test_the_other_rules_hold_in_each_tenant_too(rule):
    history = Tenants()
    DOCTORED_IN_A_TENANT[rule](history)
    assert rule in history.check()


def test_a_sound_back_office_is_no_violation_even_with_a_repeat_and_a_stale_read():
    history = Office()
    history.line(history.writer, "mailed", sequence=1, began=100)
    history.isolate().read("then", "rr")
    assert Office().check() == history.check() == {}


def test_every_rule_is_shown_to_fail():
    assert set(DOCTORED) == {rule.__name__ for rule in RULES}


def test_the_checker_runs_none_of_natsocs_code():
    code = (
        "import sys, tests.faults.checker, tests.faults.copies; sys.exit('natsoc' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True)
