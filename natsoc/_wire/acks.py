"""Writing to a stream: the server's control headers, and what its answers mean."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from pydantic_core import from_json

from natsoc._format.record import Frame
from natsoc._wire.cures import BATCH_TOO_LARGE
from natsoc._wire.exchange import Exchange
from natsoc._wire.status import reply_status

BATCH_HEADER_BYTES = 96
"""Room to leave in every message for the headers that a batch or a probe adds."""

MESSAGE_ID = "Nats-Msg-Id"
EXPECTED_SEQUENCE = "Nats-Expected-Last-Subject-Sequence"
_COMMIT_BATCH = "Nats-Batch-Commit: 1\r\n"
"""Not "eob": that form of commit ignores a guard on the same message."""


class Verdict(Enum):
    """What the server's answer, or its silence, says about one send of a write."""

    STORED = auto()
    DUPLICATE = auto()
    """The stream already has this message id. The ack of a batch does not give the sequence."""
    STALE = auto()
    """A guard failed."""
    BUSY = auto()
    """The write is not stored, but another send may succeed."""
    REFUSED = auto()
    """The write is not stored, and another send would be refused too."""
    CUT = auto()
    """A single node ran out of storage while it stored a batch. A first part may be stored."""
    SILENT = auto()
    """The write may have been stored, or may yet be."""


class Ack(NamedTuple):
    """The answer to one send. After a failed guard, `sequence` is the guard's actual one."""

    verdict: Verdict
    sequence: int = 0
    code: int = 0
    reason: str = ""


SILENCE = Ack(Verdict.SILENT, reason="no answer")
NO_RESPONDERS = Ack(Verdict.BUSY, reason="no responders (the stream has no leader, or is gone)")
NOT_SENT = Ack(Verdict.BUSY, reason="it could not be sent")
ID_IN_FLIGHT = 10158
BATCH_DROPPED = 10176
BAD_ROLLUP = 10111
BAD_TTL = (10165, 10166)
WRONG_SEQUENCE = 10071
READ_FIRST = Ack(
    Verdict.BUSY, 0, WRONG_SEQUENCE, "another write under the same guard was in flight"
)
"""No server gives this ack. A batch gets it instead of being sent, so that it begins by reading its
guards. That happens if a guard has probably failed, or if the batch has only checks."""

_DUPLICATE_IN_BATCH = 10201
_STORE_FAILED = 10077
_OUT_OF_STORAGE = (10002, 10023)
_BUSY = {
    10008: "the cluster has no leader",
    ID_IN_FLIGHT: "another write with this key is in flight",
    10164: "another write under the same guard is in flight",
    10167: "the server's queue for the stream is full",
    BATCH_DROPPED: "the server dropped the batch (too many open, a lost message or a new leader)",
    10210: "the stream has too many open batches",
}
_STORED = re.compile(
    rb'\{"stream":"([^"\\]*)","seq":([1-9]\d{0,17})(?:,"batch":"\w+","count":\d+)?\}'
)
_FINAL_NUMBER = re.compile(r"\b(\d{1,18})$", re.ASCII)


def is_sequence(value: object) -> bool:
    return type(value) is int and 0 < value < 2**63


def read_ack(stream: str, data: bytes, block: bytes | None) -> Ack | None:
    """`None` if the reply is not the stream's: any subscriber of a subject can reply."""
    if stored := _STORED.fullmatch(data):
        return Ack(Verdict.STORED, int(stored[2])) if stored[1] == stream.encode() else None
    if reply_status(block) == 503:
        return NO_RESPONDERS
    try:
        body = from_json(data)
    except ValueError:
        return None
    if not isinstance(body, dict) or body.get("stream") != stream:
        return None
    match body:
        case {"error": {"code": int(status), **error}}:
            code = error.get("err_code")
            if not isinstance(code, int):
                code = 0
            return _failure(status, code, str(error.get("description")))
        case {"seq": sequence} if is_sequence(sequence) and body.get("error") is None:
            return Ack(Verdict.DUPLICATE if body.get("duplicate") else Verdict.STORED, sequence)
    return None


