"""A key-value bucket, laid out as NATS clients expect, and read from its leader."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from natsoc._errors import InvalidInput, Rejected, Unavailable
from natsoc._format.record import Record
from natsoc._format.tokens import Origin
from natsoc._tasks import run_together
from natsoc._time import AFTER_REQUEST, Deadline
from natsoc._wire import acks
from natsoc._wire.absence import confirm_none
from natsoc._wire.acks import Verdict
from natsoc._wire.api import NO_STREAM, Api
from natsoc._wire.stream import Route, Stream
from natsoc._wire.stream_api import StreamApi, last_match
from natsoc._wire.tap import Frame

DELETED_FOR = "5s"
"""How long the mark of a deleted key stays, if the bucket lets messages expire."""
_AT_ONCE = 500


class Bucket:
    def __init__(self, api: Api, name: str, replicas: int) -> None:
        self._api = api
        self.name = name
        self.prefix = f"$KV.{name}."
        self._replicas = replicas
        self._stream = f"KV_{name}"
        self._stream_api = StreamApi(api, self._stream, Origin.of(self._stream, None))
        self._exists = False
        self._allows_ttl = False

    async def describe(self, deadline: Deadline) -> Stream:
        return await self._stream_api.describe(deadline)

    async def find(self, deadline: Deadline) -> Stream | None:
        """Its description, if it exists."""
        info = await self._api.find_stream(self._stream, deadline)
        self._exists = info is not None
        self._allows_ttl = bool(info and info["config"].get("allow_msg_ttl"))
        return Stream(info, read_only=True, route=Route.of(self._api, info)) if info else None

    async def describe_at_quorum(self, deadline: Deadline) -> Stream | None:
        """`None` if it does not exist."""
        if (stream := await self.find(deadline)) is None:
            return None
        with suppress(Unavailable):
            stream.check_quorum()
            return stream
        return await self._stream_api.describe_at_quorum(deadline)

    def key_of(self, entry: Record) -> str:
        return entry.subject.removeprefix(self.prefix)

    async def get(self, key: str, deadline: Deadline, *, confirm: bool = True) -> Record | None:
        """Its `data` is the value, empty for a deleted key, and its `sequence` the revision.

        Without `confirm`, `None` can also mean that the server could not read it.
        """
        return (await self.get_many([key], deadline, confirm=confirm))[0]

    async def get_many(
        self, keys: Sequence[str], deadline: Deadline, *, confirm: bool = True
    ) -> list[Record | None]:
        """The same for each, in few round trips."""
        api, queries = self._stream_api, [last_match(self.prefix + key) for key in keys]
        if self._exists or await self.find(deadline):
            with self._noting_loss():
                entries: list[Record | None] = []
                for start in range(0, len(keys), _AT_ONCE):
                    entries += await api.ask_leader(queries[start : start + _AT_ONCE], deadline)
                if confirm and None in entries:
                    missing = [q for q, entry in zip(queries, entries, strict=True) if not entry]
                    found = iter(
                        await run_together(confirm_none(api, q, deadline) for q in missing)
                    )
                    return [entry or next(found) for entry in entries]
                return entries
        return [None] * len(keys)

    async def has(self, key: str, deadline: Deadline) -> bool:
        """By the leader's count, which is right even where it cannot read the value."""
        if self._exists or await self.find(deadline):
            with self._noting_loss():
                return await self._stream_api.count_subjects(self.prefix + key, deadline) > 0
        return False

    @contextmanager
    def _noting_loss(self) -> Iterator[None]:
        """Ends its block if the bucket has been deleted."""
        try:
            yield
        except Rejected as error:
            if error.code != NO_STREAM:
                raise
            self._exists = False

    async def keys(self, deadline: Deadline) -> list[str]:
        """Those without dots, deleted ones too. A bucket that does not exist has none."""
        if not await self.find(deadline):
            return []
        subjects = self._stream_api.subjects(f"{self.prefix}*")
        return [subject.removeprefix(self.prefix) async for subject in subjects]

    async def put(
        self, key: str, value: bytes, deadline: Deadline, *, revision: int | None = None
    ) -> int | None:
        """The new revision; `None` if `revision` is stale. After an error it may be stored."""
        return await self._write(key, value, {}, revision, deadline)

    async def delete(self, key: str, deadline: Deadline, *, revision: int) -> bool:
        """`False` if `revision` is stale."""
        await self._ensure(deadline)
        headers = {"KV-Operation": "DEL"} | ({"Nats-TTL": DELETED_FOR} if self._allows_ttl else {})
        return await self._write(key, b"", headers, revision, deadline) is not None

    async def _write(
        self,
        key: str,
        value: bytes,
        headers: dict[str, str],
        revision: int | None,
        deadline: Deadline,
    ) -> int | None:
        connection, subject = self._api.connection, self.prefix + key
        if len(value) + 128 > connection.client.max_payload:
            raise InvalidInput(f"{len(value):,} bytes for {subject} are over the server's limit")
        if self._api.domain:
            subject = f"{self._api.prefix}.{subject}"
        if revision is not None:
            headers = acks.guard_headers(subject, revision, subject) | headers
        answers = await self._send((subject, value, headers or None), deadline)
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
        """Resends only what is known to be absent: a cluster's nodes learn of a new bucket late,
        and its leader turns a write away while another to that key is in flight."""
        connection, answers = self._api.connection, []
        while True:
            await self._ensure(deadline)
            write = acks.Write([frame], deadline.at, connection.max_silence, stream=self._stream)
            await connection.submit(write)
            answers.append(write.ack)
            is_busy = write.ack.verdict is Verdict.BUSY and write.ack is not acks.NOT_SENT
            if not is_busy or deadline.remaining <= deadline.margin:
                return answers
            if write.ack is acks.NO_RESPONDERS:
                self._exists = False
            await AFTER_REQUEST.pause(len(answers), deadline.margin / 2)

    async def _ensure(self, deadline: Deadline) -> None:
        if not self._exists and not await self.find(deadline):
            config = {
                "name": self._stream,
                "subjects": [f"{self.prefix}>"],
                "storage": "file",
                "num_replicas": self._replicas,
                "max_msgs_per_subject": 1,
                "discard": "new",
                "allow_rollup_hdrs": True,
                "allow_direct": True,
                "allow_msg_ttl": True,
                "deny_delete": True,
            }
            info = await self._api.ensure_stream(config, deadline)
            self._allows_ttl = bool(info["config"].get("allow_msg_ttl"))
        self._exists = True
