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
_FIXED_IN = {"2.12.14": "2.12.15", "2.14.4": "2.14.5"}
_OPEN_READ_ONLY = "open it with Log(..., read_only=True)"


class Finding(NamedTuple):
    """Something wrong with a stream or its server, and how to cure it."""

    fatal: bool
    """Whether natsoc cannot work with the stream. Otherwise history is only at risk."""
    problem: str
    cure: str

    def __str__(self) -> str:
        return f"{self.problem}; {self.cure}"


class Needs(NamedTuple):
    """What one log asks of its stream."""

    subjects: Sequence[str] = ()
    read_only: bool = False
    config: Mapping[str, Any] = MappingProxyType({})
    """The `config` of the log. A setting that loses history is allowed only if it is named here."""

    def check(self, config: Json, cures: Cures) -> list[Finding]:
        # An old server lacks the settings that the other findings would ask for.
        return list(check_release(config)) or list(check_settings(config, self, cures))


def refusal(findings: Iterable[Finding]) -> str:
    """The text of an error that lists the fatal findings. It is empty if there are none."""
    return "\n".join(str(finding) for finding in findings if finding.fatal)


def has_markers(config: Json) -> bool:
    return _is_covered(marker_subject(config["name"], ">"), config.get("subjects") or ())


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
    if config.get("sources"):  # The server would give such a stream no duplicate window.
        config.setdefault("duplicate_window", default_window(config))
    if not has_markers(config):
        config["subjects"] = [*config["subjects"], marker_subject(stream, ">")]
    config["metadata"] = {**config.get("metadata", {}), INCARNATION: os.urandom(16).hex()}
    return config


def is_supported(version: str) -> bool:
    """In older releases, a batch with an override guard can commit although the guard is stale."""
    release = _parse_release(version)
    return release >= (2, 14, 4) or (2, 12, 14) <= release < (2, 13, -1)


def dates_restores(config: Json) -> bool:
    """Whether a restore gives the stream a new `created` time. 2.14 keeps the backup's."""
    return _parse_release(_leaders_version(config)) >= (2, 15, 0)


def _parse_release(version: str) -> tuple[int, int, int]:
    """A pre-release counts as the patch before it."""
    match = re.match(r"v?(\d+)\.(\d+)\.(\d+)(-?)", version)
    if not match:
        return 0, 0, 0
    major, minor, patch = map(int, match.group(1, 2, 3))
    if match[4]:
        patch -= 1
    return major, minor, patch


def _leaders_version(config: Json) -> str:
    """The leader writes its version into the config. The connected server's may be another."""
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
    if fixed := _FIXED_IN.get(version):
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
    """The settings that keep a log from working, or that put its history at risk."""
    settings = _SettingsCheck(config, needs, cures)
    yield from settings.for_reading()
    if not needs.read_only:
        yield from settings.for_writing()
    yield from settings.for_limits()
    yield from settings.for_other_writers()


