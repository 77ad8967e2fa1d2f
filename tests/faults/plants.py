"""Bugs to plant in a client process, to show that the checker catches them.

`patch.object` raises if natsoc no longer has the attribute, so a plant cannot quietly do nothing.
"""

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
    from natsoc._log.write.sharing import Footprint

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


PLANTS = {
    plant.__name__: plant
    for plant in (no_read_back, unguarded_any, no_overlap_check, trusted_replica, trusted_none)
}
