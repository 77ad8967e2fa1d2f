"""A throw-away pull consumer, which only makes new messages arrive at once.

It repairs nothing. If a delivery may be missing it is `broken`, and its owner carries on from the
last sequence that it saw. (nats-py's ordered consumer can restart at sequence 1, or leave a gap.)
"""

import asyncio
import os
from time import monotonic

from pydantic_core import to_json

from natsoc._format.record import Record
from natsoc._tasks import wake
from natsoc._time import AFTER_REQUEST, Deadline
from natsoc._wire.api import Json
from natsoc._wire.exchange import Exchange, Wait
from natsoc._wire.status import reply_status
from natsoc._wire.stream_api import StreamApi

PULL_SECONDS = 1.0
"""How long a pull lasts; after an idle pull, twice as long. The consumer's owner asks the leader
after each idle one."""
_PULL_BYTES = 256 * 1024
_ABANDONED_SECONDS = 15


class Consumer:
    def __init__(self, stream_api: StreamApi, filter: str) -> None:
        self.broken = False
        self.has_worked = False
        """Whether a pull has ended as it should."""
        self._stream_api = stream_api
        self._connection = stream_api.connection
        self._filter = filter
        self._name = f"natsoc-{os.urandom(8).hex()}"
        self._path = f"{stream_api.stream}.{self._name}"
        self._records: list[Record] = []
        self._delivered = 0
        self._is_idle = False
        self._creating: asyncio.Future[None] | None = None
        self._grace = Deadline.after(0)
        """Until then, a pull that finds no responders is repeated."""
        self._pull: Exchange | None = None
        self._pull_bytes = _PULL_BYTES
        self._pull_messages = 10**6
        self._received_bytes = 0
        self._received_messages = 0
        self._waiter: asyncio.Future[None] | None = None

    async def create(self, first: int, deadline: Deadline) -> None:
        config: Json = {
            "name": self._name,
            "deliver_policy": "by_start_sequence",
            "opt_start_seq": first,
            "ack_policy": "none",
            "mem_storage": True,
            "num_replicas": 1,
            "inactive_threshold": _ABANDONED_SECONDS * 10**9,
        }
        if self._filter != ">":
            config["filter_subject"] = self._filter
        self._connection.consumers[self._name.encode()] = self._receive
        body = {"stream_name": self._stream_api.stream, "config": config}
        api = self._stream_api.api
        creating = api.start(f"CONSUMER.CREATE.{self._path}", body, deadline)
        self._creating = creating.done
        await asyncio.wait([creating.done])  # A cancellation leaves it running, for `delete`.
        created = await api.result(creating, deadline)
        # The server fills this in from its max_request_batch, and refuses a larger pull.
        self._pull_messages = created.get("config", {}).get("max_batch") or self._pull_messages
        self._grace = Deadline.after(self._connection.max_silence)

    def delete(self) -> "asyncio.Future[None]":
        """Ask once to delete the consumer. If that is lost, the server removes it when unused."""
        self._connection.consumers.pop(self._name.encode(), None)
        if self._pull:
            self._connection.finish(self._pull)
        deleted: asyncio.Future[None] = asyncio.get_running_loop().create_future()

        def ask(_: object = None) -> None:
            deadline = Deadline.after(self._connection.max_silence)
            deleting = self._stream_api.api.start(f"CONSUMER.DELETE.{self._path}", None, deadline)
            deleting.done.add_done_callback(lambda _: wake(deleted))

        # The server's workers can run a delete before the create that was sent ahead of it.
        if self._creating:
            self._creating.add_done_callback(ask)
        else:
            ask()
        return deleted

    async def take(self) -> list[Record]:
        """Wait for records. Returns none after an idle pull, or once the consumer is broken."""
        pauses = 0
        while not self._records and not self.broken:
            if self._pull is None:
                self._start_pull()
            elif self._pull.done.done():
                pull = self._pull
                self._pull = None
                if reply_status(_final_status(pull)) == 503 and not self._grace.passed:
                    # No responders: a cluster's nodes learn of a new consumer late.
                    await AFTER_REQUEST.pause(pauses, self._grace.remaining)
                    pauses += 1
                else:
                    was_idle = self._end_pull(pull)
                    if was_idle:
                        break
            else:
                self._waiter = asyncio.get_running_loop().create_future()
                await self._waiter
        records = self._records
        self._records = []
        self._is_idle = not records
        return records

    def _start_pull(self) -> None:
        seconds = 2 * PULL_SECONDS if self._is_idle else PULL_SECONDS
        expires = int(seconds * 1e9)
        body = {"batch": self._pull_messages, "max_bytes": self._pull_bytes, "expires": expires}
        subject = f"{self._stream_api.api.prefix}.CONSUMER.MSG.NEXT.{self._path}"
        max_silence = seconds + self._connection.max_silence
        self._pull = Wait([(subject, to_json(body), "")], monotonic() + max_silence, max_silence)
        self._received_bytes = 0
        self._received_messages = 0
        self._connection.submit(self._pull).add_done_callback(lambda _: wake(self._waiter))

    def _end_pull(self, pull: Exchange) -> bool:
        """Learn from the way in which a pull ended. Returns whether the pull was idle."""
        block = _final_status(pull)
        if b"Exceeds MaxBytes" in block:
            if not self._received_bytes:
                self._pull_bytes *= 2
            return False
        if reply_status(block) == 408 or self._is_pull_full():
            self.has_worked = True
        else:
            self.broken = True
            self._connection.check_permitted(pull.request[0])
        return not self._received_bytes

    def _receive(self, subject: bytes, reply: bytes, data: bytes, block: bytes | None) -> None:
        tokens = reply.split(b".")
        # These follow $JS.ACK.[<domain>.<account>.]<stream>.<consumer>.<attempt>.
        sequence, delivery, time = tokens[7:10] if len(tokens) > 9 else tokens[5:8]
        readable = sequence.isdigit() and len(sequence) < 19 and time.isdigit() and len(time) < 20
        if self.broken or not readable or delivery != b"%d" % (self._delivered + 1):
            self.broken = True
        else:
            self._delivered += 1
            block = block or b""
            name = subject.decode("utf-8", "replace")
            self._records.append(self._stream_api.make(name, data, int(sequence), block, int(time)))
            self._received_bytes += len(subject) + len(reply) + len(data) + len(block)
            self._received_messages += 1
            if self._pull and self._is_pull_full():
                self._connection.finish(self._pull)
        wake(self._waiter)

    def _is_pull_full(self) -> bool:
        """A pull whose messages or bytes are used up exactly ends with no status."""
        return (
            self._received_messages >= self._pull_messages
            or self._received_bytes >= self._pull_bytes
        )


def _final_status(pull: Exchange) -> bytes:
    """The header block of the status that ended a pull, if one did."""
    if not pull.replies:
        return b""
    _, block = pull.replies[0]
    return block or b""
