"""States saved as JSON, so that a long history need not be read from its start."""

from dataclasses import is_dataclass
from hashlib import sha256
from typing import TYPE_CHECKING, Any, Generic

from pydantic import BaseModel, TypeAdapter
from pydantic_core import to_json

from natsoc._checks import check_count
from natsoc._domain.codec import Codec
from natsoc._domain.digest.folds import FoldDigest
from natsoc._domain.history import saved_hints
from natsoc._domain.history.fold import Fold
from natsoc._domain.history.isolation import Isolated, S
from natsoc._domain.values.losses import find_losses
from natsoc._domain.values.zones import name_zones, with_zones
from natsoc._errors import InvalidInput
from natsoc._format.buckets import check_bucket_name
from natsoc._format.keys import KeyedCommit
from natsoc._format.links import HistoryLinks
from natsoc._format.snapshots import Snapshot, keys_of, snapshot_key
from natsoc._format.zones import Zones
from natsoc._log.session import Bucket, Hints, KeyIndex, Session, Tip, View
from natsoc._tasks import run_together, run_with_timeout
from natsoc._telemetry import Warnings, logger
from natsoc._time import Deadline

if TYPE_CHECKING:
    from typing_extensions import TypeForm


class Snapshots(Generic[S]):
    """Makes a repository save each state as JSON, so that a load reads only the later events.

    `state` is the type of the states. A snapshot is saved in the key-value `bucket` once `every`
    events have followed the last one.

    A snapshot is used only by the code that made it. Its key has a digest of `initial`, `evolve`,
    the events, and all the application's code that these reach. Raise `revision` after a change
    that the digest cannot see, such as one in a library or a data file. With `digest=False`, raise
    it after every change.

    A snapshot that is missing, damaged or from another history is ignored. A state that JSON would
    alter is not saved: it must keep its types, attributes, shared parts and settings such as
    `maxlen`.
    """

    def __init__(
        self,
        state: "TypeForm[S]",
        *,
        every: int = 200,
        revision: int = 1,
        bucket: str | None = None,
        digest: bool = True,
    ) -> None:
        if not isinstance(digest, bool):
            raise InvalidInput(f"digest takes True or False, not {digest!r:.60}")
        if isinstance(state, BaseModel) or (is_dataclass(state) and not isinstance(state, type)):
            raise InvalidInput(f"Snapshots takes the state's type: {type(state).__name__}")
        self._every = check_count("every", every, least=1)
        self._revision = check_count("revision", revision, least=1)
        self._bucket = check_bucket_name(bucket)
        self._state: Any = state
        self._digest = digest


