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
    """The states that were decided on will never be the stored ones.

    Another command of this process has changed a lane, a pending commit that they came from has
    failed, or the stream may have been restored.
    """

    def __init__(self, steps: list[Step]) -> None:
        self.steps = steps


class Moved(Exception):
    """Another writer has changed the aggregates of these steps. The first is the one to name."""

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
        # Until its batch is formed, all that matters is whether a guard is 0.
        guards[step.lane.filter] = step.tip.sequence or int(step.base is not None)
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
        if step.drafts and step.is_removed and not built.is_duplicate:
            for snapshots in list(step.view.owner.all_snapshots):
                await snapshots.drop(session, step.view.id, deadline)
        elif step.drafts and (snapshots := step.view.owner.snapshots):
            await snapshots.save_if_due(session, step.view, deadline)
    return built


async def check(attempt: Attempt) -> None:
    """Return once the states are stored, and were all current at one moment of this call."""
    steps = list(attempt.steps.values())
    for step in steps:
        step.drop_events()
    await _check_tenancy(attempt, steps)
    await _submit(attempt, new_check(), steps)


async def _check_tenancy(attempt: Attempt, steps: list[Step]) -> None:
    """An aggregate may have been cached as new while its store had no first event to go by."""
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
        moved = [s for s in overtaken if s.lane.changes_at_read > s.changes and s.view.era is era]
        raise Moved(moved) if moved else Overtaken(overtaken)


async def _seal_all(attempt: Attempt, steps: list[Step]) -> None:
    """New keys are filed only now, so a command that is refused leaves none."""
    session = attempt.session
    to_seal = [step for step in steps if step.drafts and step.view.owner.codec.sealing]
    with session.admission:
        if attempt.is_unit:
            await run_together(_seal(attempt, step) for step in to_seal)
        else:
            session.turns.hold(attempt.as_caller(), steps[0].lane.filter)
            await _seal(attempt, steps[0])


async def _seal(attempt: Attempt, step: Step) -> None:
    """Add the encrypted fields to its drafts, and move its generations on."""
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
