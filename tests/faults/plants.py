"""Bugs to plant in a client process or in a purge, to show that the checker catches them.

`python -m tests.faults.plants PLANT ARGUMENT...` is the `natsoc` command with such a bug.

`patch.object` raises if natsoc no longer has the attribute, so a plant cannot quietly do nothing.
"""

import os
import sys
from contextvars import ContextVar
from unittest.mock import patch

from natsoc import ANY, EventStore


def no_read_back() -> None:
    """A write whose attempt went unanswered never looks for it in the stream."""
    from natsoc._log.write.lookup import Lookups
    from natsoc._log.write.settle import Lookup

    ask = Lookups.ask

    async def only_guards(self, lookup, known, send_by):
        answered = lookup in (Lookup.GUARDS, Lookup.GUARDS_AGAIN, Lookup.KEY_OWNER)
        return await ask(self, lookup, known, send_by) if answered else known

    patch.object(Lookups, "ask", only_guards).start()


def unguarded_any() -> None:
    """An `ANY` append reads the version, then writes with no guard."""
    from natsoc._log.session import Session

    append, build, is_any = EventStore.append, Session.build, ContextVar("is_any", default=False)

    async def note_any(self, *args, expect, **options):
        token = is_any.set(expect is ANY)
        try:
            return await append(self, *args, expect=expect, **options)
        finally:
            is_any.reset(token)

    def drop_guards(self, entries, guards, *args):
        return build(self, entries, {} if is_any.get() else guards, *args)

    patch.object(EventStore, "append", note_any).start()
    patch.object(Session, "build", drop_guards).start()


def no_overlap_check() -> None:
    """Commits share a batch even if one writes what another guards."""
    from natsoc._log.write.forming import Claims
    from natsoc._log.write.sharing import Footprint

    place = Claims._place_transaction

    def see_no_rival(self, *args):
        self._moving.clear()
        return place(self, *args)

    patch.object(Claims, "_place_transaction", see_no_rival).start()
    patch.object(Footprint, "admits", lambda *_: True).start()


def trusted_replica() -> None:
    """The newest match is taken from whichever replica answers."""
    from natsoc._log.read.reader import Reader

    async def ask_a_replica(self, filter, deadline, *_):
        newest = None
        while True:
            first = newest.sequence + 1 if newest else 1
            page = self.api.start_page(filter, first, 1000, deadline)
            await page.done
            if not (records := self.api.read_page(page)):
                return (newest.sequence if newest else 0), newest
            newest = records[-1]

    patch.object(Reader, "head", ask_a_replica).start()


def trusted_none() -> None:
    """The leader's "no such message" is taken at its word."""
    from natsoc._wire import absence

    async def never(*_):
        return False

    patch.object(absence, "_has_match", never).start()


def pending_refusal() -> None:
    """A refusal or a no-op on a pending state is reported at once."""
    from natsoc._domain import submit

    check = submit.check

    async def skip_if_pending(attempt):
        if attempt.first_use or not any(step.base for step in attempt.steps.values()):
            await check(attempt)

    patch.object(submit, "check", skip_if_pending).start()


def no_base() -> None:
    """A commit is sent although the one that it was decided on is absent."""
    from natsoc._log.write.lane import Lane

    def drop_it_alone(self, step, by_conflict=False):
        if step.commit:
            self.writes.pop(step.commit.message_id, None)
            self.reads.pop(step, None)
            step.commit = None
            self._wake()
        return []

    patch.object(Lane, "drop", drop_it_alone).start()


def first_guard_only() -> None:
    """Of a chain's commits in one batch, only the first carries the guard."""
    from natsoc._log.write.batch import Batch

    fix = Batch.fix_messages

    def guard_once(self, max_message):
        carried, guarded = [commit.carried for commit in self.commits], set()
        for commit in self.commits:
            commit.carried = {n: each for n, each in commit.carried.items() if each not in guarded}
            guarded.update(commit.guards)
        fix(self, max_message)
        for commit, own in zip(self.commits, carried, strict=True):
            commit.carried = own

    patch.object(Batch, "fix_messages", guard_once).start()


def trusted_turn() -> None:
    """A call whose ticket is the earliest takes that for a lock, and sends no guard."""
    from natsoc._log.write.turns import Turns

    decided = Turns.decided

    def drop_guards(self, caller, commit):
        if caller.is_public:
            commit.carried = {}
        decided(self, caller, commit)

    patch.object(Turns, "decided", drop_guards).start()


