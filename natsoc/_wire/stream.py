"""A stream as the server describes it, and the checks that come before sending to it."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from natsoc._checks import check_count
from natsoc._errors import InvalidInput, Unsupported
from natsoc._format import subjects
from natsoc._format.commits import marker_subject
from natsoc._format.tokens import Origin, Position
from natsoc._wire import fitness, tap
from natsoc._wire.api import Api, Json
from natsoc._wire.cures import LOWERED_SIZE, Cures
from natsoc._wire.fitness import Finding, Needs
from natsoc._wire.leadership import Leadership


class Route(NamedTuple):
    """How a client reaches a stream."""

    domain: str | None = None
    leaf_payload: int = 0
    """For a stream outside the connected server's cluster, the largest reply that a link to a leaf
    node takes. A larger one closes that link, for all its users."""

    @classmethod
    def of(cls, api: Api, info: Json) -> Self:
        client = api.connection.client
        here = tap.server_info(client)
        there = info.get("cluster") or {}
        same_server = there.get("leader") == here.get("server_name")
        same_cluster = there.get("name") and there["name"] == here.get("cluster")
        if same_server or same_cluster or not there:
            return cls(api.domain)
        return cls(api.domain, leaf_payload=client.max_payload)

    @property
    def largest_readable(self) -> int:
        """The size of the largest message whose reply the route can carry.

        The leader sends a message as base64, within JSON that also has its subject.
        """
        return (self.leaf_payload - 4500) * 3 // 4 if self.leaf_payload else 2**62


_DIRECT = Route()
_FAR_BEHIND = 10_000
"""While a new replica lacks this many messages, a move cannot end before the next look."""


class Stream:
    """One description of a stream: its settings and its state at that moment."""

    def __init__(self, info: Json, read_only: bool, route: Route = _DIRECT) -> None:
        config = info["config"]
        state = info.get("state", {})
        mirror = config.get("mirror") or {}
        self.name: str = config["name"]
        # The `created` time cannot name an incarnation: it changes on a restore, and on a restart
        # after an update.
        self.incarnation: str | None = (config.get("metadata") or {}).get(fitness.INCARNATION)
        self.origin = Origin.of(self.name, self.incarnation)
        self.created: str = info.get("created", "")
        self.first_sequence: int = state.get("first_seq", 0)
        self.starts_at: int = config.get("first_seq") or 1
        """The sequence that its very first message was given."""
        self.first_time: str = state.get("first_ts", "")
        self.read_only = read_only
        self.route = route
        self.largest_readable = route.largest_readable
        self.cures = Cures(self.name, route.domain)
        self.messages: int = state.get("messages", 0)
        self.subject_count: int = state.get("num_subjects", 0)
        self.is_gapless = not state.get("num_deleted")
        self.last_sequence: int = state.get("last_seq", 0)
        """The last sequence when the server described the stream. It can lie inside a batch that is
        being stored."""
        self.replicas: int = config.get("num_replicas", 1)
        """The configured count. It can change at any time, so a write to one replica takes the same
        care as a write to several."""
        self.leadership = Leadership.of(info)
        self.is_clustered = self.leadership.is_clustered
        self.can_skip_checks = self.is_clustered and (
            self.replicas == 1 or not self.leadership.group
        )
        """As a single replica is scaled up or moved, the server stores the plain messages that are
        in its queue with no check of their guards or ids (seen on 2.14.4 and 2.15.1). It always
        checks a batch."""
        is_leaving_group = self.replicas == 1 and bool(self.leadership.group)
        self.can_tear_batches = is_leaving_group and self.leadership.lag < _FAR_BEHIND
        """A move or a scale-down to one replica ends with the stream leaving its Raft group. The
        server can then drop the first messages of a batch, and acknowledge it as whole (seen on
        2.14.4 and 2.15.1). A single message is stored, or not acknowledged."""
        self.dates_restores = fitness.dates_restores(config)
        self.needs: Needs | None = None
        """What the log that opened the stream asks of it."""
        self.unfit = ""
        """Why the stream no longer meets `needs`, with the cures. Empty while it does."""
        self.retention: str = config.get("retention", "limits")
        is_bounded = max(config.get("max_msgs", 0), config.get("max_bytes", 0)) > 0
        makes_room = is_bounded and config.get("discard") == "old"
        self.drops_old_messages = bool(config.get("max_age")) or makes_room
        self.bytes: int = state.get("bytes", 0)
        self.max_bytes: int = max(config.get("max_bytes", 0), 0)
        self.max_messages: int = max(config.get("max_msgs", 0), 0)
        self.denies_delete = bool(config.get("deny_delete"))
        self.denies_purge = bool(config.get("deny_purge"))
        self.is_sealed = bool(config.get("sealed"))
        self.is_in_memory = config.get("storage") == "memory"
        self.allows_direct = bool(config.get("allow_direct"))
        self.allows_ttl = bool(config.get("allow_msg_ttl"))
        self.per_subject: int = config.get("max_msgs_per_subject", -1)
        self.duplicate_window: float = config.get("duplicate_window", 0) / 1e9
        self.max_message: int = max(config.get("max_msg_size", 0), 0) or 2**62
        self.is_mirror = bool(mirror)
        self.mirrored: str = mirror.get("name", "")
        self.mirrors_part = bool(mirror.get("filter_subject") or mirror.get("subject_transforms"))
        self.has_sources = bool(config.get("sources"))
        self.copies_others = self.is_mirror or self.has_sources
        self._info = info
        self._subjects: list[str] = config.get("subjects") or []
        self.own_subjects = [
            subject for subject in self._subjects if not subject.startswith(subjects.MARKERS)
        ]
        self._accepts = subjects.acceptor(self._subjects)
        self.captures = subjects.matcher(self._subjects)
        self.has_markers = fitness.has_markers(config)

    @classmethod
    def planned(cls, name: str, subjects: Sequence[str]) -> Self:
        """A stream as natsoc would create it."""
        return cls({"config": fitness.new_config(name, subjects, 1, {})}, read_only=False)

    def continue_from(self, earlier: "Stream") -> None:
        """Make this description the successor of one that a log has used."""
        self.read_only = earlier.read_only
        self.needs = earlier.needs
        # An edit can drop the metadata, and the log's tokens must not change with that.
        if not self.incarnation:
            self.incarnation = earlier.incarnation
        self.origin = earlier.origin
        if self.needs:
            self.unfit = fitness.refusal(self.needs.check(self._info["config"], self.cures))

    def release_findings(self) -> list[Finding]:
        return list(fitness.check_release(self._info["config"]))

    def health_findings(self) -> list[Finding]:
        findings = list(fitness.check_health(self._info, self.cures))
        if self.max_message > self.largest_readable:
            edit = self.cures.edit("--max-msg-size", str(self.largest_readable))
            cure = f"refuse larger ones ({LOWERED_SIZE}) with: {edit}"
            findings.append(Finding(False, self.describe_leaf_limit(), cure))
        return findings

    def describe_leaf_limit(self) -> str:
        return (
            f"stream {self.name} is reached through a leaf node, whose link closes when a message "
            f"of over {self.largest_readable:,} bytes (three quarters of max_payload) is read"
        )

    def check_quorum(self) -> None:
        self.leadership.check_quorum(self.name)

    def read_only_error(self) -> Unsupported:
        return Unsupported(f"log {self.name} is read_only; open it without that to write")

    def no_duplicate_window(self, write: str) -> Unsupported:
        """The refusal of a keyed write whose repeat no guard would stop."""
        return Unsupported(
            f"stream {self.name} has duplicate_window 0, so it cannot recognise the key of "
            f"{write}; set it with: {self.cures.set_window(self._info['config'])}"
        )

    def check_subject(self, subject: str) -> str:
        if type(subject) is str and self._accepts(subject):
            return subject
        subject = subjects.check_subject(subject)
        if subject.startswith(subjects.MARKERS):
            raise InvalidInput(f"subject {subject} is reserved for natsoc's markers; use another")
        if not self.captures(subject):
            if self.read_only:
                raise self.read_only_error()
            raise self._outside("subject", subject)
        return subject

    def check_guard_filter(self, filter: str) -> None:
        """The server lets a guard outside the stream pass at 0, which would hide a typo."""
        if self.captures(filter) or self.copies_others:
            return
        if not any(subjects.overlap(filter, subject) for subject in self._subjects):
            raise self._outside("filter", filter)

    def _outside(self, kind: str, text: str) -> InvalidInput:
        own = ", ".join(self.own_subjects) or "none"
        return InvalidInput(
            f"{kind} {text} is outside stream {self.name}, whose subjects are {own}; "
            "correct it, or add to those"
        )

    def marker(self, suffix: str) -> str:
        """The subject of a marker. Raises `Unsupported` if the stream cannot store markers."""
        if not self.has_markers:
            if self.read_only:
                raise self.read_only_error()
            markers = marker_subject(self.name, ">")
            raise Unsupported(
                f"stream {self.name} lacks the subject {markers}, which natsoc needs for a "
                "transaction's key and for more guards than its messages can carry; add it with: "
                + self.cures.add_subjects(self._subjects, [markers])
            )
        return marker_subject(self.name, suffix)

    def check_position(self, position: Position | None, name: str = "position") -> int:
        """The sequence of a position that a caller gave; 0 for `None`."""
        if position is None:
            return 0
        if not isinstance(position, Position):
            raise InvalidInput(
                f"{position!r:.60} is not a Position; read a token with Position.parse"
            )
        if not self.origin.owns(position):
            namesake = self.origin.same_name(position)
            which = "an earlier or later stream of that name" if namesake else "another"
            raise InvalidInput(f"{name} {position} is not of stream {self.name} but of {which}")
        return position.sequence

    def check_place(self, name: str, place: Position | int | None) -> int:
        """Like `check_position`, for an argument that can also be a plain sequence."""
        if place is None or isinstance(place, Position):
            return self.check_position(place)
        return check_count(name, place)
