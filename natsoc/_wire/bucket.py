"""A key-value bucket, laid out as NATS clients expect, and read from its leader."""

from natsoc._errors import InvalidInput, Rejected, Unavailable
from natsoc._format.record import Record
from natsoc._format.tokens import Origin
from natsoc._time import AFTER_REQUEST, Deadline
from natsoc._wire import acks
from natsoc._wire.absence import confirm_none
from natsoc._wire.acks import Verdict
from natsoc._wire.api import Api
from natsoc._wire.stream_api import StreamApi, last_match
from natsoc._wire.tap import Frame


class Bucket:
    def __init__(self, api: Api, name: str, replicas: int) -> None:
        self._api = api
        self._name = name
        self._replicas = replicas
        self._stream = f"KV_{name}"
        self._stream_api = StreamApi(api, self._stream, Origin.of(self._stream, None))
        self._exists = False

    async def get(self, key: str, deadline: Deadline, *, confirm: bool = True) -> Record | None:
        """Its `data` is the value, empty for a deleted key, and its `sequence` the revision.

        Without `confirm`, `None` can also mean that the server could not read it.
        """
        if not self._exists and await self._api.find_stream(self._stream, deadline) is None:
            return None
        self._exists = False  # until it has answered, in case it was deleted meanwhile
        query = last_match(f"$KV.{self._name}.{key}")
        (entry,) = await self._stream_api.ask_leader([query], deadline)
        if entry is None and confirm:
            entry = await confirm_none(self._stream_api, query, deadline)
        self._exists = True
        return entry

    async def keys(self, deadline: Deadline) -> list[str]:
        """Deleted ones too. A bucket that does not exist has none."""
        if await self._api.find_stream(self._stream, deadline) is None:
            return []
        start = f"$KV.{self._name}."
        return [key.removeprefix(start) async for key in self._stream_api.subjects(f"{start}>")]

    async def put(
        self, key: str, value: bytes, deadline: Deadline, *, revision: int | None = None
    ) -> int | None:
        """The new revision; `None` if `revision` is stale. After an error it may be stored."""
        connection, subject = self._api.connection, f"$KV.{self._name}.{key}"
        if len(value) + 128 > connection.client.max_payload:
            raise InvalidInput(f"{len(value):,} bytes for {subject} are over the server's limit")
        if self._api.domain:
            subject = f"{self._api.prefix}.{subject}"
        guard = None if revision is None else acks.guard_headers(subject, revision, subject)
        answers = await self._send((subject, value, guard), deadline)
        ack = answers[-1]
        if ack.verdict is Verdict.STORED:
            return ack.sequence
        if ack.verdict is Verdict.STALE:
            return None
        self._exists = False
        if ack.verdict is Verdict.REFUSED:
            raise Rejected(f"the server refused {subject}: {ack.reason}", code=ack.code)
        why = acks.explain(answers) + connection.explain_silence([subject])
        raise Unavailable(f"cannot write {subject}: {why}")

    async def _send(self, frame: Frame, deadline: Deadline) -> list[acks.Ack]:
        """Resends only after "no responders": a cluster's nodes learn of a new bucket late."""
        connection, answers = self._api.connection, []
        while True:
            await self._ensure(deadline)
            write = acks.Write([frame], deadline.at, connection.max_silence, stream=self._stream)
            await connection.submit(write)
            answers.append(write.ack)
            if write.ack is not acks.NO_RESPONDERS or deadline.remaining <= deadline.margin:
                return answers
            self._exists = False
            await AFTER_REQUEST.pause(len(answers), deadline.margin / 2)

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
