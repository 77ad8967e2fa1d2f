"""Bugs to plant in a client process, to show that the checker catches them.

`patch.object` raises if natsoc no longer has the attribute, so a plant cannot quietly do nothing.
"""

import os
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
    from natsoc._log.write import batch
    from natsoc._log.write.sharing import Footprint

    place = batch._place_transaction

    def see_no_rival(pending, groups, moving, max_messages):
        return place(pending, groups, set(), max_messages)

    patch.object(batch, "_place_transaction", see_no_rival).start()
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
        if not any(each.base and not each.first_use for each in attempt.aggregates.values()):
            await check(attempt)

    patch.object(submit, "check", skip_if_pending).start()


def no_base() -> None:
    """A commit is sent although the one that it was decided on is absent."""
    from natsoc._domain.chain import Step
    from natsoc._log.write.pending import ABSENT, Pending

    sequence = Pending.sequence

    def stored_tip(step):
        is_stored = isinstance(step.before, Step) and step.before.sequence
        return step.before.tip if is_stored else step.chain.stored[step.states].tip

    def guard_as_stored(self, filter):
        if (base := (self.bases or {}).get(filter)) and base.fate is ABSENT:
            tips = (stored_tip(step) for step in getattr(self, "steps", ()))
            return next(tips).sequence if self.commit.messages else 1
        return sequence(self, filter)

    patch.object(Pending, "falls_with_it", lambda _: ()).start()
    patch.object(Pending, "sequence", guard_as_stored).start()
    patch.object(Step, "tip_before", property(stored_tip)).start()


def first_guard_only() -> None:
    """Of a chain's commits in one batch, only the first carries the guard."""
    from natsoc._log.write.commit import Commit

    def without_guards(self, _):
        return [
            (subject, data, {k: v for k, v in headers.items() if "-Expected-" not in k})
            for subject, data, headers in self.messages
        ]

    after_writes_to = Commit.after_writes_to

    def guard_once(self, filters):
        follows = any(filter in filters for filter in self.guards)
        return (without_guards if follows else after_writes_to)(self, filters)

    patch.object(Commit, "after_writes_to", guard_once).start()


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
    from natsoc._workflows.rule import Look, Rule

    async def fire_at_once(self, id, now):
        await atomically(self.repository.store.log, lambda unit: self.work(unit, id, now))
        return Look(True, None)

    patch.object(Rule, "look", fire_at_once).start()


def kept_keys() -> None:
    """An erasure appends `Erased`, and destroys no key."""
    from natsoc._privacy.vault import Vault

    async def keep(*_):
        return False

    patch.object(Vault, "destroy", keep).start()


def old_probe() -> None:
    """A key is asked for with a wrong last id, which only one replica refuses without harm."""
    from natsoc._log.session import Session
    from natsoc._wire import acks

    connect, headers = Session.__init__, {"Nats-Expected-Last-Msg-Id": "natsoc-probe"}

    def believe_the_replicas_for_good(self, api, stream):
        if stream.replicas > 1:  # A cluster refuses this before it replicates the message.
            headers["Nats-Expected-Last-Sequence"] = str(2**62)
        patch.object(acks, "BAD_ROLLUP", 10071 if stream.replicas > 1 else 10070).start()
        connect(self, api, stream)

    def probe(subject, data, message_id, **_):
        return subject, data, {acks.MESSAGE_ID: message_id, **headers}

    patch.object(Session, "__init__", believe_the_replicas_for_good).start()
    patch.object(acks, "probe", probe).start()


PLANTS = {
    plant.__name__: plant
    for plant in (
        *(no_read_back, unguarded_any, no_overlap_check, trusted_replica, trusted_none),
        *(pending_refusal, no_base, first_guard_only, old_probe),
        *(nothing_held_back, forgetful_saga, trusted_index, kept_keys),
    )
}
