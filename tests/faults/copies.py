"""The stream through plain nats-py: above all, each node's own copy of it at the end."""

import asyncio
import json
import os
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from zlib import crc32

import nats

from tests.faults.evidence import plain
from tests.faults.settings import STREAM
from tests.support import ask, routed, until

REJOIN_SECONDS = 300
"""A former leader drops the writes that it could not store one by one, and takes about three
seconds for each. Its /healthz says "ok" now and then meanwhile (seen on 2.15.1)."""
_TRIES = 40
_FILLER = f"_natsoc.{STREAM}.filler"


@asynccontextmanager
async def _connect(url: str):
    nc = await nats.connect(url, connect_timeout=30)
    try:
        yield nc
    finally:
        await nc.close()


async def head(url: str) -> int:
    """The leader's last sequence."""
    async with _connect(url) as nc:
        for _ in range(_TRIES):
            try:
                return (await nc.jetstream(timeout=2).stream_info(STREAM)).state.last_seq
            except nats.errors.Error:
                await asyncio.sleep(0.5)
    raise TimeoutError(f"stream {STREAM} has no leader")


async def are_all_current(url: str) -> bool:
    """Whether the leader finds that every replica has caught up."""
    async with _connect(url) as nc:
        try:
            info = await ask(nc, f"STREAM.INFO.{STREAM}", seconds=2)
        except nats.errors.Error:
            return False
    if "error" in info:
        return False
    cluster = info.get("cluster") or {}
    replicas = cluster.get("replicas") or []
    has_leader = bool(cluster.get("leader")) or not replicas
    return has_leader and all(each["current"] and not each.get("lag") for each in replicas)


async def begin_new_file(url: str) -> None:
    """A file holds 8 MB. The filler goes among the markers, which readers pass over."""
    async with _connect(url) as nc:
        js = nc.jetstream(timeout=30)
        for _ in range(10):
            stamp = {"Natsoc-Commit": f"{os.urandom(12).hex()} 1 1"}
            await js.publish(_FILLER, b" " * 850_000, headers=stamp)


async def wait_until_applied(url: str) -> None:
    """A leader is named before it has stored what its Raft log holds, but hears writes after."""
    async with _connect(url) as nc:
        await routed(nc, _FILLER)


async def read(url: str) -> list[dict]:
    """All that a single node has by now."""
    await _read_on(url, copy := [], await head(url))
    return copy


async def delete_bucket(url: str, name: str) -> None:
    async with _connect(url) as nc:
        await nc.jetstream(timeout=30).delete_key_value(name)


async def save(servers, cluster, folder: Path) -> None:
    """A node is cut off while it is read, so that no other can answer for it."""
    with suppress(TimeoutError):  # The checker then finds a copy that is short.
        await until(lambda: are_all_current(servers[0].url), REJOIN_SECONDS)
    leader = await cluster.leader(STREAM) if cluster else servers[0]
    last = await head(leader.url)
    copies: dict[int, list[dict]] = {n: [] for n in range(len(servers))}
    for attempt in range(8):
        behind = [n for n, copy in copies.items() if not copy or copy[-1]["sequence"] < last]
        if not behind:
            break
        if cluster:
            cluster.heal()
            await asyncio.sleep(2 * attempt)  # for a replica that is still catching up
            for n in behind:
                cluster.partition(servers[n])
        for n in behind:
            copies[n] = []  # A node that was behind may since have deleted what was read from it.
            await _read_on(servers[n].url, copies[n], last)
    for n, copy in copies.items():
        _write(folder, n, copy)


async def save_as_they_are(servers, folder: Path) -> None:
    """A stream that has stopped may have no leader, but it still answers direct gets."""
    for n, server in enumerate(servers):
        await _read_on(server.url, copy := [], 2**62)
        _write(folder, n, copy)


def _write(folder: Path, node: int, copy: list[dict]) -> None:
    with (folder / f"stream-{node}.jsonl").open("w") as file:
        file.writelines(json.dumps(message) + "\n" for message in copy)


async def _read_on(url: str, copy: list[dict], last: int) -> None:
    async with _connect(url) as nc:
        while (first := copy[-1]["sequence"] + 1 if copy else 1) <= last:
            inbox = await nc.subscribe(nc.new_inbox())
            size = min(2000, last + 1 - first)
            # Without a subject, the server gives nothing if the first sequence has been purged.
            query = json.dumps({"seq": first, "next_by_subj": ">", "batch": size}).encode()
            await nc.publish(f"$JS.API.DIRECT.GET.{STREAM}", query, reply=inbox.subject)
            try:
                while "Nats-Sequence" in (message := await inbox.next_msg(5)).headers:
                    headers = message.headers
                    sequence = int(headers["Nats-Sequence"])
                    subject, data = headers["Nats-Subject"], message.data.decode()
                    if subject == _FILLER:  # A long run has hundreds of megabytes of those.
                        data = f"{len(data)} bytes with CRC {crc32(message.data)}"
                    copy.append(plain(sequence, subject, data, headers))
            except (nats.errors.TimeoutError, nats.errors.NoRespondersError):
                return
            await inbox.unsubscribe()
            if not copy or copy[-1]["sequence"] < first:
                return