class _SettingsCheck:
    """Each finding reads "stream <name> has <has>, so <so>; <cure>".

    Some settings cannot be turned off once they are on, and the server then refuses the edits that
    they rule out. The only cure there is a new stream.
    """

    def __init__(self, config: Json, needs: Needs, cures: Cures) -> None:
        self._config = config
        self._needs = needs
        self._cures = cures

    def for_reading(self) -> Iterator[Finding]:
        if not self._config.get("allow_direct"):
            cure = self._edit("--allow-direct")
            yield self._fatal("allow_direct off", "it cannot be replayed", cure)
        retention = self._config.get("retention", "limits")
        if retention != "limits":
            so = "messages are deleted as they are consumed"
            yield self._fatal(f"retention {retention}", so, 'use a stream with retention "limits"')

    def for_writing(self) -> Iterator[Finding]:
        config = self._config
        if config.get("mirror"):
            yield self._fatal("a mirror setting", "it takes no writes", _OPEN_READ_ONLY)
            return
        is_async = config.get("persist_mode") == "async"
        if not config.get("allow_atomic"):
            cure = ANEW if is_async else self._edit("--allow-batch")
            yield self._fatal("allow_atomic off", "transactions would not be atomic", cure)
        if config.get("sealed"):
            yield self._fatal("sealed on", "it takes no writes", _OPEN_READ_ONLY)
        if config.get("no_ack"):
            yield self._fatal("no_ack on", "no write is ever confirmed", self._edit("--ack"))
        if config.get("subject_transform"):
            so = "guards would see other subjects than those written"
            yield self._fatal("a subject_transform", so, self._edit("--no-transform"))
        if config.get("allow_msg_counter"):
            yield self._fatal("allow_msg_counter on", "it stores only counters", ANEW)
        if is_async:
            so = "writes are confirmed before they are stored"
            yield self._fatal("persist_mode async", so, ANEW)
        present = config.get("subjects") or []
        missing = [subject for subject in self._needs.subjects if not _is_covered(subject, present)]
        if missing:
            has = f"no subjects that cover {', '.join(missing)}"
            cure = f"change it with: {self._cures.add_subjects(present, missing)}"
            yield self._fatal(has, "writes there would fail", cure)
        # The server leaves out a window of 0, and gives one only to a stream with sources.
        if config.get("sources") and not config.get("duplicate_window"):
            so = "a repeat of an unguarded write cannot be recognised"
            cure = f"change it with: {self._cures.set_window(config)}"
            yield self._risk("duplicate_window 0", so, cure)

    def for_limits(self) -> Iterator[Finding]:
        config = self._config
        so = "old history will be deleted"
        if self._is_limited("max_age"):
            yield self._loss("max_age", "max_age set", so, self._edit("--max-age", "0"))
        if self._is_limited("max_msgs_per_subject") and not config.get("discard_new_per_subject"):
            cure = self._edit(_flag("max_msgs_per_subject", -1))
            yield self._loss("max_msgs_per_subject", "max_msgs_per_subject set", so, cure)
        for limit in ("max_msgs", "max_bytes"):
            if self._is_limited(limit) and config.get("discard") != "new":
                if config.get("allow_msg_schedules"):
                    cure = self._edit(_flag(limit, -1))
                else:
                    cure = self._edit("--discard", "new")
                yield self._loss("discard", f"{limit} set with discard old", so, cure)
        if config.get("storage") == "memory":
            so = "history will be deleted when its servers stop"
            yield self._loss("storage", "storage memory", so, ANEW)

    def for_other_writers(self) -> Iterator[Finding]:
        config = self._config
        is_scheduled = config.get("allow_msg_schedules")
        if is_scheduled:
            so = "scheduled messages are stored with no guard, and leave gaps"
            yield self._risk("allow_msg_schedules on", so, ANEW)
        if config.get("allow_rollup_hdrs"):
            needs_rollups = is_scheduled or config.get("subject_delete_marker_ttl")
            cure = ANEW if needs_rollups else self._edit("--no-allow-rollup")
            so = "any writer can erase history with a header"
            yield self._risk("allow_rollup_hdrs on", so, cure)
        if config.get("allow_msg_ttl"):
            yield self._risk("allow_msg_ttl on", "any writer can store events that expire", ANEW)

    def _is_limited(self, setting: str) -> bool:
        return bool((self._config.get(setting) or 0) > 0)

    def _edit(self, *flags: str) -> str:
        return f"change it with: {self._cures.edit(*flags)}"

    def _risk(self, has: str, so: str, cure: str) -> Finding:
        return Finding(False, f"stream {self._config['name']} has {has}, so {so}", cure)

    def _fatal(self, has: str, so: str, cure: str) -> Finding:
        return self._risk(has, so, cure)._replace(fatal=True)

    def _loss(self, setting: str, has: str, so: str, cure: str) -> Finding:
        """A setting that deletes history is fatal for a writer, unless its own config names it.

        An aggregate whose events are gone looks new, so the writer would start it again.
        """
        if self._needs.read_only or _loses_history(self._needs.config, setting):
            return self._risk(has, so, cure)
        accept = f"to accept that loss, name {setting} in the Log's config"
        return self._fatal(has, so, f"{accept}; or else {cure}")


def _is_covered(subject: str, filters: Iterable[str]) -> bool:
    return any(covers(filter, subject) for filter in filters)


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
        yield Finding(False, f"stream {name} is {kind}, so it takes no writes", _OPEN_READ_ONLY)
    elif not has_markers(config):
        markers = marker_subject(name, ">")
        yield Finding(
            False,
            f"stream {name} lacks the subject {markers}, so the key of a publish lasts only for "
            "the duplicate window, and a transaction can have neither a key nor more guards than "
            "messages",
            f"add it with: {cures.add_subjects(config.get('subjects', ()), [markers])}",
        )
