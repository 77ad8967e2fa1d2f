"""A key-value bucket, laid out as NATS clients expect, and read from its leader."""

import re
from typing import NamedTuple

from natsoc._errors import InvalidInput, Rejected, Unavailable
from natsoc._time import Deadline
from natsoc._wire import acks
from natsoc._wire.acks import Verdict
from natsoc._wire.api import Api
from natsoc._wire.reads import Reads
from natsoc._wire.tap import Frame


class Entry(NamedTuple):
    value: bytes
    """Empty for a deleted key."""
    revision: int


def escape(text: str) -> str:
    """Any text as one token of a key, or as part of a bucket's name if `=` is then replaced."""
    return re.sub(rb"[^A-Za-z0-9_-]", lambda odd: b"=%02X" % odd[0][0], text.encode()).decode()


def check_bucket_name(name: str | None) -> str | None:
    if name is not None and not (
        isinstance(name, str) and re.fullmatch(r"[\w-]{1,200}", name, re.A)
    ):
        raise InvalidInput(f"bucket name {name!r} is malformed; use letters, digits, _ and -")
    return name


class Bucket:
    def __init__(self, api: Api, name: str, replicas: int) -> None:
        self._api = api
        self._name = name
        self._replicas = replicas
        self._stream = f"KV_{name}"
        self._reads = Reads(api, self._stream, lambda _, data, n, *__: Entry(data, n))
        self._exists = False

    async def get(self, key: str, deadline: Deadline) -> Entry | None:
        if not self._exists and await self._api.find_stream(self._stream, deadline) is None:
            return None
        self._exists = False  # until it has answered, in case it was deleted meanwhile
        query = {"last_by_subj": f"$KV.{self._name}.{key}"}
        (entry,) = await self._reads.ask_leader([query], deadline)
        self._exists = True
        return entry

    async def put(
        self, key: str, value: bytes, deadline: Deadline, *, revision: int | None = None
    ) -> int | None:
        """It may have worked if it raises. `None` if `revision` is not current."""
        connection, subject = self._api.connection, f"$KV.{self._name}.{key}"
        if len(value) + 128 > connection.client.max_payload:
            raise InvalidInput(f"{len(value):,} bytes for {subject} are over the server's limit")
        if self._api.domain:
            subject = f"{self._api.prefix}.{subject}"
        guard = None if revision is None else acks.guard_headers(subject, revision, subject)
        ack = await self._send((subject, value, guard), deadline)
        if ack.verdict is Verdict.STORED:
            return ack.sequence
        if ack.verdict is Verdict.STALE:
            return None
        self._exists = False
        if ack.verdict is Verdict.REFUSED:
            raise Rejected(f"the server refused {subject}: {ack.reason}", code=ack.code)
        raise Unavailable(f"cannot write {subject}: {ack.reason}{connection.trouble([subject])}")

    async def _send(self, frame: Frame, deadline: Deadline) -> acks.Ack:
        """Again only while nobody hears it: a cluster's nodes learn of a new bucket late."""
        connection, attempt = self._api.connection, 0
        while True:
            await self._ensure(deadline)
            write = acks.Write(self._stream, [frame], deadline.at, connection.patience)
            await connection.submit(write)
            if write.ack is not acks.NO_RESPONDERS or deadline.remaining <= deadline.margin:
                return write.ack
            self._exists = False
            await deadline.back_off(attempt := attempt + 1, deadline.margin / 2)

    async def _ensure(self, deadline: Deadline) -> None:
        if not self._exists and await self._api.find_stream(self._stream, deadline) is None:
            config = {
                "name": self._stream,
                "subjects": [f"$KV.{self._name}.>"],
                "storage": "file",
                "num_replicas": self._replicas,
                "max_msgs_per_subject": 1,
                "discard": "new",
                "allow_rollup_hdrs": True,
                "allow_direct": True,
                "deny_delete": True,
            }
            await self._api.ensure_stream(config, deadline)
        self._exists = True
