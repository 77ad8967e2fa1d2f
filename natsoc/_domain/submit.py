"""Handing an attempt's answer to the log: its commit, or a check if it has nothing to store."""

from collections.abc import Collection, Mapping

from natsoc._domain.aggregate import Aggregate
from natsoc._domain.attempt import Attempt
from natsoc._domain.chain import Decided, Step
from natsoc._domain.personal.generations import NO_GENERATIONS, Generations
from natsoc._domain.personal.sealing import needs_new_key
from natsoc._domain.turns import Caller, too_late
from natsoc._errors import Conflict
from natsoc._format.events import VERSION
from natsoc._format.keys import STREAM_SCOPE
from natsoc._format.personal import PERSONAL
from natsoc._format.record import Outgoing
from natsoc._log.session import Commit, Pending, Receipt
from natsoc._tasks import run_together

_LINK_NAMES_BYTES = 128


class Overtaken(Exception):
    """The states that were decided on will never be the stored ones.

    Another command of this process came first, or the stream may have been restored.
    """

    def __init__(self, aggregates: list[Aggregate]) -> None:
        self.aggregates = aggregates


class Moved(Exception):
    """Another writer has changed these aggregates. The first is the one to name."""

    def __init__(self, aggregates: list[Aggregate], *, by_conflict: bool) -> None:
        self.aggregates = aggregates
        self.by_conflict = by_conflict


async def commit(attempt: Attempt, scope: str) -> Receipt:
    """Store the events, guarded by every aggregate that was loaded. `scope` is the key's."""
    session, aggregates, deadline = attempt.session, attempt.aggregates, attempt.deadline
    loaded, caller = aggregates.values(), attempt.caller
    guards, bases = _guards(loaded)
    messages: list[Outgoing] = []
    to_seal: list[tuple[Aggregate, list[Outgoing]]] = []
    for each in loaded:
        if each.chain.users > 1 and not session.admission.may_join_a_chain(deadline):
            raise too_late(each.filter, deadline)
        checked = None
        for version, (subject, data, headers, _, _, _) in enumerate(each.drafts, each.version + 1):
            if subject != checked:
                checked = session.stream.check_subject(subject)
            messages.append((subject, data, {VERSION: str(version), **headers}))
        if each.states.codec.sealing and each.drafts:
            to_seal.append((each, messages[-len(each.drafts) :]))
    generations = await _seal_all(attempt, to_seal) if to_seal else {}
    with session.telemetry.span("commit", count=len(messages)) as trace:
        built = session.build(messages, guards, attempt.key, scope, trace)
        # Confirming that a key has no marker would cost a cached unit a second round trip.
        await session.get_ready(built, guards if attempt.used_cache else built.guards, deadline)
        if overtaken := _find_overtaken(attempt, loaded, caller):
            session.telemetry.count("conflicts")
            raise Overtaken(overtaken)
        # An aggregate's own key needs no search: the next attempt finds it in the history.
        shares = session.may_share(built)
        pending = Decided(built, deadline, scope == STREAM_SCOPE, shares, bases=bases)
        pending.room = session.max_message - built.largest - _LINK_NAMES_BYTES
        steps = _add_steps(pending, loaded, len(messages), generations)
        caller.leave_all()
        try:
            receipt = await session.submit(pending)
        except Conflict as error:
            aggregates[error.filter].chain.most = 1
            others = [aggregates[f] for f in pending.failed_guards if f in aggregates]
            raise Moved([aggregates[error.filter], *others], by_conflict=True) from None
    if receipt is None:
        raise Overtaken([each for each in loaded if each.base] or list(loaded))
    for step in steps:
        if step.now and step.states.snapshots:
            await step.states.save_if_due(session, step.id, step.now, deadline)
    return receipt


