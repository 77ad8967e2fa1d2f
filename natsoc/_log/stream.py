"""What is known about a connected stream, and the checks that come before sending."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from natsoc._checks import check_count
from natsoc._errors import InvalidInput, Rejected, Unsupported
from natsoc._format import subjects
from natsoc._format.tokens import Origin, Position
from natsoc._log import fitness
from natsoc._time import Deadline
from natsoc._wire.api import Api, Json

_CURES = {
    10065: "a subject belongs to one stream, so use that one (nats stream ls) or other subjects",
    10074: "connect to a cluster, or leave replicas at 1",
}


class Stream:
    def __init__(self, config: Json, read_only: bool) -> None:
        self.name: str = config["name"]
        self.origin = origin_in(config)
        self.read_only = read_only
        self.replicas: int = config.get("num_replicas", 1)
        self.duplicate_window: float = config.get("duplicate_window", 0) / 1e9
        self.max_message: int = max(config.get("max_msg_size", 0), 0) or 2**62
        self._subjects: list[str] = config.get("subjects") or []
        self._accepts = subjects.acceptor(self._subjects)
        self.captures = subjects.matcher(self._subjects)
        self.copies_others = bool(config.get("mirror") or config.get("sources"))
        markers = fitness.marker_filter(self.name)
        self.has_markers = any(subjects.covers(subject, markers) for subject in self._subjects)

    def check_writable(self) -> None:
        if self.read_only:
            raise Unsupported(f"log {self.name} is read_only; open it without that to write")

    def no_duplicate_window(self, write: str) -> Unsupported:
        """The refusal of a keyed write whose repeat no guard would stop."""
        return Unsupported(
            f"stream {self.name} has duplicate_window 0, so it cannot recognise the key of "
            f"{write}; set it with: nats stream edit {self.name} --dupe-window 2m"
        )

    def check_subject(self, subject: str) -> str:
        if type(subject) is str and self._accepts(subject):
            return subject
        subject = subjects.check_subject(subject)
        if subject.startswith(subjects.MARKERS):
            raise InvalidInput(f"subject {subject} is reserved for natsoc's markers; use another")
        if not self.captures(subject):
            self.check_writable()
            raise self._outside("subject", subject)
        return subject

    def check_guard_filter(self, filter: str) -> None:
        """The server lets a guard outside the stream pass at 0, which would hide a typo."""
        if self.captures(filter) or self.copies_others:
            return
        if not any(subjects.overlap(filter, subject) for subject in self._subjects):
            raise self._outside("filter", filter)

    def _outside(self, kind: str, text: str) -> InvalidInput:
        own = ", ".join(s for s in self._subjects if not s.startswith(subjects.MARKERS)) or "none"
        return InvalidInput(
            f"{kind} {text} is outside stream {self.name}, whose subjects are {own}; "
            "correct it, or add to those"
        )

    def marker(self, suffix: str) -> str:
        if not self.has_markers:
            self.check_writable()
            markers = fitness.marker_filter(self.name)
            raise Unsupported(
                f"stream {self.name} lacks the subject {markers}, which natsoc needs for a "
                "transaction's key and for more guards than its messages can carry; add it with: "
                f"nats stream edit {self.name} --subjects '{','.join([*self._subjects, markers])}'"
            )
        return f"{subjects.MARKERS}{self.name}.{suffix}"

    def sequence_of(self, name: str, place: Position | int | None) -> int:
        """The sequence that an argument stands for; 0 for `None`."""
        if isinstance(place, Position):
            return check_origin(self.name, self.origin, place).sequence
        return 0 if place is None else check_count(name, place)


def origin_in(config: Json) -> Origin:
    # Not the `created` time, which changes on an update and restart, and on a restore.
    return Origin.of(config["name"], (config.get("metadata") or {}).get(fitness.INCARNATION))


def check_origin(stream: str, origin: Origin, position: Position) -> Position:
    if not isinstance(position, Position):
        raise InvalidInput(f"{position!r:.60} is not a Position; read a token with Position.parse")
    if not origin.owns(position):
        which = (
            "an earlier or later stream of that name" if origin.same_name(position) else "another"
        )
        raise InvalidInput(f"position {position} is not of stream {stream} but of {which}")
    return position


async def open_stream(
    api: Api,
    name: str,
    wanted: Sequence[str],
    replicas: int,
    overrides: Mapping[str, Any],
    read_only: bool,
) -> tuple[Stream, int]:
    """Find or create the stream, and check it. Also returns its newest sequence."""
    deadline = Deadline(api.connection.timeout)
    info = await api.find_stream(name, deadline)
    if info is None:
        if not wanted or read_only:
            raise Unsupported(
                f"stream {name} does not exist; check the name and domain, or give Log(...) "
                "subjects (without read_only) to create it"
            )
        config = fitness.new_config(name, wanted, replicas, overrides)
        _refuse(list(fitness.check_settings(config, wanted, read_only)))
        try:
            info = await api.ensure_stream(config, deadline)
        except Rejected as error:
            if cure := _CURES.get(error.code):
                raise Rejected(f"{error}; {cure}", code=error.code) from None
            raise
    config = info["config"]
    if old := list(fitness.check_release(config)):
        if info.get("did_create") and not info["state"]["messages"]:
            # An old server drops allow_atomic, and the stream would still lack it after an upgrade.
            await api.call(f"STREAM.DELETE.{name}", None, deadline)
        _refuse(old)
    findings = list(fitness.check_settings(config, wanted, read_only))
    if not info.get("did_create"):
        findings += fitness.check_wishes(config, replicas, overrides)
    _refuse(findings)
    for finding in findings:
        warnings.warn(str(finding), stacklevel=4)
    return Stream(config, read_only), info["state"]["last_seq"]


def _refuse(findings: list[fitness.Finding]) -> None:
    if fatal := [str(finding) for finding in findings if finding.fatal]:
        raise Unsupported("\n".join(fatal))
