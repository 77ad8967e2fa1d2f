"""One client process: `python -m tests.faults.client FOLDER NAME LIFE URL...`.

It writes, reads, follows and projects until it reads a line, and then settles its writes. At a
second line it waits for the back office. At a third it lets its feed and its projection catch up,
and ends. It answers the first two with a line too.
"""

import asyncio
import gc
import json
import logging
import os
import sys
import traceback
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from random import Random
from zlib import crc32

import natsoc
from natsoc import Log, Position, Unavailable, Unsupported
from tests.faults.bank import SUBJECTS, Bank
from tests.faults.caller import Caller
from tests.faults.journal import Journal, read_lines
from tests.faults.plants import PLANTS
from tests.faults.reads import READS
from tests.faults.settings import STREAM, Settings
from tests.faults.writes import (
    MIX,
    NAME_MIX,
    OFFICE_WRITES,
    TAB_MIX,
    TENANTS,
    WALLET_MIX,
    WRITES,
    pick,
    pick_hot,
    pick_name,
    pick_own,
    pick_owner,
    pick_person,
    pick_tab,
    pick_wallet,
    plan,
)

_FILTERS = [">", "account.>", "pair.*.left"]
_OPEN = ("OutcomeUnknown", "cancelled")
_SETTLED = (
    "ok",
    "no-op",
    "refused",
    "Conflict",
    "WrongVersion",
    "Taken",
    "AggregateRemoved",
    "removed already",
)


