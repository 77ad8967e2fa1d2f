"""Whether the buckets beside a stream keep what natsoc puts in them."""

from collections.abc import Iterable, Iterator, Sequence

from natsoc._cli.shared.application import StoreCode
from natsoc._errors import Unavailable
from natsoc._format.buckets import PURPOSES, default_bucket, key_token
from natsoc._log.jetstream import Finding
from natsoc._log.session import Session, Stream

_AT_STAKE = {
    "keys": "every encrypted value",
    "checkpoints": "the projections' places, so that they handle events again",
    "timers": "the timers' index",
    "snapshots": "the snapshots",
    "": "what it holds",
}


async def check_buckets(
    session: Session, named: Iterable[str], stores: Sequence[StoreCode]
) -> list[Finding]:
    """Check the buckets with the default names, those that the code uses, and those `named`."""
    purposes = dict.fromkeys(named, "")
    must_exist = set(purposes)
    purposes |= {default_bucket(purpose, session.stream.name): purpose for purpose in PURPOSES}
    for store in stores:
        purposes |= store.buckets
    findings: list[Finding] = []
    for name, purpose in purposes.items():
        try:
            bucket = await session.bucket(purpose, name).find(session.deadline())
        except Unavailable as error:
            cure = "if it exists, check again as a user who may read it"
            findings.append(Finding(False, f"bucket {name} was not checked: {error}", cure))
            continue
        if bucket:
            findings += _check_bucket(name, purpose, bucket, session.stream)
            if purpose == "snapshots":
                findings += await _find_personal_snapshots(session, name, bucket, stores)
        elif name in must_exist:
            findings.append(Finding(True, f"bucket {name} does not exist", "check its name"))
    return findings


async def _find_personal_snapshots(
    session: Session, name: str, stream: Stream, stores: Sequence[StoreCode]
) -> list[Finding]:
    """A store with a keyring saves no snapshots, so any are from before its fields were marked."""
    bucket = session.bucket("snapshots", name)
    findings = []
    for store in (each.codec.store for each in stores if each.codec.sealing):
        keys = f"{key_token(store)}.>"
        if await bucket.has(keys, session.deadline()):
            findings.append(
                Finding(
                    True,
                    f"bucket {name} has snapshots of store {store}, with its values in the clear",
                    f"run: nats stream purge {stream.name} --subject '{bucket.prefix}{keys}'",
                )
            )
    return findings


def _check_bucket(name: str, purpose: str, bucket: Stream, stream: Stream) -> Iterator[Finding]:
    at_stake = _AT_STAKE[purpose]
    if bucket.replicas < stream.replicas:
        yield Finding(
            True,
            f"bucket {name} has num_replicas {bucket.replicas} and its stream has "
            f"{stream.replicas}, so losing a server can lose {at_stake}",
            f"change it with: {bucket.cures.scale(stream.replicas)}",
        )
    if purpose == "snapshots":  # A snapshot that is lost is made again.
        return
    if bucket.is_in_memory:
        yield Finding(
            True,
            f"bucket {name} has storage memory, so stopping its servers loses {at_stake}",
            "that cannot be edited, so copy its entries into a bucket with file storage",
        )
    if bucket.drops_old_messages:
        yield Finding(
            True,
            f"bucket {name} drops old values (by max_age, or a limit with discard old), so it can "
            f"lose {at_stake}",
            f"change it with: {bucket.cures.edit('--max-age', '0', '--discard', 'new')}",
        )
    if purpose == "keys" and bucket.per_subject != 1:
        yield Finding(
            True,
            f"bucket {name} keeps earlier values, so a key outlives its erasure",
            f"change it with: {bucket.cures.edit('--max-msgs-per-subject=1')}",
        )
