"""A key-value bucket, laid out as NATS clients expect, and read from its leader."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from natsoc._errors import InvalidInput, Rejected, Unavailable
from natsoc._format.headers import to_lines
from natsoc._format.record import Frame, Record
from natsoc._format.tokens import Origin
from natsoc._tasks import run_together
from natsoc._time import Deadline
from natsoc._wire import acks
from natsoc._wire.absence import confirm_none
from natsoc._wire.acks import Verdict
from natsoc._wire.api import NO_STREAM, Api, Json
from natsoc._wire.look import Look
from natsoc._wire.stream import Route, Stream
from natsoc._wire.stream_api import StreamApi, last_match

DELETED_FOR = "5s"
"""How long the mark of a deleted key stays, if the bucket lets messages expire."""
_AT_ONCE = 500


class Bucket:
    """The first write creates the bucket. Until then, reads find no keys."""

    def __init__(self, api: Api, name: str, replicas: Callable[[], int]) -> None:
        """`replicas` gives the present count of the log's stream. A new bucket gets as many."""
        self._api = api
        self.name = name
        self.prefix = f"$KV.{name}."
        self._replicas = replicas
        self._stream = f"KV_{name}"
        self._stream_api = StreamApi(api, self._stream, Origin.of(self._stream, None))
        self._look: Look | None = None
        """Made when the bucket is first found. It outlives a deletion of the bucket, because it
        remembers a leader's silence."""
        self._exists = False
        self._allows_ttl = False

    async def describe(self, deadline: Deadline) -> Stream:
        return await self._stream_api.describe(deadline)

    async def find(self, deadline: Deadline) -> Stream | None:
        """The bucket's description, or `None` if it does not exist."""
        info = await self._api.find_stream(self._stream, deadline)
        if info is None:
            self._exists = False
            return None
        return self._note_found(info)

    async def describe_at_quorum(self, deadline: Deadline) -> Stream | None:
        """Like `find`, but only a leader that holds its lease may answer."""
        if self._look is None:
            stream = await self.find(deadline)
            if stream is None or stream.leadership.has_quorum:
                return stream
        if look := await self._find_look(deadline):
            with self._unless_deleted():
                return await look.wait_for_new(deadline)
        return None

    async def raise_replicas(self, deadline: Deadline) -> None:
        """Give the bucket as many replicas as the log's stream has, if it exists and has fewer."""
        info = await self._api.find_stream(self._stream, deadline)
        wanted = self._replicas()
        if info and info["config"]["num_replicas"] < wanted:
            config = info["config"] | {"num_replicas": wanted}
            await self._api.call(f"STREAM.UPDATE.{self._stream}", config, deadline)

    def _note_found(self, info: Json) -> Stream:
        stream = Stream(info, read_only=True, route=Route.of(self._api, info))
        self._exists = True
        self._allows_ttl = stream.allows_ttl
        if self._look is None:
            self._look = Look(self._stream_api, stream)
        return stream

    async def _find_look(self, deadline: Deadline) -> Look | None:
        """`None` if the bucket does not exist."""
        if self._exists or await self.find(deadline):
            return self._look
        return None

    def key_of(self, entry: Record) -> str:
        return entry.subject.removeprefix(self.prefix)

    async def get(self, key: str, deadline: Deadline, *, confirm: bool = True) -> Record | None:
        """The key's entry. Its `data` is empty for a deleted key, and `sequence` is the revision.

        Without `confirm` the result is only a hint: the value can be a deposed leader's, and `None`
        can also mean that the server could not read the entry.
        """
        return (await self.get_many([key], deadline, confirm=confirm))[0]

    async def get_many(
        self, keys: Sequence[str], deadline: Deadline, *, confirm: bool = True
    ) -> list[Record | None]:
        """Like `get` for each key, in few round trips."""
        api = self._stream_api
        queries = [last_match(self.prefix + key) for key in keys]

        async def ask() -> list[Record | None]:
            entries: list[Record | None] = []
            for start in range(0, len(keys), _AT_ONCE):
                entries += await api.ask_leader(queries[start : start + _AT_ONCE], deadline)
            if confirm and None in entries:
                missing = [
                    query for query, entry in zip(queries, entries, strict=True) if not entry
                ]
                confirming = (confirm_none(api, query, deadline) for query in missing)
                found = iter(await run_together(confirming))
                return [entry or next(found) for entry in entries]
            return entries

        if look := await self._find_look(deadline):
            with self._unless_deleted():
                return await (look.read(ask, deadline) if confirm else ask())
        return [None] * len(keys)

    async def has(self, key: str, deadline: Deadline) -> bool:
        """Whether the key has an entry, by the leader's count, which needs no readable value."""
        count = partial(self._stream_api.count_subjects, self.prefix + key, deadline)
        if look := await self._find_look(deadline):
            with self._unless_deleted():
                return await look.read(count, deadline) > 0
        return False

    @contextmanager
    def _unless_deleted(self) -> Iterator[None]:
        """If the bucket turns out to be deleted, note that and leave the block with no error."""
        try:
            yield
        except Rejected as error:
            if error.code != NO_STREAM:
                raise
            self._exists = False

    async def keys(self, deadline: Deadline) -> list[str]:
        """The keys that have no dots, deleted ones too. A bucket that does not exist has none."""
        if not await self.describe_at_quorum(deadline):
            return []
        subjects = self._stream_api.subjects(f"{self.prefix}*")
        return [subject.removeprefix(self.prefix) async for subject in subjects]

    async def put(
        self, key: str, value: bytes, deadline: Deadline, *, revision: int | None = None
    ) -> int | None:
        """Returns the new revision, or `None` if `revision` is stale.

        If this raises, the value may still have been stored.
        """
        return await self._write(key, value, {}, revision, deadline)

    async def delete(self, key: str, deadline: Deadline, *, revision: int | None) -> bool:
        """`False` if `revision` is stale."""
        await self._ensure(deadline)
        headers = {"KV-Operation": "DEL"}
        if self._allows_ttl:
            headers["Nats-TTL"] = DELETED_FOR
        return await self._write(key, b"", headers, revision, deadline) is not None

    async def purge(self, keys: str, revision: int, deadline: Deadline) -> None:
        """Delete the values of the matching keys up to `revision`, and leave no mark."""
        await self._stream_api.purge(self.prefix + keys, revision + 1, deadline)

    async def _write(
        self,
        key: str,
        value: bytes,
        headers: dict[str, str],
        revision: int | None,
        deadline: Deadline,
    ) -> int | None:
        connection = self._api.connection
        subject = self.prefix + key
        if len(value) + 128 > connection.client.max_payload:
            raise InvalidInput(f"{len(value):,} bytes for {subject} are over the server's limit")
        if self._api.domain:
            subject = f"{self._api.prefix}.{subject}"
        guard = "" if revision is None else acks.guard_lines(subject, revision, subject)
        answers = await self._send((subject, value, guard + to_lines(headers)), deadline)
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
        """Returns the ack of each send. A write is resent only if it is known not to be stored.

        That happens because a cluster's nodes learn of a new bucket late, and because the leader
        turns a write away while another to the same key is in flight.
        """
        connection = self._api.connection
        answers = []
        async for _ in deadline.retry_loop(keep_margin=True):
            look = await self._ensure(deadline)
            write = acks.Write([frame], deadline.at, connection.max_silence, stream=self._stream)
            await connection.submit(write)
            answers.append(write.ack)
            if write.ack.verdict is Verdict.STORED:
                look.note_stored(write.sent_at)
            elif write.ack.verdict is Verdict.SILENT:
                look.note_silence()
            is_busy = write.ack.verdict is Verdict.BUSY and write.ack is not acks.NOT_SENT
            if not is_busy:
                break
            if write.ack is acks.NO_RESPONDERS:
                self._exists = False
        return answers

    async def _ensure(self, deadline: Deadline) -> Look:
        """Create the bucket if it does not exist."""
        look = await self._find_look(deadline)
        while look is None:
            config = {
                "name": self._stream,
                "subjects": [f"{self.prefix}>"],
                "storage": "file",
                "num_replicas": self._replicas(),
                "max_msgs_per_subject": 1,
                "discard": "new",
                "allow_rollup_hdrs": True,
                "allow_direct": True,
                "allow_msg_ttl": True,
                "deny_delete": True,
            }
            self._note_found(await self._api.ensure_stream(config, deadline))
            look = await self._find_look(deadline)
        return look
