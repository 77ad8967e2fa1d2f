"""Finding or creating a log's stream, and checking that it is fit."""

import logging
from contextlib import suppress

from natsoc._errors import Rejected, Unavailable, Unsupported
from natsoc._format.buckets import PURPOSES, default_bucket
from natsoc._time import Deadline
from natsoc._wire import fitness, tap
from natsoc._wire.api import Api, Json
from natsoc._wire.cures import NO_CLUSTER, Cures
from natsoc._wire.fitness import Finding, Needs
from natsoc._wire.stream import Route, Stream

_REPLICAS_ON_A_CLUSTER = 3
_CANNOT_PLACE = (
    10005,  # no suitable peers
    10023,  # insufficient resources
    10047,  # insufficient storage
    10120,  # the account has no limits for so many replicas
)


async def open_stream(
    api: Api, name: str, needs: Needs, replicas: int | None
) -> tuple[Stream, list[Finding]]:
    """Find or create the stream. Returns it, and the findings that put its history at risk.

    Raises `Unsupported` if the stream is unfit.
    """
    deadline = api.connection.deadline()
    cures = Cures(name, api.domain)
    replicas = needs.config.get("num_replicas", replicas)
    info = await api.find_stream(name, deadline)
    if not info:
        info = await _create(api, name, needs, replicas, deadline)
    config = info["config"]
    if old := list(fitness.check_release(config)):
        if info.get("did_create") and not info["state"]["messages"]:
            # An old server drops allow_atomic, and the stream would still lack it after an upgrade.
            await api.call(f"STREAM.DELETE.{name}", None, deadline)
        _refuse(old)
    findings = list(fitness.check_settings(config, needs, cures))
    _refuse(findings)
    stream = Stream(info, needs.read_only, Route.of(api, info))
    stream.needs = needs
    if not info.get("did_create"):
        findings += fitness.check_requested(config, needs.config, cures)
        if replicas and stream.replicas < replicas:
            findings.append(await _too_few_replicas(api, stream, replicas))
    for finding in fitness.check_known_bugs(config):
        logging.getLogger("natsoc").warning("%s", finding)
    return stream, findings


async def _create(
    api: Api, name: str, needs: Needs, replicas: int | None, deadline: Deadline
) -> Json:
    if not needs.subjects or needs.read_only:
        raise Unsupported(
            f"stream {name} does not exist; check the name and domain, or give Log(...) "
            "subjects (without read_only) to create it"
        )
    if replicas is None and _is_single_server(api):
        replicas = 1
    config = fitness.new_config(
        name, needs.subjects, replicas or _REPLICAS_ON_A_CLUSTER, needs.config
    )
    _refuse(list(fitness.check_settings(config, needs, Cures(name, api.domain))))
    # Behind a leaf node, only the answer tells whether the stream's server is in a cluster.
    try:
        info = await api.ensure_stream(config, deadline)
    except Rejected as error:
        if replicas is None and error.code == NO_CLUSTER:
            return await _create(api, name, needs, 1, deadline)
        if replicas is None and error.code in _CANNOT_PLACE:
            error.args = (
                f"{error}; on a cluster a new stream gets three replicas, so make room for them, "
                "or give Log(...) replicas=1",
            )
        raise
    if "cluster" not in info:  # A single server leaves that out of its answer to a create.
        info |= await api.find_stream(name, deadline) or {}
    return info


def _is_single_server(api: Api) -> bool:
    """Whether the connected server keeps the streams itself, and is in no cluster."""
    server = tap.server_info(api.connection.client)
    keeps_streams = server.get("jetstream") and api.domain in (None, server.get("domain"))
    return bool(keeps_streams) and not server.get("cluster")


async def _too_few_replicas(api: Api, stream: Stream, wanted: int) -> Finding:
    """The cure names the stream's buckets too, since they do not grow with it."""
    buckets = await _buckets_with_fewer(api, stream, wanted) if stream.is_clustered else []
    return Finding(
        False,
        f"stream {stream.name} has num_replicas {stream.replicas}, not the {wanted} asked for, so "
        "losing a server can lose history",
        "on a cluster, scale it and all its buckets, which `natsoc check` confirms: "
        + stream.cures.scale(wanted, buckets),
    )


async def _buckets_with_fewer(api: Api, stream: Stream, replicas: int) -> list[str]:
    buckets = []
    for purpose in PURPOSES:
        bucket = default_bucket(purpose, stream.name)
        with suppress(Unavailable):  # A process may be denied the buckets that it does not use.
            briefly = Deadline.after(api.connection.timeout / 8)
            info = await api.find_stream(f"KV_{bucket}", briefly)
            if info and info["config"]["num_replicas"] < replicas:
                buckets.append(bucket)
    return buckets


def _refuse(findings: list[Finding]) -> None:
    if refusal := fitness.refusal(findings):
        raise Unsupported(refusal)
