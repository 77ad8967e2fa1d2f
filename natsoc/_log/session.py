"""The one interface to the log. The layers above read and write through a `Session` alone."""

import sys
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar
from weakref import WeakValueDictionary

from anyio.lowlevel import checkpoint_if_cancelled

from natsoc._errors import Conflict, InvalidInput, Unavailable, Unsupported
from natsoc._format.buckets import default_bucket
from natsoc._format.gaps import GAPS
from natsoc._format.keys import Key
from natsoc._format.record import Frame, Outgoing, Record, to_frames
from natsoc._format.tokens import Position
from natsoc._log.admission import Admission, too_late
from natsoc._log.read.commits import check_not_torn, ends_torn
from natsoc._log.read.continuity import Replaced
from natsoc._log.read.era import Era
from natsoc._log.read.feed import Feed
from natsoc._log.read.gaps import Gaps, gaps_filter
from natsoc._log.read.hub import Hub, PartPages, PartsOf, SharedTail
from natsoc._log.read.listing import subjects_under
from natsoc._log.read.reader import Head, Reader, watch_writes
from natsoc._log.read.replay import Replay
from natsoc._log.read.scan import Scan
from natsoc._log.read.whole_tail import WholeTail
from natsoc._log.write.commit import Commit, Guards, build, lone_marker, new_check
from natsoc._log.write.key_index import Entries, Hints, KeyIndex, collect_keys
from natsoc._log.write.lane import NO_EVENTS, Lane, Step, Tip, View
from natsoc._log.write.lookup import failed_guards
from natsoc._log.write.refusals import Refusals
from natsoc._log.write.repeats import Repeats
from natsoc._log.write.sequencer import Sequencer
from natsoc._log.write.turns import Caller, Turns
from natsoc._telemetry import Telemetry, logger
from natsoc._time import Deadline
from natsoc._wire.api import Api
from natsoc._wire.bucket import Bucket
from natsoc._wire.denials import Denied
from natsoc._wire.stream import Stream

__all__ = [
    "NO_EVENTS",
    "Bucket",
    "Caller",
    "Commit",
    "Entries",
    "Era",
    "Feed",
    "Gaps",
    "Hints",
    "KeyIndex",
    "Lane",
    "Replaced",
    "Scan",
    "Session",
    "Step",
    "Stream",
    "Tip",
    "View",
    "collect_keys",
    "new_check",
    "too_late",
    "watch_writes",
]

T = TypeVar("T")


