"""States saved as JSON, so that a long history need not be read from its start."""

import logging
from dataclasses import is_dataclass
from hashlib import sha256
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple
from zlib import crc32

from pydantic import BaseModel, TypeAdapter
from pydantic_core import to_json

from natsoc._checks import check_count
from natsoc._domain.history.isolation import S
from natsoc._domain.history.tip import Tip
from natsoc._errors import InvalidInput
from natsoc._format.buckets import check_bucket_name, key_token
from natsoc._format.links import HistoryLinks
from natsoc._format.tokens import Position
from natsoc._log.session import Bucket, Session
from natsoc._time import Deadline

if TYPE_CHECKING:
    from typing_extensions import TypeForm


KEYS_KEPT = 1000
_logger = logging.getLogger("natsoc")


class Written(NamedTuple):
    """What a commit added to an aggregate."""

    version: int
    length: int
    end: int
    """The sequence at which the whole commit ends."""


class _Document(BaseModel):
    format: Literal[1]
    shape: str
    version: int
    position: Position
    event_id: str
    links: str
    keys: dict[str, Written]
    state: str


class Snapshots(Generic[S]):
    """Save a repository's states, of type `state`, every so many events, in a key-value bucket.

    Raise `revision` whenever `evolve` changes its answer. A snapshot that is missing, damaged,
    outdated or from another history is ignored.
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

    def __init__(self, settings: Snapshots[S], store: str) -> None:
        self.every = settings._every
        self._bucket_name = settings._bucket
        try:
            self._adapter: TypeAdapter[S] = TypeAdapter(settings._state)
            schema = self._adapter.json_schema()
        except Exception as error:
            raise InvalidInput(
                f"pydantic cannot keep {settings._state} as JSON: {error}"
            ) from error
        # A state that gained a field with a default would still read, and be wrong.
        self._shape = sha256(to_json(schema)).hexdigest()[:16]
        name = key_token(getattr(settings._state, "__name__", "state"))
        self._prefix, self._suffix = f"{key_token(store)}.", f".{name}.{settings._revision}"

    async def load(
        self, session: Session, id: str, deadline: Deadline
    ) -> tuple[Tip, S, dict[str, Written]] | None:
        try:
            entry = await self._bucket(session).get(self._key(id), _brief(session, deadline))
            return self._decode(session, entry.data) if entry and entry.data else None
        except Exception as error:
            _logger.warning("ignoring the snapshot %s: %s", self._key(id), error)
            return None

    async def save(
        self,
        session: Session,
        id: str,
        tip: Tip,
        state: S,
        keys: dict[str, Written],
        deadline: Deadline,
    ) -> None:
        try:
            value = self._encode(session.position(tip.sequence), tip, state, keys)
            await self._bucket(session).put(self._key(id), value, _brief(session, deadline))
        except Exception as error:
            _logger.warning("could not save the snapshot %s: %s", self._key(id), error)

    def _encode(self, position: Position, tip: Tip, state: S, keys: dict[str, Written]) -> bytes:
        text = self._adapter.dump_json(state, by_alias=True, round_trip=True, warnings="error")
        if self._adapter.validate_json(text) != state:
            raise ValueError("the state would not read back from JSON as it is")
        kept = [(key, written) for key, written in keys.items() if written.version <= tip.version]
        document = _Document(
            format=1,
            shape=self._shape,
            version=tip.version,
            position=position,
            event_id=tip.event_id,
            links=tip.links.header(1),
            keys=dict(kept[-KEYS_KEPT:]),
            state=text.decode(),
        )
        return _seal(document.model_dump_json().encode()[1:])

    def _decode(self, session: Session, value: bytes) -> tuple[Tip, S, dict[str, Written]] | None:
        if value != _seal(value.partition(b",")[2]):
            raise ValueError("its checksum is wrong")
        document = _Document.model_validate_json(value)
        sequence = document.position.sequence
        parsed = HistoryLinks.parse(document.links.encode(), sequence + 1, document.version + 1)
        # A stream rebuilt from an edited export can have the same sequences and event ids.
        same_stream = document.position == session.position(sequence)
        if document.shape != self._shape or parsed is None or not same_stream:
            return None
        tip = Tip(document.version, sequence, document.event_id, parsed[0])
        return tip, self._adapter.validate_json(document.state), document.keys

    def _key(self, id: str) -> str:
        return f"{self._prefix}{key_token(id)}{self._suffix}"

    def _bucket(self, session: Session) -> Bucket:
        return session.bucket("snapshots", self._bucket_name)


def _seal(rest: bytes) -> bytes:
    return b'{"crc":"%08x",%b' % (crc32(rest), rest)


def _brief(session: Session, deadline: Deadline) -> Deadline:
    return Deadline(min(session.max_silence, deadline.remaining / 2))
