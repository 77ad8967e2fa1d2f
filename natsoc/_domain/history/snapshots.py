"""States saved as JSON, so that a long history need not be read from its start."""

from dataclasses import is_dataclass
from functools import partial
from hashlib import sha256
from typing import TYPE_CHECKING, Any, Generic

from pydantic import BaseModel, TypeAdapter
from pydantic_core import to_json

from natsoc._checks import check_count
from natsoc._domain.history.isolation import Isolated, S
from natsoc._domain.values.losses import find_losses
from natsoc._errors import InvalidInput
from natsoc._format.buckets import SNAPSHOT_KEYS, Snapshot, check_bucket_name, snapshot_key
from natsoc._format.keys import KeyedCommit
from natsoc._format.links import HistoryLinks
from natsoc._log.session import KeyIndex, Session, Tip, View
from natsoc._telemetry import Warnings, logger
from natsoc._time import Deadline

if TYPE_CHECKING:
    from typing_extensions import TypeForm


class Snapshots(Generic[S]):
    """Save a repository's states, of type `state`, every so many events, in a key-value bucket.

    Raise `revision` whenever `evolve` changes its answer. A snapshot that is missing, damaged,
    outdated or from another history is ignored. A state that JSON would alter is not saved:
    it must keep its types, time zones, attributes, shared parts and settings such as `maxlen`.
    """

    def __init__(
        self,
        state: "TypeForm[S]",
        *,
        every: int = 200,
        revision: int = 1,
        bucket: str | None = None,
    ) -> None:
        if isinstance(state, BaseModel) or (is_dataclass(state) and not isinstance(state, type)):
            raise InvalidInput(f"Snapshots takes the state's type: {type(state).__name__}")
        self._every = check_count("every", every, least=1)
        self._revision = check_count("revision", revision, least=1)
        self._bucket = check_bucket_name(bucket)
        self._state: Any = state


class SnapshotStore(Generic[S]):
    """The snapshots of one repository. No failure here ever fails a call."""

    def __init__(self, settings: Snapshots[S], store: str, isolate: type[Isolated[S]]) -> None:
        self.every, self.bucket_name, kind = settings._every, settings._bucket, settings._state
        try:
            self._adapter: TypeAdapter[S] = TypeAdapter(kind)
            schema = self._adapter.json_schema()
        except Exception as error:
            raise InvalidInput(f"pydantic cannot keep {kind} as JSON: {error}") from error
        # A state that gained a field with a default would still read, and be wrong.
        self._shape = sha256(to_json(schema)).hexdigest()[:16]
        self._warnings = Warnings()
        self._isolate = isolate
        self._name = name = getattr(kind, "__name__", "state")
        self._key = partial(snapshot_key, store, state_type=name, revision=settings._revision)

    async def load(self, session: Session, view: View, deadline: Deadline) -> View | None:
        """Fill in an empty view, if there is a snapshot that can be used."""
        bucket = session.bucket("snapshots", self.bucket_name)
        key = self._key(view.id)
        try:
            entry = await bucket.get(key, _brief(session, deadline), confirm=False)
            saved = Snapshot.from_bytes(entry.data) if entry and entry.data else None
            # A stream rebuilt from an edited export can have the same sequences and event ids.
            if not saved or not session.stream.origin.owns(saved.position):
                return None
            sequence = saved.position.sequence
            parsed = HistoryLinks.parse(saved.links.encode(), sequence + 1, saved.version + 1)
            if not parsed or saved.shape != self._shape or not saved.exact:
                return None
            view.state = self._isolate(self._adapter.validate_json(saved.state))
            view.tip = Tip(saved.version, sequence, saved.event_id, parsed[0])
            view.keys = KeyIndex(keeps_older=False, latest=dict(saved.keys))
            view.saved = saved.version
            return view
        except Exception as error:
            logger.warning("ignoring the snapshot %s: %s", key, error)
            return None

    async def save_if_due(self, session: Session, view: View, deadline: Deadline) -> None:
        tip = view.tip
        is_due = tip.version - view.saved >= self.every and not session.stream.read_only
        if not is_due or view.era is not session.era or tip.sequence < view.lane.tip.sequence:
            return
        bucket = session.bucket("snapshots", self.bucket_name)
        key = self._key(view.id)
        state = view.state.value
        view.saved = tip.version
        try:
            text = self._adapter.dump_json(state, by_alias=True, round_trip=True, warnings="error")
            again = self._adapter.validate_json(text)
            if loss := next(find_losses(state, again, self._name, sharing=True), None):
                return self._warnings.once(
                    f"could not save the snapshot {key}, nor any like it: {loss}; declare a type "
                    "that keeps it, or restore it in a validator",
                    about=loss.field,
                )
            commits = [(id, KeyedCommit(*entry)) for id, entry in view.keys.oldest_first()]
            keys = [(id, commit) for id, commit in commits if commit.version <= tip.version]
            snapshot = Snapshot(
                format=1,
                shape=self._shape,
                version=tip.version,
                position=session.position(tip.sequence),
                event_id=tip.event_id,
                links=(tip.links.without_runs() if tip.links.is_long else tip.links).header(1),
                keys=dict(keys[-SNAPSHOT_KEYS:]),
                state=text.decode(),
                exact=True,
            )
            await bucket.put(key, snapshot.to_bytes(), _brief(session, deadline))
        except Exception as error:
            logger.warning("could not save the snapshot %s: %s", key, error)


def _brief(session: Session, deadline: Deadline) -> Deadline:
    """A slow bucket must leave the call time to do without it."""
    return Deadline.after(min(session.max_silence, deadline.remaining / 2))