class SnapshotStore(Generic[S]):
    """The snapshots of one repository. No failure here ever fails a call."""

    def __init__(
        self,
        settings: Snapshots[S],
        codec: Codec[Any],
        fold: Fold[S, Any],
        isolate: type[Isolated[S]],
    ) -> None:
        self.every = settings._every
        self.bucket_name = settings._bucket
        kind = settings._state
        try:
            self._adapter: TypeAdapter[S] = TypeAdapter(kind)
            schema = self._adapter.json_schema()
        except Exception as error:
            raise InvalidInput(f"pydantic cannot keep {kind} as JSON: {error}") from error
        # A snapshot has a hash of the state's schema. If the state gained a field with a default,
        # an old snapshot would still be valid, and be wrong.
        shape = _without_docstrings(schema) if settings._digest else schema
        self._shape = sha256(to_json(shape)).hexdigest()[:16]
        self._settings = settings
        self._codec = codec
        self._warnings = Warnings()
        self._isolate = isolate
        self._name: str = getattr(kind, "__name__", "state")
        self.digest: FoldDigest | None = None
        if settings._digest:
            otherwise = f"no other process will use the Snapshots of store {codec.store}"
            self.digest = FoldDigest([fold.initial, fold.evolve], codec.classes, kind, otherwise)

    async def load(self, session: Session, view: View, deadline: Deadline) -> View | None:
        """Fill in an empty view, if there is a snapshot that can be used."""
        key = self._key(view.id)
        try:
            entry = await self._bucket(session).get(key, _brief(session, deadline), confirm=False)
            saved = Snapshot.from_bytes(entry.data) if entry and entry.data else None
            # A stream rebuilt from an edited export can have the same sequences and event ids.
            if not saved or not session.stream.origin.owns(saved.position):
                return None
            sequence = saved.position.sequence
            parsed = HistoryLinks.parse(saved.links.encode(), sequence + 1, saved.version + 1)
            if not parsed or saved.shape != self._shape or not saved.exact:
                return None
            state = self._adapter.validate_json(saved.state)
            view.state = self._isolate(with_zones(state, saved.zones) if saved.zones else state)
            view.tip = Tip(saved.version, sequence, saved.event_id, parsed[0])
            view.keys = KeyIndex(dict(saved.keys), saved_hints.hints_in(saved))
            view.saved = saved.version
            return view
        except Exception as error:
            logger.warning("ignoring the snapshot %s: %s", key, error)
            return None

    async def read_hints(
        self, session: Session, id: str, hints: Hints, deadline: Deadline
    ) -> Deadline:
        """Read the unread chunks of hints, and return the deadline, which many chunks renew.

        A chunk that the bucket does not give stays unread.
        """
        try:
            for some in saved_hints.in_groups(hints.unread):
                brief = _brief(session, deadline)
                await saved_hints.read(
                    self._bucket(session), self._codec.store, id, hints, some, brief
                )
                if len(some) == saved_hints.GROUP:
                    deadline = session.deadline()
        except Exception as error:
            logger.warning("ignoring the keys of the snapshot %s: %s", self._key(id), error)
        return deadline

    async def save_if_due(self, session: Session, view: View, deadline: Deadline) -> None:
        tip = view.tip
        if tip.version - view.saved < self.every or tip.is_removed or session.stream.read_only:
            return
        if view.era is not session.era or tip.sequence < view.lane.tip.sequence:
            return
        bucket = self._bucket(session)
        key = self._key(view.id)
        view.saved = tip.version
        try:
            written = self._write_state(view.state.value, key)
            if written is None:
                return
            text, zones = written
            links = tip.links.without_runs() if tip.links.is_long else tip.links
            keys = {id: KeyedCommit(*entry) for id, entry in view.keys.oldest_first()}
            brief = _brief(session, deadline)
            older = await saved_hints.save(
                bucket, self._codec.store, view.id, view.keys.older, brief
            )
            snapshot = Snapshot(
                format=2 if zones else 1,
                shape=self._shape,
                version=tip.version,
                position=session.position(tip.sequence),
                event_id=tip.event_id,
                links=links.header(1),
                keys={id: commit for id, commit in keys.items() if commit.version <= tip.version},
                older_keys=older,
                state=text.decode(),
                zones=zones,
                exact=True,
            )
            await bucket.put(key, snapshot.to_bytes(), _brief(session, deadline))
        except Exception as error:
            logger.warning("could not save the snapshot %s: %s", key, error)

    async def drop(self, session: Session, id: str, deadline: Deadline) -> None:
        """Delete a removed aggregate's snapshots, whatever code made them.

        If this fails, a purge deletes them later.
        """
        bucket = self._bucket(session)
        own = keys_of(self._codec.store, id)
        brief = _brief(session, deadline)

        async def delete_all() -> None:
            stream = await bucket.find(brief)
            if not stream:
                return
            keys = {key async for key in session.list_bucket(bucket, stream, own)}
            if keys:
                await run_together(bucket.delete(key, brief, revision=None) for key in keys)

        try:
            await run_with_timeout(delete_all(), brief.remaining)
        except Exception as error:
            logger.warning("could not drop the snapshots %s: %r", own, error)

    def _write_state(self, state: S, key: str) -> tuple[bytes, Zones] | None:
        """The state's JSON and its zones, or `None` if it would not read back exactly."""
        text = self._adapter.dump_json(state, by_alias=True, round_trip=True, warnings="error")
        again = self._adapter.validate_json(text)
        zones: Zones = {}
        loss = next(find_losses(state, again, self._name, sharing=True), None)
        if loss:
            zones = name_zones(state, again)
        if zones:
            again = with_zones(again, zones)
            loss = next(find_losses(state, again, self._name, sharing=True), None)
        if loss:
            self._warnings.once(
                f"could not save the snapshot {key}, nor any like it: {loss}; declare a type that "
                "keeps it, or restore it in a validator",
                about=loss.field,
            )
            return None
        return text, zones

    def _bucket(self, session: Session) -> Bucket:
        return session.bucket("snapshots", self.bucket_name)

    def _key(self, id: str) -> str:
        digest = self.digest.read() if self.digest else None
        return snapshot_key(self._codec.store, id, self._name, self._settings._revision, digest)


def _without_docstrings(schema: object) -> object:
    if isinstance(schema, list):
        return list(map(_without_docstrings, schema))
    if not isinstance(schema, dict):
        return schema
    return {
        name: _without_docstrings(part)
        for name, part in schema.items()
        if name != "description" or not isinstance(part, str)
    }


def _brief(session: Session, deadline: Deadline) -> Deadline:
    """A short deadline for the bucket, which leaves the call time to do without a snapshot."""
    return Deadline.after(min(session.connection.max_silence, deadline.remaining / 2))
