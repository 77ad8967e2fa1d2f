"""The server's ways to read a stream.

The leader answers `STREAM.MSG.GET`, and never shows half a batch. Any replica or mirror may answer
a direct get, which is fast but can be stale, so "nothing" from there means only "ask again".
"""

import logging
import math
import re
from binascii import a2b_base64
from collections.abc import AsyncIterator, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import NewType

from pydantic_core import to_json

from natsoc._errors import Rejected, Unavailable
from natsoc._format.record import Record
from natsoc._format.times import format_time, to_nanoseconds
from natsoc._format.tokens import Origin
from natsoc._time import WHILE_SERVERS_CATCH_UP, Deadline
from natsoc._wire.acks import is_sequence
from natsoc._wire.api import NO_STREAM, Api, Json
from natsoc._wire.exchange import Exchange
from natsoc._wire.status import reply_status
from natsoc._wire.stream import Route, Stream

Query = NewType("Query", Json)
"""Names one message for the leader to look up."""

PAGE_BYTES = 512 * 1024
PAGE_MESSAGES = 1000

_NO_SUCH = b'{"seq":%d}' % 2**62
_TRAILER = re.compile(
    rb"(\S+)\r\nNats-Sequence: (\d{1,18})\r\nNats-Time-Stamp: (\S+)\r\n"
    rb"(?:Nats-Num-Pending: \d+\r\nNats-Last-Sequence: (\d+)\r\n)?\r\n\Z"
)


def last_match(filter: str) -> Query:
    return Query({"last_by_subj": filter})


def at_sequence(sequence: int) -> Query:
    return Query({"seq": sequence})


def next_match(filter: str, after: int) -> Query:
    return Query({"seq": after + 1, "next_by_subj": filter})


def first_since(time: datetime) -> Query:
    # The server counts nanoseconds in 64 bits.
    time = min(max(time, datetime(1971, 1, 1, tzinfo=UTC)), datetime(2260, 1, 1, tzinfo=UTC))
    return Query({"start_time": format_time(to_nanoseconds(time))})


def short_of(stream: str, head: int, wanted: int) -> Unavailable:
    return Unavailable(
        f"stream {stream} is at sequence {head}, short of {wanted}; "
        "try later; if it was restored from a backup, that write is lost"
    )


class Page(Exchange):
    """A batched direct get: messages, then a status."""

    ended = False

    def take(self, data: bytes, block: bytes | None) -> bool:
        if not data and (not block or reply_status(block)):
            self.ended = True
            return True
        self.replies.append((data, block))
        return False


class _Fetch(Exchange):
    """Several direct gets of one message each."""

    __slots__ = ()
    asks_each = True


