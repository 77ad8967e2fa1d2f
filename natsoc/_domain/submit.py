"""Handing an attempt's answer to the log: its commit, or a check if it has nothing to store."""

from collections.abc import Collection
from dataclasses import replace

from natsoc._domain.attempt import Attempt
from natsoc._domain.personal.sealing import needs_new_key
from natsoc._errors import Conflict
from natsoc._format.events import VERSION
from natsoc._format.personal import PERSONAL
from natsoc._format.record import Frame
from natsoc._log.session import Commit, Step, new_check, too_late
from natsoc._tasks import run_together


class Overtaken(Exception):
    """The attempt decided on states that will never be the stored ones.

    Either another command of this process has changed a lane, or a pending commit that the states
    came from has failed, or the stream may have been restored.
    """

    def __init__(self, steps: list[Step]) -> None:
        self.steps = steps


class Moved(Exception):
    """Another writer has changed the aggregates of these steps. An error names the first."""

    def __init__(self, steps: list[Step], others_hold: bool = False) -> None:
        self.steps = steps
        self.others_hold = others_hold
        """Whether the server has just shown the attempt's other lanes to be current."""


async def commit(attempt: Attempt, scope: str) -> Commit:
    """Store the events, guarded by every aggregate that was loaded. `scope` is the key's."""
    session = attempt.session
    deadline = attempt.deadline
    steps = list(attempt.steps.values())
    await _check_tenancy(attempt, steps)
    if attempt.must_seal:
        await _seal_all(attempt, steps)
    guards: dict[str, int] = {}
    messages: list[Frame] = []
    for step in steps:
        if step.base and not session.admission.may_join_a_chain(deadline):
            raise too_late(step.lane.filter, deadline)
        # The true guard is set when the batch is formed. Until then, it matters only whether the
        # guard is 0, which means that the aggregate is new.
        guard = step.tip.sequence
        if not guard and step.base is not None:
            guard = 1
        guards[step.lane.filter] = guard
        version = step.version - len(step.drafts)
        checked = None
        for draft in step.drafts:
            if draft.subject != checked:
                checked = session.stream.check_subject(draft.subject)
            version += 1
            messages.append((draft.subject, draft.data, f"{VERSION}: {version}\r\n{draft.lines}"))
        step.last_event = len(messages)

    with session.telemetry.span("commit", count=len(messages)) as trace:
        built = session.build(messages, guards, attempt.key, scope, trace)
        # Confirming that a key has no marker would cost a cached unit a second round trip.
        await session.get_ready(built, guards if attempt.used_cache else built.guards, deadline)
        await _submit(attempt, built, steps)
    for step in steps:
        if not step.drafts:
            continue
        states = step.view.owner
        if step.is_removed and not built.is_duplicate:
            for snapshots in list(states.all_snapshots):
                await snapshots.drop(session, step.view.id, deadline)
        elif states.snapshots:
            await states.snapshots.save_if_due(session, step.view, deadline)
    return built


async def check(attempt: Attempt) -> None:
    """Return once the attempt's states are stored, and were all current at one moment.

    That moment lies within this call. Otherwise it raises `Moved` or `Overtaken`.
    """
    steps = list(attempt.steps.values())
    for step in steps:
        step.drop_events()
    await _check_tenancy(attempt, steps)
    await _submit(attempt, new_check(), steps)


async def _check_tenancy(attempt: Attempt, steps: list[Step]) -> None:
    """Check `per_tenant` for each aggregate that is cached as new.

    It may have been cached while its store was empty, when there was nothing to check.
    """
    for step in steps:
        if not step.tip.sequence and not step.base and attempt.used_cache:
            await step.view.owner.codec.tenancy.check(attempt.session, attempt.deadline)


async def _submit(attempt: Attempt, commit: Commit, steps: list[Step]) -> None:
    session = attempt.session
    _raise_if_overtaken(attempt, steps)
    if attempt.caller:
        session.turns.decided(attempt.caller, commit)
    try:
        stands = await session.submit(commit, attempt.deadline, steps)
    except Conflict as error:
        failed = dict.fromkeys([error.filter, *commit.failed_guards])
        moved = [attempt.steps[filter] for filter in failed if filter in attempt.steps]
        raise Moved(moved, others_hold=True) from None
    if not stands:
        raise Overtaken([step for step in steps if step.base] or steps)


def _raise_if_overtaken(attempt: Attempt, steps: Collection[Step]) -> None:
    """A lane can have moved only if something has awaited since its step was taken."""
    era = attempt.session.era
    overtaken = []
    for step in steps:
        if step.is_overtaken or step.view.era is not era:
            overtaken.append(step)
    if overtaken:
        if attempt.has_events:
            attempt.session.telemetry.count("conflicts")
        moved = [
            step
            for step in overtaken
            if step.lane.changes_at_read > step.changes and step.view.era is era
        ]
        if moved:
            raise Moved(moved)
        raise Overtaken(overtaken)


async def _seal_all(attempt: Attempt, steps: list[Step]) -> None:
    """Encrypt the personal values. Keys are made only here, so a refused command leaves none."""
    session = attempt.session
    to_seal = [step for step in steps if step.drafts and step.view.owner.codec.sealing]
    with session.admission:
        if attempt.is_unit:
            await run_together(_seal(attempt, step) for step in to_seal)
        else:
            session.turns.hold(attempt.as_caller(), steps[0].lane.filter)
            await _seal(attempt, steps[0])


async def _seal(attempt: Attempt, step: Step) -> None:
    """Add the encrypted fields to the step's drafts, and advance its owners' generations."""
    session = attempt.session
    lane = step.lane
    events = [(draft.event, draft.split) for draft in step.drafts]
    # If the bucket was lost, a stale state could file a new key under the name of one in use.
    may_be_stale = lane.filter not in attempt.fresh and step.base is None
    if may_be_stale and needs_new_key(step.generations, events):
        _, head = await session.head(lane.filter, attempt.deadline)
        _raise_if_overtaken(attempt, [step])
        if not step.tip.is_at(head):
            lane.is_stale = True
            raise Moved([step])
    values, step.generations = await step.view.owner.codec.sealing.seal(
        session, step.view.id, step.generations, events, attempt.deadline
    )
    step.drafts = [
        replace(draft, lines=f"{draft.lines}{PERSONAL}: {value}\r\n") if value else draft
        for draft, value in zip(step.drafts, values, strict=True)
    ]