def endless_patience() -> None:
    """A call yields for as long as any earlier ticket is announced."""
    from natsoc._log.write.turns import Turns
    from natsoc._time import Deadline

    wait = Turns.wait

    def wait_for_ever(self, caller, filter, deadline):
        return wait(self, caller, filter, Deadline.after(3600))

    patch.object(Turns, "wait", wait_for_ever).start()


def nothing_held_back() -> None:
    """An aggregate's later events are not parked behind its parked one."""
    from natsoc._projections import jobs

    hold_back = jobs.hold_back

    def only_the_failed(commit, parking, limits):
        failed = [item for item in commit if item.parks and item.parks.attempts]
        return hold_back(failed, parking, limits)

    patch.object(jobs, "hold_back", only_the_failed).start()


def forgetful_saga() -> None:
    """A step's key differs from one process to the next."""
    from natsoc._workflows import saga

    patch.object(saga, "step_key", lambda name, id: f"{name}:{os.getpid()}:{id}").start()


def trusted_index() -> None:
    """A timer fires when its index says so, and does not ask the aggregate again."""
    from natsoc import atomically
    from natsoc._workflows.rule import DueCheck, Rule

    async def fire_at_once(self, id, now):
        await atomically(self.repository.store.log, lambda unit: self.work(unit, id, now))
        return DueCheck(True, None)

    patch.object(Rule, "look", fire_at_once).start()


def kept_keys() -> None:
    """An erasure appends `Erased`, and destroys no key."""
    from natsoc._domain.personal.keys.vault import Vault

    async def keep(*_):
        return False

    patch.object(Vault, "destroy", keep).start()


def old_probe() -> None:
    """A key is asked for with a wrong last id, which only one replica refuses without harm."""
    from natsoc._format.headers import to_lines
    from natsoc._log.session import Session
    from natsoc._wire import acks

    connect, headers = Session.__init__, {"Nats-Expected-Last-Msg-Id": "natsoc-probe"}

    def believe_the_replicas_for_good(self, api, stream):
        if stream.replicas > 1:  # A cluster refuses this before it replicates the message.
            headers["Nats-Expected-Last-Sequence"] = str(2**62)
        patch.object(acks, "BAD_ROLLUP", 10071 if stream.replicas > 1 else 10070).start()
        connect(self, api, stream)

    def probe(subject, data, message_id, **_):
        return subject, data, to_lines({acks.MESSAGE_ID: message_id, **headers})

    patch.object(Session, "__init__", believe_the_replicas_for_good).start()
    patch.object(acks, "probe", probe).start()


def reopened_aggregate() -> None:
    """A command goes ahead although its aggregate is removed."""
    from natsoc._domain.attempt import Attempt

    run_decide = Attempt.run_decide

    def overlook_removal(self, step, *args):
        step.is_removed = False
        return run_decide(self, step, *args)

    patch.object(Attempt, "run_decide", overlook_removal).start()


def unrecorded_purge() -> None:
    """A purge deletes without having recorded the sequences."""
    from natsoc._cli.shared.deleting import Deletion

    async def record_nothing(_):
        return 0

    patch.object(Deletion, "record", record_nothing).start()


def short_file() -> None:
    """A purge leaves the first event of each aggregate out of its file."""
    from natsoc._cli.shared.export_file.writing import ExportWriter

    add = ExportWriter.add

    def skip_first_events(self, records):
        add(self, [each for each in records if each.stored_headers["Natsoc-Version"] != "1"])

    patch.object(ExportWriter, "add", skip_first_events).start()


def shared_keys() -> None:
    """The key of a unit of work is the same in every tenant."""
    from natsoc._domain import unit

    unit_scope = unit.unit_scope
    patch.object(unit, "unit_scope", lambda _: unit_scope(None)).start()


def namesake_owner() -> None:
    """A claim takes the owner of the same id in another tenant for its own."""
    from natsoc import Owner

    def has_same_id(self, other):
        return other is not None and self.id == other.id

    patch.object(Owner, "__eq__", has_same_id).start()


PLANTS = {
    plant.__name__: plant
    for plant in (
        *(no_read_back, unguarded_any, no_overlap_check, trusted_replica, trusted_none),
        *(pending_refusal, no_base, first_guard_only, old_probe),
        *(trusted_turn, endless_patience),
        *(nothing_held_back, forgetful_saga, trusted_index, kept_keys),
        *(reopened_aggregate, unrecorded_purge, short_file),
        *(shared_keys, namesake_owner),
    )
}

if __name__ == "__main__":
    from natsoc._cli import main

    PLANTS[sys.argv.pop(1)]()
    main()
