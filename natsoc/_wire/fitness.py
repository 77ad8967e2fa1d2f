"""Whether a server and a stream are fit to be an event store, and the settings of a new one."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from natsoc._format.commits import marker_subject
from natsoc._format.subjects import covers
from natsoc._wire.api import Json
from natsoc._wire.cures import ANEW, LOWERED_SIZE, Cures, default_window

INCARNATION = "natsoc.incarnation"
RELEASES = "2.12.14+, 2.14.4+ or any later line"
_DURATIONS = {"max_age": "--max-age", "duplicate_window": "--dupe-window"}


class Finding(NamedTuple):
    fatal: bool
    """natsoc cannot work. Otherwise history is only at risk."""
    problem: str
    cure: str

    def __str__(self) -> str:
        return f"{self.problem}; {self.cure}"


class Needs(NamedTuple):
    """What one log asks of its stream."""

    subjects: Sequence[str] = ()
    read_only: bool = False
    config: Mapping[str, Any] = MappingProxyType({})
    """The log's own. A setting that loses history is allowed only if this names it too."""

    def check(self, config: Json, cures: Cures) -> list[Finding]:
        # An old server lacks the settings that the other findings would ask for.
        return list(check_release(config)) or list(check_settings(config, self, cures))


def refusal(findings: Iterable[Finding]) -> str:
    """The text of the error for these; empty if none is fatal."""
    return "\n".join(str(finding) for finding in findings if finding.fatal)


def has_markers(config: Json) -> bool:
    markers = marker_subject(config["name"], ">")
    return any(covers(subject, markers) for subject in config.get("subjects") or ())


def new_config(
    stream: str, subjects: Sequence[str], replicas: int, overrides: Mapping[str, Any]
) -> Json:
    config: Json = {
        "subjects": subjects,
        "storage": "file",
        "retention": "limits",
        "discard": "new",  # With "old", a batch on a full stream can evict its own head.
        "num_replicas": replicas,
        "allow_atomic": True,
        "allow_direct": True,
        **overrides,
        "name": stream,
    }
    if config.get("sources"):  # which would turn the window off
        config.setdefault("duplicate_window", default_window(config))
    if not has_markers(config):
        config["subjects"] = [*config["subjects"], marker_subject(stream, ">")]
    config["metadata"] = {**config.get("metadata", {}), INCARNATION: os.urandom(16).hex()}
    return config


def is_supported(version: str) -> bool:
    """Before these, a batch with an override guard can commit although the guard is stale."""
    release = _parse_release(version)
    return release >= (2, 14, 4) or (2, 12, 14) <= release < (2, 13, -1)


def dates_restores(config: Json) -> bool:
    """Whether a restore gives the stream a new `created` time. 2.14 keeps the backup's."""
    return _parse_release(_leaders_version(config)) >= (2, 15, 0)


def _parse_release(version: str) -> tuple[int, int, int]:
    """A pre-release counts as the patch before it."""
    match = re.match(r"v?(\d+)\.(\d+)\.(\d+)(-?)", version)
    return (int(match[1]), int(match[2]), int(match[3]) - bool(match[4])) if match else (0, 0, 0)


def _leaders_version(config: Json) -> str:
    """The connected server may be another, so this asks the stream: its leader fills this in."""
    return (config.get("metadata") or {}).get("_nats.ver") or ""


def check_release(config: Json) -> Iterator[Finding]:
    version = _leaders_version(config)
    if not is_supported(version):
        yield Finding(
            True,
            f"stream {config['name']} is led by nats-server {version or '2.10 or older'}, which "
            "can accept a write under a stale guard",
            f"upgrade to {RELEASES}",
        )


def check_known_bugs(config: Json) -> Iterator[Finding]:
    version = _leaders_version(config)
    if fixed := {"2.12.14": "2.12.15", "2.14.4": "2.14.5"}.get(version):
        yield Finding(
            False,
            f"stream {config['name']} is led by nats-server {version}, which can empty a stream "
            "when a program creates it again",
            f"upgrade to {fixed} or later",
        )


def check_requested(config: Json, overrides: Mapping[str, Any], cures: Cures) -> Iterator[Finding]:
    """The limits that the caller asked for, and an existing stream does not have."""
    for name, value in overrides.items():
        protects = name.startswith(("max_", "deny_", "duplicate_"))
        # The server rewrites 0 and -1, and leaves out what is false.
        if protects and isinstance(value, int) and value > 0 and config.get(name) != value:
            caution = f" ({LOWERED_SIZE})" if name == "max_msg_size" else ""
            yield Finding(
                False,
                f"stream {config['name']} has {name} {config.get(name, 'off')}, not the {value} in "
                "config, which applies only when a stream is created",
                f"change it{caution} with: {cures.edit(_flag(name, value))}",
            )


def _flag(setting: str, value: int) -> str:
    if setting in _DURATIONS:
        return f"{_DURATIONS[setting]}={value}ns"
    flag = f"--{setting.replace('_', '-')}"
    return flag if value is True else f"{flag}={value}"