async def check(attempt: Attempt) -> None:
    """Return once the states are stored, and were all current at one moment of this call."""
    aggregates = attempt.aggregates.values()
    if overtaken := _find_overtaken(attempt, aggregates, None):
        raise Overtaken(overtaken)
    guards, bases = _guards(aggregates)
    pending = Pending(Commit("", "", guards, []), attempt.deadline, writes={}, bases=bases)
    attempt.caller.leave_all()
    if await attempt.session.submit(pending) is None:
        raise Overtaken([each for each in aggregates if each.base] or list(aggregates))
    heads = pending.heads or {}
    for each in aggregates:
        each.note_base_stored()
    read = pending.unproved if pending.unproved is not None else guards
    if moved := [
        a for a in aggregates if a.filter in read and not a.stored.tip.is_at(heads[a.filter])
    ]:
        raise Moved(moved, by_conflict=False)


async def _seal_all(
    attempt: Attempt, to_seal: list[tuple[Aggregate, list[Outgoing]]]
) -> dict[str, Generations]:
    """New keys are filed only now, so a command that is refused leaves none."""
    attempt.session.admission.under_way += 1
    try:
        if len(to_seal) == 1:
            return {to_seal[0][0].filter: await _seal(attempt, *to_seal[0])}
        after = await run_together(_seal(attempt, *each) for each in to_seal)
        return dict(zip([each.filter for each, _ in to_seal], after, strict=True))
    finally:
        attempt.session.admission.end()


async def _seal(attempt: Attempt, aggregate: Aggregate, messages: list[Outgoing]) -> Generations:
    """Add the encrypted fields to its drafts' messages. Returns the generations after them."""
    sealing, events = aggregate.states.codec.sealing, [(d.event, d.split) for d in aggregate.drafts]
    assert sealing
    # If the bucket was lost, a stale state could file a new key under the name of one in use.
    if not (aggregate.is_fresh or aggregate.base) and needs_new_key(aggregate.generations, events):
        _, head = await attempt.session.head(aggregate.filter, attempt.deadline)
        if overtaken := _find_overtaken(attempt, [aggregate], attempt.caller):
            raise Overtaken(overtaken)
        if not aggregate.stored.tip.is_at(head):
            raise Moved([aggregate], by_conflict=True)
    values, after = await sealing.seal(
        attempt.session, aggregate.id, aggregate.generations, events, attempt.deadline
    )
    for (_, _, headers), value in zip(messages, values, strict=True):
        if value:
            headers[PERSONAL] = value
    return after


def _find_overtaken(
    attempt: Attempt, aggregates: Collection[Aggregate], writer: Caller | None
) -> list[Aggregate]:
    """A `writer` must also give way to a caller that has the turn for its rerun."""
    if attempt.era is not attempt.session.era:
        return list(aggregates)
    overtaken = []
    for each in aggregates:
        holder = each.chain.turn.holder
        gives_way = holder is not writer and holder and holder.insists and writer and each.drafts
        if gives_way or each.chain.newest is not each.newest:
            overtaken.append(each)
    return overtaken


def _guards(aggregates: Collection[Aggregate]) -> tuple[dict[str, int], dict[str, Pending]]:
    guards: dict[str, int] = {}
    bases: dict[str, Pending] = {}
    for each in aggregates:
        guards[each.filter] = each.stored.tip.sequence
        if each.base:  # The log fills in that commit's sequence.
            guards[each.filter], bases[each.filter] = 1, each.base.pending
    return guards, bases


def _add_steps(
    pending: Decided,
    aggregates: Collection[Aggregate],
    events: int,
    generations: Mapping[str, Generations],
) -> list[Step]:
    behind, steps, writes = events, [], {}
    for each in aggregates:
        if drafts := each.drafts:
            writes[each.filter] = behind = behind - len(drafts)
            before, version = each.base or each.stored.tip, each.version + len(drafts)
            after = generations.get(each.filter, NO_GENERATIONS)
            step = Step(
                each.chain, each.states, each.id, before, drafts, version, each.state, behind, after
            )
            step.pending = pending
            each.chain.add(step, each.stored, pending.commit.message_id)
            steps.append(step)
    pending.steps, pending.writes, pending.events = steps, writes, events
    return steps
