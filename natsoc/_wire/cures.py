"""What an operator can do about a setting that is in natsoc's way."""

import shlex
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

from natsoc._errors import Disallowed, Rejected
from natsoc._format.subjects import overlap

BATCH_TOO_LARGE = 10199
NO_CLUSTER = 10074
ANEW = "that cannot be edited, so copy the messages into a new stream"
LOWERED_SIZE = (
    "if the stream already has a larger message, restoring its backups then takes one more step: "
    'see "Backup and restore" in docs/operations.md'
)

_WINDOW = 120 * 10**9
_ADVICE = {
    10065: "a subject belongs to one stream, so use that one ({nats} stream ls) or other subjects",
    NO_CLUSTER: "connect to a cluster, or leave replicas out",
}
_SETTINGS = {
    10027: "the account's max_streams is reached, and a bucket counts as a stream; raise it",
    10113: "the account has max_bytes_required, so {give_size}",
    10174: (
        "allow_atomic was turned off, as by a program that declares the stream again (give "
        "FastStream's JStream declare=False); turn it on with: {allow_batch}"
    ),
    BATCH_TOO_LARGE: (
        "the server's jetstream.limits.batch.max_msgs bounds a commit, markers included; raise "
        "it, or split the commit"
    ),
}


class Cures(NamedTuple):
    """The `nats` commands that change one stream. Each can be pasted into a shell."""

    stream: str
    domain: str | None = None

    def of_bucket(self, bucket: str) -> "Cures":
        return Cures(f"KV_{bucket}", self.domain)

    def edit(self, *flags: str) -> str:
        return self._nats("stream", "edit", self.stream, *flags)

    def scale(self, replicas: int, buckets: Sequence[str] = ()) -> str:
        """Scale the stream, and the `buckets` that have to grow with it."""
        cures = [self, *map(self.of_bucket, buckets)]
        return " && ".join(each.edit("--replicas", str(replicas)) for each in cures)

    def add_subjects(self, present: Sequence[str], wanted: Sequence[str]) -> str:
        """The server refuses subjects that overlap, so one that covers them takes their place."""
        subjects = list(present)
        for subject in wanted:
            while overlapping := [other for other in subjects if overlap(other, subject)]:
                subjects = [other for other in subjects if other not in overlapping]
                subject = reduce(_covering, overlapping, subject)
            subjects.append(subject)
        return self.edit("--subjects", ",".join(subjects))

    def set_window(self, config: dict[str, Any]) -> str:
        window = default_window(config)
        return self.edit("--dupe-window", "2m" if window == _WINDOW else f"{window}ns")

    def refusal(self, text: str, code: int) -> Rejected:
        """The error for what the server refused, with the cure if one is known."""
        cure = _SETTINGS.get(code) or _ADVICE.get(code)
        if not cure:
            return Rejected(text, code=code)
        give_size = 'give Log(...) a size, such as config={"max_bytes": 2**30}'
        if self.stream.startswith("KV_"):
            bucket = self.stream.removeprefix("KV_")
            add = self._nats("kv", "add", bucket, "--max-bucket-size", "1GB")
            give_size = f"create the bucket with a size, and with the stream's --replicas: {add}"
        cure = cure.format(
            nats=self._nats(), give_size=give_size, allow_batch=self.edit("--allow-batch")
        )
        kind = Disallowed if code in _SETTINGS else Rejected
        return kind(f"{text}; {cure}", code=code)

    def _nats(self, *words: str) -> str:
        domain = ("--js-domain", self.domain) if self.domain else ()
        return shlex.join(["nats", *domain, *words])


def default_window(config: dict[str, Any]) -> int:
    """The duplicate window in nanoseconds. The server refuses one that is longer than `max_age`."""
    return min(config.get("max_age") or _WINDOW, _WINDOW)


def _covering(one: str, other: str) -> str:
    """The narrowest filter that covers two overlapping ones."""
    tokens: list[str] = []
    for ours, theirs in zip(one.split("."), other.split("."), strict=False):
        if ">" in (ours, theirs):
            return ".".join([*tokens, ">"])
        tokens.append(ours if ours == theirs else "*")
    return ".".join(tokens)