def check_settings(config: Json, needs: Needs, cures: Cures) -> Iterator[Finding]:
    name, subjects, read_only = config["name"], needs.subjects, needs.read_only

    def finding(fatal: bool, has: str, so: str, flags: str = "", cure: str = "") -> Finding:
        cure = cure or f"change it with: {cures.edit(*flags.split())}"
        return Finding(fatal, f"stream {name} has {has}, so {so}", cure)

    def limited(setting: str) -> bool:
        return bool((config.get(setting) or 0) > 0)

    # Once on, these cannot be turned off, and the server refuses the edits that they rule out.
    scheduled, is_async = config.get("allow_msg_schedules"), config.get("persist_mode") == "async"
    needs_rollups = scheduled or config.get("subject_delete_marker_ttl")
    if not config.get("allow_direct"):
        yield finding(True, "allow_direct off", "it cannot be replayed", "--allow-direct")
    if (retention := config.get("retention", "limits")) != "limits":
        so = "messages are deleted as they are consumed"
        yield finding(
            True, f"retention {retention}", so, cure='use a stream with retention "limits"'
        )
    if config.get("mirror") and not read_only:
        cure = "open it with Log(..., read_only=True)"
        yield finding(True, "a mirror setting", "it takes no writes", cure=cure)
    elif not read_only:
        if not config.get("allow_atomic"):
            so = "transactions would not be atomic"
            yield finding(True, "allow_atomic off", so, "--allow-batch", ANEW if is_async else "")
        if config.get("sealed"):
            cure = "open it with Log(..., read_only=True)"
            yield finding(True, "sealed on", "it takes no writes", cure=cure)
        if config.get("no_ack"):
            yield finding(True, "no_ack on", "no write is ever confirmed", "--ack")
        if config.get("subject_transform"):
            so = "guards would see other subjects than those written"
            yield finding(True, "a subject_transform", so, "--no-transform")
        if config.get("allow_msg_counter"):
            yield finding(True, "allow_msg_counter on", "it stores only counters", cure=ANEW)
        if is_async:
            so = "writes are confirmed before they are stored"
            yield finding(True, "persist_mode async", so, cure=ANEW)
        present = config.get("subjects") or []
        if missing := [s for s in subjects if not any(covers(p, s) for p in present)]:
            yield finding(
                True,
                f"no subjects that cover {', '.join(missing)}",
                "writes there would fail",
                cure=f"change it with: {cures.add_subjects(present, missing)}",
            )
        # The server leaves out a window of 0, and gives one only to a stream with sources.
        if config.get("sources") and not config.get("duplicate_window"):
            so = "a repeat of an unguarded write cannot be recognised"
            cure = f"change it with: {cures.set_window(config)}"
            yield finding(False, "duplicate_window 0", so, cure=cure)

    def loss(setting: str, has: str, so: str, flags: str = "", cure: str = "") -> Finding:
        """An aggregate whose events are gone looks new, so a writer would start it again."""
        found = finding(False, has, so, flags, cure)
        if read_only or _loses_history(needs.config, setting):
            return found
        accept = f"to accept that loss, name {setting} in the Log's config"
        return Finding(True, found.problem, f"{accept}; or else {found.cure}")

    lost = "history will be deleted"
    if limited("max_age"):
        yield loss("max_age", "max_age set", f"old {lost}", "--max-age 0")
    if limited("max_msgs_per_subject") and not config.get("discard_new_per_subject"):
        setting = "max_msgs_per_subject"
        yield loss(setting, f"{setting} set", f"old {lost}", _flag(setting, -1))
    for setting in filter(limited, ("max_msgs", "max_bytes")):
        if config.get("discard") != "new":
            flags = _flag(setting, -1) if scheduled else "--discard new"
            yield loss("discard", f"{setting} set with discard old", f"old {lost}", flags)
    if config.get("storage") == "memory":
        yield loss("storage", "storage memory", f"{lost} when its servers stop", cure=ANEW)
    if scheduled:
        so = "scheduled messages are stored with no guard, and leave gaps"
        yield finding(False, "allow_msg_schedules on", so, cure=ANEW)
    if config.get("allow_rollup_hdrs"):
        so, cure = "any writer can erase history with a header", ANEW if needs_rollups else ""
        yield finding(False, "allow_rollup_hdrs on", so, "--no-allow-rollup", cure)
    if config.get("allow_msg_ttl"):
        yield finding(
            False, "allow_msg_ttl on", "any writer can store events that expire", cure=ANEW
        )


def _loses_history(config: Mapping[str, Any], setting: str) -> bool:
    value = config.get(setting)
    return value in ("old", "memory") or (isinstance(value, int) and value > 0)


def check_health(info: Json, cures: Cures) -> Iterator[Finding]:
    """All that `natsoc check` can tell from a stream's description."""
    config = info["config"]
    name = config["name"]
    read_only = bool(config.get("mirror") or config.get("sealed"))
    yield from check_known_bugs(config)
    yield from check_settings(config, Needs(read_only=read_only), cures)
    if read_only:
        kind = "a mirror" if config.get("mirror") else "sealed"
        cure = "open it with Log(..., read_only=True)"
        yield Finding(False, f"stream {name} is {kind}, so it takes no writes", cure)
    elif not has_markers(config):
        markers = marker_subject(name, ">")
        yield Finding(
            False,
            f"stream {name} lacks the subject {markers}, so the key of a publish lasts only for "
            "the duplicate window, and a transaction can have neither a key nor more guards than "
            "messages",
            f"add it with: {cures.add_subjects(config.get('subjects', ()), [markers])}",
        )