class Client:
    def __init__(self, folder: Path, number: int, life: int, urls: list[str]) -> None:
        self.settings = settings = Settings(**json.loads((folder / "settings.json").read_text()))
        self.folder, self.number, self.urls = folder, number, urls
        self.name = f"{number}.{life}"
        earlier = folder / f"client-{number}.{life - 1}.jsonl"
        self.past = read_lines(earlier) if life else []
        self.journal = Journal(folder / f"client-{self.name}.jsonl")
        self.caller = Caller(self.name, self.journal, settings.cancel_rate)
        log = Log(STREAM, subjects=SUBJECTS, timeout=settings.timeout)
        self.office = settings.office
        if self.office:
            from tests.faults.office import Office

            self.bank = Office(log, self.journal, self.caller.new_id)
            if not settings.released:
                self.bank.open_unreleased_parts()
            self.workers = {n: w for n, w in self.bank.workers.items() if n in self.office}
        else:
            self.bank, self.workers = Bank(log), {}
        self.model = None
        if settings.projection:
            from tests.faults.model import Model  # SQLAlchemy is slow to import

            self.model = Model(self.bank, folder / "model.db")
        self.journal.write("code", package=natsoc.__file__)
        self.working = True
        self.commits = 0

    async def run(self) -> None:
        orders = asyncio.StreamReader()
        protocol = partial(asyncio.StreamReaderProtocol, orders)
        await asyncio.get_running_loop().connect_read_pipe(protocol, sys.stdin)
        async with AsyncExitStack() as stack, asyncio.TaskGroup() as tasks:
            chores = [tasks.create_task(self.journal.keep_time()), tasks.create_task(sweep())]
            connecting = tasks.create_task(self.connect(stack))
            finish = tasks.create_task(next_order(orders))
            await connecting
            filter, after = _FILTERS[self.number % len(_FILTERS)], self.last_followed()
            self.journal.write("follow", filter=filter, after=after)
            feed = await stack.enter_async_context(self.bank.log.follow(filter, after=after))
            chores += [tasks.create_task(self.follow(feed)), tasks.create_task(self.report())]
            chores += [tasks.create_task(insist(w.run)) for w in self.workers.values()]
            if self.model:
                stack.push_async_callback(self.model.engine.dispose)
                projecting = tasks.create_task(insist(self.model.projection.run))
            async with asyncio.TaskGroup() as workers:
                for call in unsettled(self.past):
                    workers.create_task(self.settle(None, **call))
                for n in range(self.settings.writers):
                    workers.create_task(self.write(n))
                workers.create_task(self.read(self.random("reader")))
                if self.model:
                    workers.create_task(self.read_model())
                if "mails" in self.office:
                    workers.create_task(self.wait_for_mails())
                if "erasure" in self.office:
                    workers.create_task(self.erase(self.random("eraser")))
                    workers.create_task(self.read_notes(self.random("notes")))
                if "tabs" in self.office:
                    workers.create_task(self.read_tabs(self.random("tabs")))
                if "tenants" in self.office:
                    workers.create_task(self.read_wallets(self.random("wallets")))
                if "unique" in self.office:
                    workers.create_task(self.look_up_names(self.random("names")))
                await finish
                self.working = False
            print("quiet", flush=True)
            await next_order(orders)
            for name in self.workers:
                await self.bank.drain(name)
                self.journal.write("drained", worker=name)
            print("quiet", flush=True)
            await next_order(orders)
            await insist(feed.caught_up)
            if self.model:
                await insist(self.model.projection.caught_up)
                await self.model.projection.stop()
                await projecting
            for chore in chores:
                chore.cancel()
        self.journal.write("done")

    def random(self, purpose: str) -> Random:
        return Random(f"{self.settings.seed} {self.name} {purpose}")

    async def connect(self, stack: AsyncExitStack) -> None:
        async def enter() -> dict:
            await stack.enter_async_context(self.bank.log.connect(self.urls, dont_randomize=True))
            return {}

        call = partial(self.caller.call, run=enter, random=None, kind="connect")
        while (await call(self.caller.new_id()))["outcome"] != "ok":
            await asyncio.sleep(0.1)

    async def write(self, number: int) -> None:
        random = self.random(f"writer {number}")
        mix = MIX | {kind: 10 for kind, part in OFFICE_WRITES.items() if part in self.office}
        if "tabs" in self.office:
            mix |= TAB_MIX
        if "tenants" in self.office:
            mix |= WALLET_MIX
        if "unique" in self.office:
            mix |= NAME_MIX
        mix = {kind: mix[kind] for kind in self.settings.writes or mix}
        while self.working:
            (kind,) = random.choices(list(mix), list(mix.values()))
            if random.random() < self.settings.contention:
                ids = [pick(random, self.settings.width) for _ in range(3)]
            else:
                ids = pick_own(random, f"{self.number}-{number}")
            if random.random() < self.settings.heat:
                ids[random.randrange(4) // 3] = pick_hot(random, self.settings.width, self.number)
            try:
                spec = await plan(self.bank, random, kind, ids)
            except (Unavailable, Unsupported):
                await asyncio.sleep(0.01)
                continue
            key = f"key-{self.caller.new_id()}" if random.random() < 0.4 else None
            if kind in WALLET_MIX:
                await self.carry_out_in_every_tenant(random, kind, spec, key)
            else:
                await self.carry_out(random, kind, spec, key)

    async def carry_out_in_every_tenant(self, random, kind: str, spec: dict, key) -> None:
        """With the same ids and key. The last meets the others' key stored, and they race."""
        *racing, last = [spec | {"tenant": each} for each in random.sample(TENANTS, len(TENANTS))]
        await asyncio.gather(*(self.carry_out(random, kind, each, key) for each in racing))
        await self.carry_out(random, kind, last, key)

    async def carry_out(self, random, kind: str, spec: dict, key) -> None:
        op = self.caller.new_id()
        first = self.attempt(random, op, op, kind, spec, key)
        if key and random.random() < 0.1:  # as from a user who clicks twice
            again = self.attempt(random, self.caller.new_id(), op, kind, spec, key)
            end, _ = await asyncio.gather(first, again)
        else:
            end = await first
        key = end.get("key", key)
        # A few open outcomes are left so, and a few acknowledged writes are repeated anyway.
        chance = 0.9 if end["outcome"] in _OPEN else 0.05 if end["outcome"] == "ok" else 0
        if key and random.random() < chance:
            await self.settle(random, op, kind, spec, key)

    async def attempt(self, random, id: str, op: str, kind: str, spec: dict, key) -> dict:
        run = partial(WRITES[kind], self.bank, {"op": op, "call": id}, key, **spec)
        end = await self.caller.call(id, run, random, op=op, kind=kind, spec=spec, key=key)
        self.commits += end["outcome"] == "ok" and id == op
        return end

    async def settle(self, random, op: str, kind: str, spec: dict, key: str) -> None:
        while True:
            end = await self.attempt(random, self.caller.new_id(), op, kind, spec, key)
            if end["outcome"] in _SETTLED:
                return
            await asyncio.sleep(0.05)

    async def read(self, random: Random) -> None:
        while self.working:
            kind, id = random.choice(list(READS)), pick(random, self.settings.width)
            at_least = self.heard() if random.random() < 0.5 else None
            call, run = self.caller.new_id(), partial(READS[kind], self.bank, id, at_least)
            if kind == "replay":
                run = partial(run, partial(self.journal.write, "step", id=call))
            floor = at_least.sequence if at_least else 0
            await self.caller.call(call, run, random, kind=kind, at_least=floor)
            await asyncio.sleep(random.uniform(0, 0.06))

    async def read_model(self) -> None:
        while self.working:
            position = self.caller.written
            run = partial(self.model.wait, position, self.settings.timeout)
            end = await self.caller.call(self.caller.new_id(), run, None, kind="wait")
            waited = position.sequence if position and end["outcome"] == "ok" else 0
            self.journal.write("model", waited=waited, newest=await self.model.newest())
            await asyncio.sleep(0.2)

    async def wait_for_mails(self) -> None:
        while self.working:
            position = self.caller.written
            run = partial(self.bank.wait_for_mails, position, self.settings.timeout)
            until = position.sequence if position else 0
            await self.caller.call(
                self.caller.new_id(), run, None, kind="wait for mails", until=until
            )
            await asyncio.sleep(0.2)

    async def erase(self, random: Random) -> None:
        """One that fails or is cancelled is mostly repeated, as the docs ask."""
        owner = pick_owner(random)
        while self.working:
            run = partial(self.bank.erase, owner)
            end = await self.caller.call(
                self.caller.new_id(), run, random, kind="erase", owner=owner
            )
            if end["outcome"] == "ok" or random.random() < 0.2:
                owner = pick_owner(random)
            await asyncio.sleep(random.uniform(0, 1))

    async def read_notes(self, random: Random) -> None:
        while self.working:
            id, until = pick_person(random), random.choice([None, random.randint(1, 8)])
            run = partial(self.bank.read_notes, id, until)
            await self.caller.call(
                self.caller.new_id(), run, random, kind="notes", group=f"person.{id}"
            )
            await asyncio.sleep(random.uniform(0, 0.1))

    async def read_tabs(self, random: Random) -> None:
        reads = {"load tab": self.bank.tabs.load, "read tab": self.bank.tabs.read}
        while self.working:
            kind = random.choice(list(reads))
            tab = pick_tab(random)
            at_least = self.heard() if random.random() < 0.5 else None
            run = partial(reads[kind], tab, at_least)
            floor = at_least.sequence if at_least else 0
            await self.caller.call(
                self.caller.new_id(), run, random, kind=kind, tab=tab, at_least=floor
            )
            await asyncio.sleep(random.uniform(0, 0.1))

    async def read_wallets(self, random: Random) -> None:
        reads = {"load wallet": self.bank.wallets.load, "read wallet": self.bank.wallets.read}
        while self.working:
            kind = random.choice(list(reads))
            at_least = self.heard() if random.random() < 0.5 else None
            run = partial(reads[kind], random.choice(TENANTS), pick_wallet(random), at_least)
            floor = at_least.sequence if at_least else 0
            await self.caller.call(self.caller.new_id(), run, random, kind=kind, at_least=floor)
            await asyncio.sleep(random.uniform(0, 0.2))

    async def look_up_names(self, random: Random) -> None:
        while self.working:
            name = pick_name(random)
            run = partial(self.bank.members.look_up, name)
            await self.caller.call(self.caller.new_id(), run, random, kind="look up", name=name)
            await asyncio.sleep(random.uniform(0, 0.2))

    def heard(self) -> Position | None:
        """The newest position that any client has passed on, as a token."""
        tokens = [path.read_text() for path in self.folder.glob("*.token")]
        return Position.parse(max(tokens)) if tokens else None

    async def report(self) -> None:
        draft = self.folder / f"{self.number}.draft"
        while True:
            await asyncio.sleep(0.1)
            if self.commits:
                draft.write_text(str(self.caller.written))
                draft.replace(draft.with_suffix(".token"))
                print(self.commits, flush=True)
                self.commits = 0
            if self.office and self.bank.steps:
                print("step", flush=True)
                self.bank.steps = 0

    def last_followed(self) -> int:
        places = (line for line in reversed(self.past) if line["type"] in ("fed", "follow"))
        return next((line.get("after", line.get("sequence")) for line in places), 0)

    async def follow(self, feed) -> None:
        while True:
            record = await insist(partial(anext, feed))  # It cannot start on an unfit stream.
            digest = crc32(record.data, crc32(record.subject.encode()))
            self.journal.write("fed", sequence=record.sequence, digest=digest)


def unsettled(past: list[dict]) -> list[dict]:
    """The keyed writes that a killed process left open."""
    calls, open = {}, {}
    for line in past:
        if line["type"] == "call" and "op" in line:
            calls[line["id"]] = line["op"]
            open[line["op"]] = {name: line[name] for name in ("op", "kind", "spec", "key")}
        elif line["type"] == "end":
            op = calls.pop(line["id"], None)
            if op and (line["outcome"] in _SETTLED or line["id"] == op):
                open.pop(op, None)
    return [call for call in open.values() if call["key"]]


async def next_order(orders: asyncio.StreamReader) -> None:
    if not await orders.readline():
        os._exit(3)  # The harness is gone.


async def sweep() -> None:
    """Collecting garbage by the clock costs less than Python's own schedule.

    It also shows a task's unretrieved exception soon, before the process may be killed.
    """
    gc.disable()
    gc.freeze()
    while True:
        await asyncio.sleep(2)
        gc.collect()


async def insist(call) -> None:
    while True:
        try:
            return await call()
        except (Unavailable, Unsupported):
            await asyncio.sleep(0.1)


def is_not_from_resubscribing(record: logging.LogRecord) -> bool:
    """nats-py sends all its subscriptions again without a look at the new socket.

    If that one has died too, asyncio warns of each from the fifth on, and nats-py reconnects.
    """
    callers = (frame.name for frame in traceback.extract_stack())
    return record.msg != "socket.send() raised exception." or "_attempt_reconnect" not in callers


async def main(folder: str, number: str, life: str, *urls: str) -> None:
    client = Client(Path(folder), int(number), int(life), list(urls))
    # natsoc's log is kept for diagnosis. Anything on stderr, asyncio's log too, is a violation.
    logger, handler = logging.getLogger("natsoc"), logging.FileHandler(f"{folder}/{number}.log")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logging.getLogger("asyncio").addFilter(is_not_from_resubscribing)
    if client.settings.plant:
        PLANTS[client.settings.plant]()
    await client.run()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