class StreamApi:
    """The requests that read, describe and delete from one stream."""

    def __init__(self, api: Api, stream: str, origin: Origin) -> None:
        self.api = api
        self.connection = api.connection
        self.stream = stream
        self.make = partial(Record, origin)
        self.leaf_hint = ""
        """Words to add to the error that says that the leader did not answer."""
        self._cut_pages = 0.0
        """How many pages stopped after their first reply. Once any page has had more replies, this
        is minus infinity for good."""
        self._describe = f"STREAM.INFO.{stream}"
        self._get = f"STREAM.MSG.GET.{stream}"
        self._direct = f"{api.prefix}.DIRECT.GET.{stream}"
        # A mirror answers under its own name. It may be filtered, so its replies are never used.
        self._signature = f"\r\nNats-Stream: {stream}\r\nNats-Subject: ".encode()

    @property
    def gets_one_reply(self) -> bool:
        """Whether a request gets only its first reply, so that pages and consumers cannot work."""
        return self._cut_pages >= 2

    async def ask_leader(self, queries: Sequence[Query], deadline: Deadline) -> list[Record | None]:
        """One message or `None` for each query, all in one round trip."""
        return (await self._ask(queries, deadline))[0]

    async def ask_one_leader(
        self, queries: Sequence[Query], deadline: Deadline
    ) -> list[Record | None]:
        """Like `ask_leader`, but asks again if the answers may be from two different leaders."""
        while True:
            records, mixed = await self._ask(queries, deadline)
            if not mixed or len(queries) == 1:
                return records
            if deadline.passed:
                raise Unavailable(f"stream {self.stream} is changing its leader; try later")

    async def _ask(
        self, queries: Sequence[Query], deadline: Deadline
    ) -> tuple[list[Record | None], bool]:
        """Also returns whether any query was sent or answered twice."""
        largest = self.connection.client.max_payload * 4 // 3
        watched = self.connection.watched
        started = [
            self.api.start(self._get, query, deadline, unknown_cost=largest) for query in queries
        ]
        watched.update((exchange.reply_subject, exchange) for exchange in started)
        try:
            records = [self._from_leader(await self._result(each, deadline)) for each in started]
            return records, any(exchange.repeated for exchange in started)
        except Unavailable as error:
            error.args = (f"{error}{self.leaf_hint}",)
            raise
        finally:
            for exchange in started:
                watched.pop(exchange.reply_subject, None)
                exchange.done.cancel()

    async def delete(self, sequences: Sequence[int], deadline: Deadline) -> dict[int, Rejected]:
        """Delete messages, and return the server's refusals by sequence.

        They are not overwritten on disk, which would take hundreds of times as long.
        """
        path = f"STREAM.MSG.DELETE.{self.stream}"
        started = [
            self.api.start(path, {"seq": sequence, "no_erase": True}, deadline)
            for sequence in sequences
        ]
        refusals = {}
        try:
            for sequence, request in zip(sequences, started, strict=True):
                try:
                    await self._result(request, deadline)
                except Rejected as refusal:
                    refusals[sequence] = refusal
            return refusals
        finally:
            for request in started:
                request.done.cancel()

    async def purge(self, filter: str, before: int, deadline: Deadline) -> None:
        """Delete the matches below a sequence. Its cost grows with the stream."""
        if filter and before > 1:  # The server takes an empty filter, or 0, for everything.
            body = {"filter": filter, "seq": before}
            request = self.api.start(f"STREAM.PURGE.{self.stream}", body, deadline)
            await self._result(request, deadline)

    async def describe(self, deadline: Deadline) -> Stream:
        """The description from whichever node answers. For one to rely on, use a `Look`."""
        return await self.described(self.start_describing(deadline), deadline)

    def start_describing(self, deadline: Deadline) -> Exchange:
        return self.api.start(self._describe, None, deadline)

    async def described(self, request: Exchange, deadline: Deadline) -> Stream:
        info = await self._result(request, deadline)
        return Stream(info, read_only=True, route=Route.of(self.api, info))

    async def answers_direct_gets(self, deadline: Deadline) -> bool:
        request = Exchange([(self._direct, _NO_SUCH, "")], deadline.at, self.connection.max_silence)
        await self.connection.submit(request)
        if not request.replies:
            self.connection.check_permitted(self._direct)
        return any(reply_status(block) != 503 for _, block in request.replies)

    async def count_subjects(self, filter: str, deadline: Deadline, at_least: int = 0) -> int:
        """How many subjects under `filter` have a message, as of the sequence `at_least`."""
        # The offset keeps the subjects' names out of the reply. The cost keeps a burst of counts
        # well within the server's queue of API requests.
        query = {"subjects_filter": filter, "offset": 2**31 - 1}
        info = await self._info_as_of(at_least, deadline, query, cost=2**16)
        return int(info.get("total", 0))

    async def subjects(self, filter: str, at_least: int = 0) -> AsyncIterator[str]:
        """Every subject under `filter` that has a message. Each page has its own timeout."""
        offset = 0
        while True:
            query = {"subjects_filter": filter, "offset": offset}
            info = await self._info_as_of(at_least, self.connection.deadline(), query, 16 * 2**20)
            page = info["state"].get("subjects") or ()
            for subject in page:
                yield subject
            offset += len(page)
            if not page or offset >= info.get("total", 0):
                return

    async def _info_as_of(self, at_least: int, deadline: Deadline, query: Json, cost: int) -> Json:
        """Ask until a node that has the sequence `at_least` answers. A cut-off node answers too."""
        async for _ in deadline.retry_loop(WHILE_SERVERS_CATCH_UP, keep_margin=True):
            request = self.api.start(self._describe, query, deadline, cost=cost)
            info = await self._result(request, deadline)
            last = info["state"].get("last_seq", 0)
            if last >= at_least:
                return info
        raise short_of(self.stream, last, at_least)

    async def _result(self, exchange: Exchange, deadline: Deadline) -> Json:
        try:
            return await self.api.result(exchange, deadline)
        except Rejected as error:
            if error.code != NO_STREAM:
                raise
        # A server that is starting up may deny for a moment that the stream exists.
        grace = Deadline.after(min(self.connection.max_silence, deadline.remaining / 2))
        async for _ in grace.retry_loop():
            try:
                return await self.api.result(self.api.resend(exchange, deadline), deadline)
            except Rejected as error:
                if error.code != NO_STREAM:
                    raise
                denial = error
        raise denial

    def _from_leader(self, answer: Json) -> Record | None:
        if answer.get("error"):  # Only "no such message" gets here.
            return None
        try:
            message = answer["message"]
            subject = message["subject"]
            sequence = message["seq"]
            time = message["time"].encode()
            data = a2b_base64(message.get("data", ""))
            block = a2b_base64(message.get("hdrs", ""))
            if type(subject) is str and is_sequence(sequence):
                return self.make(subject, data, sequence, block, time)
        except (AttributeError, KeyError, TypeError, ValueError):
            pass
        raise Unavailable(f"{self.api.prefix}.{self._get} got an unreadable answer")

    def start_page(
        self, filter: str, first: int, count: int, deadline: Deadline, scale: int = 1
    ) -> Page:
        """Ask for a page, which may be up to `scale` times as large as usual."""
        count = min(count, scale * PAGE_MESSAGES)
        size = scale * PAGE_BYTES
        query: Json = {"seq": first, "batch": count, "max_bytes": size}
        if filter != ">":  # A filter makes the server visit every block between matches.
            query["next_by_subj"] = filter
        frame = (self._direct, to_json(query), "")
        # The server stops only after the message that passes max_bytes.
        one_more = self.connection.client.max_payload
        page = Page([frame], deadline.at, self.connection.max_silence, size, one_more)
        self.connection.submit(page)
        return page

    def read_page(self, page: Page) -> list[Record]:
        """A page's messages, up to the first that is missing.

        The client can drop a reply. That shows, because each reply names the sequence before it.
        """
        if not page.replies:
            self.connection.check_permitted(self._direct)
        elif page.ended or len(page.replies) > 1:
            self._cut_pages = -math.inf
        elif not self.gets_one_reply:
            self._cut_pages += 1
            if self.gets_one_reply:
                logging.getLogger("natsoc").warning(
                    "reading stream %s slowly, as each request gets only one reply; if its API is "
                    "imported from another account, export it with response_type: stream",
                    self.stream,
                )
        records: list[Record] = []
        make = self.make
        signature = self._signature
        match_trailer = _TRAILER.match
        previous = b"0"
        for data, block in page.replies:
            stored, signed, rest = (block or b"").rpartition(signature)
            match = match_trailer(rest) if signed else None
            if not match:
                break
            subject, sequence, time, before = match.groups()
            if before != previous:
                break
            previous = sequence
            records.append(
                make(subject.decode("utf-8", "replace"), data, int(sequence), stored, time)
            )
        return records

    async def fetch(
        self, sequences: Sequence[int], cost: int, deadline: Deadline
    ) -> dict[int, Record]:
        """Those of `sequences` that a replica has, in one round trip. `cost` bounds their bytes."""
        frames = [(self._direct, b'{"seq":%d}' % sequence, "") for sequence in sequences]
        fetch = _Fetch(frames, deadline.at, self.connection.max_silence, cost)
        await self.connection.submit(fetch)
        if not fetch.replies:
            self.connection.check_permitted(self._direct)
        found: dict[int, Record] = {}
        for data, block in fetch.replies:
            stored, signed, rest = (block or b"").rpartition(self._signature)
            match = _TRAILER.match(rest) if signed else None
            if match:
                subject = match[1].decode("utf-8", "replace")
                sequence = int(match[2])
                found[sequence] = self.make(subject, data, sequence, stored, match[3])
        return found