class Session:
    """A log while it is connected: its parts, and the operations that need several of them."""

    def __init__(self, api: Api, stream: Stream) -> None:
        connection = api.connection
        reader = Reader(api, stream)
        self.connection = connection
        """For plain NATS messages, which are not stored, and for tasks that end with the log."""
        self.reader = reader
        """Reads single messages from the stream's leader."""
        self.absences = reader.absences
        self.api = reader.api
        self.telemetry = _choose_telemetry(stream.name, api)
        self._jetstream = api
        self._look = reader.look
        self._look.on_renewal = self._take_look
        self._take_look()
        self._buckets: dict[str, Bucket] = {}
        self._hubs: dict[str, Hub] = {}
        self._has_warned_of_size = False

        # The write path.
        self.admission = Admission(stream.name, connection.pace, connection.timeout)
        self.lanes: WeakValueDictionary[str, Lane] = WeakValueDictionary()
        self.turns = Turns(reader, self.lanes)
        self._sequencer = Sequencer(reader, self.admission, self.telemetry)
        self.submit = self._sequencer.write
        self.repeats = Repeats(reader, self._sequencer.unsettled)
        self.refusals = Refusals(reader, self._sequencer.unsettled, self.write_built)

        # Nearly every call needs these two.
        self.deadline = reader.deadline
        self.position = partial(Position, stream.origin)

        # The read path's classes and functions, bound to this stream.
        self.scan = partial(Scan, reader)
        self.whole_tail = partial(WholeTail, Hub(reader, ">"), reader)
        self.replay = partial(Replay, reader)
        self.follow = partial(Feed, reader)
        self.subjects = partial(subjects_under, reader)
        self.gaps = partial(Gaps, reader)
        self.gaps_filter = gaps_filter(reader)
        self.check_not_torn = partial(check_not_torn, reader)
        self.failed_guards = partial(failed_guards, reader)
        self.look_again = reader.look.wait_for_new

    @property
    def max_payload(self) -> int:
        return self.connection.client.max_payload

    @property
    def max_batch(self) -> int:
        """The most messages that one write can have, as far as is known."""
        return self._sequencer.limit.messages

    def _take_look(self) -> None:
        """Copy what calls need from the latest look. On an idle log, that look can be old."""
        self.stream = self._look.stream
        self.era = self._look.era
        self.max_message = self.reader.max_message

    def is_ready(self) -> bool:
        """Whether a write can skip `ready`. Asking also renews a look that is getting old."""
        return self._look.is_recent() and not self.stream.unfit

    async def ready(self, deadline: Deadline) -> None:
        """Wait for a recent look, and raise if it finds the stream unfit."""
        await self._look.wait(deadline)
        await self.reader.check_fit(deadline)

    async def checked(self, check: Callable[[Stream], T], deadline: Deadline) -> T:
        """Run `check` on the stream's settings. If it fails on an old look, try a new one."""
        try:
            return check(self.stream)
        except (InvalidInput, Unsupported):
            if self._look.is_recent():
                raise
        await self._look.wait(deadline)
        return check(self.stream)

    async def check_filter(self, filter: str, deadline: Deadline) -> None:
        await self.checked(lambda stream: stream.check_guard_filter(filter), deadline)

    async def head(self, filter: str, deadline: Deadline, at_least: int = 0) -> Head:
        """Read a head as the first request of a call, which also checks that the stream is fit."""
        head = await self.reader.head(filter, deadline, at_least)
        if self.stream.unfit:
            await self.reader.check_fit(deadline)
        return head

    async def admitted_head(self, filter: str, deadline: Deadline) -> Head:
        """`head` with the wait for admission, for a call that reads nothing else."""
        if self.admission.must_wait:
            await self.admission.wait(deadline)
        with self.admission:
            return await self.head(filter, deadline)

    def lane(self, filter: str) -> Lane:
        lane = self.lanes.get(filter)
        if lane is None:
            lane = self.lanes[filter] = Lane(filter)
        return lane

    async def write(
        self,
        messages: Sequence[Outgoing],
        guards: dict[str, int],
        key: Key | None,
        scope: str,
        deadline: Deadline,
    ) -> Commit:
        """Store `messages` as one commit, if every guard holds; else raise `Conflict`.

        `scope` is the scope of `key`. A command does not come here: it takes the same steps itself,
        since it also has lanes.
        """
        frames = to_frames(messages)
        with self.telemetry.span("commit", count=len(frames)) as trace:
            commit = self.build(frames, guards, key, scope, trace)
            if self.admission.must_wait:
                await self.admission.wait(deadline)
            if key and key.generated:
                with self.admission:
                    commit.end, deadline = await self.repeats.search(key, commit.subject, deadline)
                commit.is_duplicate = commit.end > 0
            if not commit.is_duplicate:
                await self.get_ready(commit, commit.guards, deadline)
                try:
                    await self.submit(commit, deadline)
                except Conflict:
                    if not key or not await self._is_repeat(commit, key, deadline):
                        raise
            if commit.is_duplicate:
                await self.repeats.check_fingerprint(key, commit.end, deadline)
            return commit

    async def _is_repeat(self, commit: Commit, key: Key, deadline: Deadline) -> bool:
        """Whether a commit that met a conflict is a repeat. If so, it gets the first outcome."""
        if await self.refusals.prepare(key, deadline.began, deadline, commit.guards):
            commit.end = await self.repeats.find(key, commit.subject, deadline)
            commit.is_duplicate = commit.end > 0
        return commit.is_duplicate

    def build(
        self,
        messages: Sequence[Frame],
        guards: dict[str, int],
        key: Key | None,
        scope: str,
        trace: Mapping[str, str] | None,
    ) -> Commit:
        stream = self.stream
        commit = build(stream, messages, guards, key, scope, self.max_message, trace)
        if trace:
            self.telemetry.sending(commit.id, messages)
        if key and not stream.duplicate_window and not commit.moves_a_guard:
            raise stream.no_duplicate_window("an unguarded write")
        if commit.largest > stream.largest_readable and not self._has_warned_of_size:
            self._warn_of_size()
        return commit

    async def get_ready(self, commit: Commit, guards: Guards, deadline: Deadline) -> None:
        """Make the checks that come before any write. Usually none of them has to wait.

        For each of `guards` that is 0, the server has to confirm that nothing matches.
        """
        if self.stream.read_only:
            raise self.stream.read_only_error()
        if 0 in guards.values():
            filters = [each for each, sequence in guards.items() if not sequence and each != ">"]
            with self.admission:
                await self.reader.absences.check_readable(filters, deadline)
        await checkpoint_if_cancelled()
        if not self.is_ready():
            await self.ready(deadline)
        if self.stream.can_tear_batches and len(commit.frames) > 1:
            await self.reader.wait_to_send_batch(deadline)

    def _warn_of_size(self) -> None:
        self._has_warned_of_size = True
        logger.warning(
            "%s, and one was just written; keep messages smaller, or raise max_payload on the leaf",
            self.stream.describe_leaf_limit(),
        )

    async def write_built(self, commit: Commit, deadline: Deadline) -> int:
        """Store a commit that was built elsewhere, as for a bulk load. Returns where it ends."""
        await self.get_ready(commit, {}, deadline)
        await self.submit(commit, deadline)
        return commit.end

    async def write_gap_marker(self, data: bytes, deadline: Deadline) -> int:
        """Store one marker of a record of gaps, and return its sequence."""
        return await self.write_built(lone_marker(self.stream.marker(GAPS), data), deadline)

    async def delete(self, sequences: Sequence[int], deadline: Deadline) -> None:
        """Delete messages. One that is gone already is no error."""
        if refusals := await self.api.delete(sequences, deadline):
            for record in await self.reader.records_at(list(refusals), deadline):
                if record:
                    raise refusals[record.sequence]

    async def find_torn_end(self) -> Record | None:
        """The stream's newest record, if the stream ends inside that record's commit."""
        if self.stream.copies_others:
            return None
        deadline = self.deadline()
        try:
            _, newest = await self.head(">", deadline)
        except Denied:
            return None  # Each call that needs the permission will say so.
        return newest if newest and await ends_torn(self.reader, newest, deadline) else None

    def follow_part(
        self,
        whole: str,
        parts_of: PartsOf,
        filter: str,
        pages: PartPages | None,
        after: Position | int | None,
    ) -> Feed:
        """A feed of `filter`, which shares one consumer with all others under the filter `whole`.

        `filter` is either `whole` itself, or one of the narrower filters that `parts_of` gives.
        """
        if whole not in self._hubs:
            self._hubs[whole] = Hub(self.reader, whole, parts_of)
        return self.follow(filter, after, partial(SharedTail, self._hubs[whole], pages))

    def bucket(self, purpose: str, name: str | None) -> Bucket:
        """A key-value bucket beside the stream, created at its first write."""
        name = name or default_bucket(purpose, self.stream.name)
        if name not in self._buckets:
            self._buckets[name] = Bucket(self._jetstream, name, lambda: self.stream.replicas)
        return self._buckets[name]

    async def read_bucket(
        self, bucket: Bucket, stream: Stream, last: int, deadline: Deadline, after: int = 0
    ) -> AsyncGenerator[tuple[str, Record]]:
        """Each key with its value, up to the revision `last`. `stream` describes the bucket.

        `deadline` is for the first page. The timeout starts again for each later one.
        """
        # In a stream with gaps, the server walks a whole file for each page, to count what is left.
        scan = Scan(Reader(self._jetstream, stream), ">", after, last, page_scale=4)
        try:
            while records := await scan.page(deadline):
                for record in records:
                    yield bucket.key_of(record), record
                deadline = self.deadline()
        except Replaced:
            raise Unavailable(f"bucket {bucket.name} was created anew as it was read") from None

    async def list_bucket(self, bucket: Bucket, stream: Stream, filter: str) -> AsyncIterator[str]:
        """Each key that matches `filter`, at least once. None is missing that `stream` counted."""
        reader = Reader(self._jetstream, stream)
        reader.note_seen(stream.last_sequence)
        async for subject in subjects_under(reader, bucket.prefix + filter):
            yield subject.removeprefix(bucket.prefix)


def _choose_telemetry(stream: str, api: Api) -> Telemetry:
    """An application that has set up OpenTelemetry has imported it; others pay no import."""
    if "opentelemetry.trace" in sys.modules or "opentelemetry.metrics" in sys.modules:
        from natsoc._otel import for_stream

        return for_stream(stream, api.connection.client)
    return Telemetry()
