"""Sign-ups and sign-ins by an e-mail address, from 48 callers.

A sign-up claims an address and creates an aggregate, under a key. By hand it is one batch of two
messages, each guarded at 0, which cannot free an address or find an owner's. A sign-in finds the
owner of an address that is not cached. By hand it is one request for a subject's newest message.

"The same requests" are natsoc's, made with nats-py. A sign-up has the server count each of its four
subjects, and then stores four messages. A sign-in also reads the last message of that commit.
"""

import hmac
import json
import os
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from functools import partial
from itertools import count

import nats
from nats.aio.client import Client as NATS
from nats.js import JetStreamContext

from benchmarks.clients import nats_py
from benchmarks.clients.client import Client
from benchmarks.orders import Added, Order, evolve, next_line
from benchmarks.race import BASELINE, NATSOC, Result, check, race
from benchmarks.setting import Setting
from benchmarks.tenants import time_each
from natsoc import EventStore, Log, Repository, Unique, UnitOfWork, atomically
from natsoc.testing import Cluster

_SECRET = os.urandom(32)
_SAME = "the same requests"
_GUARD = "Nats-Expected-Last-Subject-Sequence"


async def unique_values(setting: Setting) -> AsyncIterator[Result]:
    async for result in _compare(setting, setting.url, 1, "one node"):
        yield result
    async with Cluster(3) as cluster:
        async for result in _compare(setting, cluster.url, 3, "three replicas"):
            yield result


async def _compare(setting: Setting, url: str, replicas: int, where: str) -> AsyncIterator[Result]:
    log = Log("USERS", subjects=["user.>", "email.>", "by-hand.>"], replicas=replicas, timeout=30)
    users = range(setting.sizes.tenants // 5)
    async with await nats.connect(url) as nc, nats_py.connect(url) as (client,):
        async with log.connect(nc):
            ours = _WithNatsoc(log)
            theirs = _ByHand(client, nc, nc.jetstream(timeout=30))
            sign_ups = {
                NATSOC: partial(time_each, ours.sign_up, users),
                BASELINE: partial(time_each, theirs.sign_up, users[: len(users) // 4]),
                _SAME: partial(time_each, theirs.sign_up_as_natsoc, users[: len(users) // 4]),
            }
            yield Result(f"Sign-ups, {where}", await race(sign_ups, setting.sizes.rounds))
            sign_ins = {
                NATSOC: partial(time_each, ours.sign_in, users),
                BASELINE: partial(time_each, theirs.sign_in, users),
                _SAME: partial(time_each, theirs.sign_in_as_natsoc, users),
            }
            yield Result(f"Sign-ins, {where}", await race(sign_ins, setting.sizes.rounds))
        await nc.jetstream(timeout=30).delete_stream(log.stream)


class _WithNatsoc:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._users = Repository(EventStore(log, "user", Added), initial=Order, evolve=evolve)
        self._emails = Unique(log, "email", secret=_SECRET)
        self._numbers = count()

    async def sign_up(self, _: int) -> None:
        number = next(self._numbers)

        async def work(unit: UnitOfWork) -> None:
            await self._emails.claim(unit, f"{number}@example.com", owner=number)
            await unit.execute(self._users, number, next_line, expect=0)

        check((await atomically(self._log, work, key=str(number))).duplicate, False)

    async def sign_in(self, number: int) -> None:
        owner = await self._emails.owner(f"{number}@example.com")
        check(owner and owner.id, str(number))


@dataclass(slots=True)
class _ByHand:
    client: Client
    nc: NATS
    jetstream: JetStreamContext
    _numbers: "count[int]" = field(default_factory=count)
    _stored: int = 0

    async def sign_up(self, _: int) -> None:
        assert self.client.commit
        number = next(self._numbers)
        claim = _subject(number), json.dumps({"owner": number}).encode(), {_GUARD: "0"}
        data = next_line(Order()).model_dump_json().encode()
        user = f"by-hand.user.{number}", data, {_GUARD: "0", "Nats-Msg-Id": f"by-hand-{number}"}
        check(await self.client.commit([claim, user]) > 0, True)
        self._stored += 1

    async def sign_up_as_natsoc(self, _: int) -> None:
        assert self.client.commit
        number = next(self._numbers)
        subjects = [f"by-hand.{kind}.{number}" for kind in ("key", "owner", "user")]
        subjects.insert(2, _subject(number))
        for subject in subjects:
            query = json.dumps({"subjects_filter": subject, "offset": 2**31 - 1}).encode()
            answer = await self.nc.request("$JS.API.STREAM.INFO.USERS", query, 30)
            check(json.loads(answer.data).get("total", 0), 0)
        claim = json.dumps({"owner": number}).encode()
        payloads = [b"", claim, claim, next_line(Order()).model_dump_json().encode()]
        messages = [(*each, {_GUARD: "0"}) for each in zip(subjects, payloads, strict=True)]
        check(await self.client.commit(messages) > 0, True)
        self._stored += 1

    async def sign_in(self, number: int) -> None:
        await self._find(number)

    async def sign_in_as_natsoc(self, number: int) -> None:
        last = await self.jetstream.get_msg("USERS", await self._find(number) + 1)
        check(str(last.subject).startswith("by-hand.user."), True)

    async def _find(self, number: int) -> int:
        """The sequence of an address's claim."""
        number %= self._stored
        message = await self.jetstream.get_last_msg("USERS", _subject(number))
        check(json.loads(message.data or b"")["owner"], number)
        return message.seq or 0


def _subject(number: int) -> str:
    digest = hmac.digest(_SECRET, f"{number}@example.com".encode(), "sha256")
    return f"by-hand.email.{digest[:16].hex()}"
