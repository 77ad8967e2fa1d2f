"""A bank whose accounts can be removed, and ways to look at its stream from outside natsoc."""

import json
import os
from base64 import b64decode
from contextlib import asynccontextmanager

from natsoc import ANY, EventStore, Log, Projection, Removed, Repository, atomically
from tests.cli.support import process
from tests.domain.support import Deposited, deposit, deposits
from tests.support import PATIENCE, running, soon, until


def add(balance, event):
    assert type(event) is Deposited
    return balance + event.cents


def server_options(url):
    return "--server", url, "--no-context", "--timeout", str(PATIENCE)


class Bank:
    """Two stores. A state is a balance."""

    def __init__(self, log, snapshots=None, **options):
        self.log = log
        self.store = EventStore(log, "account", Deposited | Removed, **options)
        self.accounts = Repository(self.store, initial=int, evolve=add, snapshots=snapshots)
        self.others = Repository(
            EventStore(log, "other", Deposited | Removed), initial=int, evolve=add
        )

    async def pay(self, id, *amounts, **options):
        return await self.accounts.execute(id, deposit(*amounts), **options)

    async def remove(self, *ids):
        return [await self.store.remove(id, expect=ANY) for id in ids][-1]

    async def pay_all(self, *ids, cents=1, **options):
        """Pay into them all in one commit. An id that starts with `o` is in the other store."""

        async def work(unit):
            for id in ids:
                await unit.execute(
                    self.others if id[0] == "o" else self.accounts, id, deposit(cents)
                )

        return await atomically(self.log, work, **options)

    async def fill(self):
        """`a`, `b` and `o1` are removed, and share commits with `c` and `o2` in every order."""
        await self.store.append("a", deposits(1, 2, 3), expect=0)
        await self.pay_all("a", "c", "b", cents=4, key="first and last")
        await self.pay_all("c", "a", "o2", cents=5)
        await self.pay_all("a", "o1", "b", cents=6, key="none left", fingerprint="x")
        for n in range(40):
            await self.pay("bc"[n % 2], 10)
        await self.remove("a", "b")
        await self.others.store.remove("o1", expect=1)
        await self.pay("c", 7)

    def view(self, name="view", hook=None, stores=None, **options):
        """A projection, and its list of each event's id and cents; `None` for `Removed`."""
        seen = []

        async def handle(event, _):
            if hook:
                await hook(event)
            seen.append((event.aggregate_id, getattr(event.data, "cents", None)))

        async def clear(_):
            seen.clear()

        stores = stores or [self.store, self.others.store]
        return Projection(name, stores, handle, clear=clear, **options), seen

    async def rebuilt(self):
        """What a new projection gets."""
        view, seen = self.view("rebuild")
        await catch_up(view)
        return seen


LEFT_BY_A_PURGE = [
    ("c", 4),
    ("c", 5),
    ("o2", 5),
    *[("c", 10)] * 20,
    ("a", None),
    ("b", None),
    ("o1", None),
    ("c", 7),
]
"""What a projection gets of `Bank.fill` after a purge."""
PURGED = 6 + 22 + 1
"""How many events that purge deletes: those of `a`, `b` and `o1`."""


async def catch_up(view):
    async with running(view):
        await view.caught_up(PATIENCE)


async def stored(site):
    """By sequence, the subject and payload of every message, markers included."""
    async with Log(site.stream, read_only=True, timeout=PATIENCE).connect(site.urls[0]) as log:
        session = log._connected()
        scan = session.scan(">", 0, (await log.head()).sequence)
        sequences = []
        while page := await scan.page(session.deadline()):
            sequences += [record.sequence for record in page]
    # A replica may not have deleted them yet, so the leader has the last word.
    answers = {n: await site.api("STREAM.MSG.GET", {"seq": n}, check=False) for n in sequences}
    return {n: (await site.message(n))[:2] for n, each in answers.items() if "error" not in each}


async def until_deleted(site, sequence=None):
    """Wait until every replica has deleted `sequence`, by default the highest that is missing.

    A replica deletes a moment after its leader, and any of them may answer a read.
    """
    if sequence is None:
        state = (await site.api("STREAM.INFO", {"deleted_details": True}))["state"]
        sequence = max([state["first_seq"] - 1, *state.get("deleted", ())])
    request = f"$JS.API.DIRECT.GET.{site.stream}", b'{"seq":%d}' % sequence, PATIENCE

    async def is_gone():
        return not any([(await site.nc.request(*request)).data for _ in range(40)])

    if site.replicas > 1 and sequence > 0:
        await until(is_gone)


async def entries(site, purpose):
    """By key, the values in one of the stream's buckets, from its leader."""
    name = f"natsoc-{purpose}-{site.stream}"
    info = await site.api("STREAM.INFO", {"subjects_filter": ">"}, stream=f"KV_{name}")
    found = {}
    for subject in info["state"].get("subjects", ()):
        query = {"last_by_subj": subject}
        answer = await site.api("STREAM.MSG.GET", query, stream=f"KV_{name}", check=False)
        if data := answer.get("message", {}).get("data"):
            found[subject.removeprefix(f"$KV.{name}.")] = b64decode(data)
    return found


def recorded_in(messages):
    """The sequences in the complete records of gaps among `messages`, read by docs/format.md."""
    records = {}
    for subject, data in messages.values():
        if subject.endswith(".gaps"):
            marker = json.loads(data)
            records.setdefault(marker["record"], []).append(marker)
    whole = [
        each for parts in records.values() if len(parts) == parts[0]["parts"] for each in parts
    ]
    return {n for each in whole for first, last in each["ranges"] for n in range(first, last + 1)}


def kept_in(path):
    """By sequence, the subject and payload of each message in a whole export file."""
    if not path.exists():
        return {}
    _, *lines, closing = map(json.loads, path.read_text().splitlines())
    assert closing == {"natsoc_end": True, "messages": len(lines)}
    return {line["sequence"]: (line["subject"], line["data"].encode()) for line in lines}


async def tear(site, *subjects, size=7, key=None):
    """Store only a commit's first messages, as a full disk does, and return their sequences."""
    commit = os.urandom(12).hex()
    messages = [(subject, place) for place, subject in enumerate(subjects, 1)]
    if key:
        messages.insert(0, (f"_natsoc.{site.stream}.key.{key}", 0))
    shared = {"Natsoc-Key": f"{key} permanent"} if key else {}
    return [
        await site.foreign(
            subject, {"cents": 1000}, {"Natsoc-Commit": f"{commit} {place} {size}", **shared}
        )
        for subject, place in messages
    ]


@asynccontextmanager
async def held_at(site, request, command, *arguments):
    """Run the installed command until it sends `request`, which is then kept from the server.

    Yields the process, and a future. Cancelling that future lets the command go on.
    """
    proxy = await site.proxy()
    hold = proxy.drop_request(request, count=10**6)
    reached = proxy.wait_for_request(request)
    words = [command, site.stream, *arguments, *server_options(proxy.url)]
    async with process(proxy.url, *words) as child:
        await soon(reached)
        yield child, hold


def about_the_stream(lines):
    """Leaves out the warning that the oldest supported servers get, whatever their streams hold."""
    return [line for line in lines if "when a program creates it again" not in line]


def findings_in(output):
    """The errors and warnings that `natsoc check` has printed about a stream."""
    assert "is fit to be an event store" in output
    lines = about_the_stream(output.splitlines())
    return [line for line in lines if line.startswith(("error:", "warning:"))]