def _failure(status: int, code: int, reason: str) -> Ack:
    actual = _final_number(reason) if code == WRONG_SEQUENCE else None
    if actual is not None:
        return Ack(Verdict.STALE, actual, code, reason)
    if code == _DUPLICATE_IN_BATCH:
        return Ack(Verdict.DUPLICATE, 0, code, reason)
    if code in _BUSY or status == 429:
        return Ack(Verdict.BUSY, 0, code, _BUSY.get(code, reason))
    # A limit is checked before storing. Any other failure of the server's own, such as its disk's,
    # may have come after the other replicas had the write.
    is_over_stream_limit = code == _STORE_FAILED and re.search("maximum|too? large", reason)
    if status < 500 or code in _OUT_OF_STORAGE or is_over_stream_limit:
        return Ack(Verdict.REFUSED, 0, code, reason)
    return Ack(Verdict.SILENT, 0, code, reason)


def _final_number(reason: str) -> int | None:
    match = _FINAL_NUMBER.search(reason)
    return int(match[1]) if match else None


def explain(acks: Sequence[Ack]) -> str:
    """Why a write failed, given the acks of all its sends.

    The last send is often only cut short by the deadline, so an earlier reason is given too.
    """
    telling = [ack for ack in acks if ack not in (SILENCE, NOT_SENT)]
    if not telling or telling[-1] is acks[-1]:
        return acks[-1].reason
    return f"{acks[-1].reason}, and before that {telling[-1].reason}"


@dataclass(slots=True, eq=False, kw_only=True)
class Write(Exchange):
    """One plain message or one atomic batch, and its single ack."""

    stream: str
    _batch: str = ""
    _ack: Ack | None = None

    def part(self, start: int, stop: int) -> Sequence[Frame]:
        if not self._batch:
            self._batch = _new_batch()
        batch = self._batch
        staged = [
            (subject, data, f"{batch}{place}\r\n{lines}")
            for place, (subject, data, lines) in enumerate(self.frames[start:stop], start + 1)
        ]
        if stop == len(self.frames):
            subject, data, lines = staged[-1]
            staged[-1] = subject, data, lines + _COMMIT_BATCH
        return staged

    def take(self, data: bytes, block: bytes | None) -> bool:
        ack = read_ack(self.stream, data, block)
        if ack is None:
            return False
        if ack.code in _OUT_OF_STORAGE and self._batch:
            ack = ack._replace(verdict=Verdict.CUT)
        self._ack = ack
        return True

    @property
    def ack(self) -> Ack:
        return self._ack or (SILENCE if self.sent else NOT_SENT)


class Inquiry(Write):
    """A batch in which every message has a reply subject.

    When the server drops a batch, it gives the reason only in its reply to the message at fault.
    The last message is told no more than that the batch is gone.
    """

    __slots__ = ()
    asks_each = True


def batch_of_one(frame: Frame) -> Frame:
    """A single message as a batch, which the server always checks. Use the result for one send."""
    subject, data, lines = frame
    return subject, data, f"{_new_batch()}1\r\n{lines}{_COMMIT_BATCH}"


def _new_batch() -> str:
    """The header lines of a new batch, up to a message's place. Each send needs a new id."""
    return f"Nats-Batch-Id: {os.urandom(8).hex()}\r\nNats-Batch-Sequence: "


def batch_limit(ack: Ack) -> int | None:
    """The most messages that a batch may have, if that is why it was refused."""
    return _final_number(ack.reason) if ack.code == BATCH_TOO_LARGE else None


def guard_lines(filter: str, sequence: int, subject: str) -> str:
    """The headers that make a message to `subject` depend on the newest match of `filter`."""
    if filter == ">":
        # As an override, ">" reads 0 once the last message is deleted, and misses writes in flight.
        return f"Nats-Expected-Last-Sequence: {sequence}\r\n"
    if filter == subject:
        return f"{EXPECTED_SEQUENCE}: {sequence}\r\n"
    return f"{EXPECTED_SEQUENCE}: {sequence}\r\n{EXPECTED_SEQUENCE}-Subject: {filter}\r\n"


def probe(subject: str, data: bytes, message_id: str, *, with_ttl: bool = False) -> Frame:
    """A message that can never be stored, whose ack tells the sequence of `message_id`, if known.

    Every server checks a rollup after the id, and a cluster does so before it replicates anything.
    `Nats-Expected-Last-Msg-Id` must never be used for this: a cluster checks it only after it has
    replicated the message, and since 2.14 a mismatch there stops the stream for good.

    `with_ttl` is for a stream that `can_skip_checks`, which even then refuses a malformed TTL. A
    replicated stream refuses that before it looks at the id, so `BAD_TTL` means to ask without it.
    """
    ttl = "Nats-TTL: natsoc-probe\r\n" if with_ttl else ""
    return subject, data, f"{MESSAGE_ID}: {message_id}\r\nNats-Rollup: natsoc-probe\r\n{ttl}"
