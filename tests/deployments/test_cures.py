"""A cure is one that the server accepts, and that cures."""

import re
import shlex
import warnings

import pytest

from natsoc import Unsupported
from natsoc.testing import Server
from tests.cli.support import process
from tests.deployments.support import STREAM, edit_stream, new_log
from tests.releases import release
from tests.support import api, client, soon, warnings_in

FIT = {"subjects": ["order.>", f"_natsoc.{STREAM}.>"], "allow_atomic": True, "allow_direct": True}
SWITCHES = {
    "--allow-batch": {"allow_atomic": True},
    "--allow-direct": {"allow_direct": True},
    "--ack": {"no_ack": False},
    "--no-transform": {"subject_transform": None},
    "--no-allow-rollup": {"allow_rollup_hdrs": False},
    "--deny-delete": {"deny_delete": True},
}


def changes(flags):
    """What the `nats` command sends for one flag."""
    flag, *values = flags[0].split("=") + flags[1:]
    if not values:
        return SWITCHES[flag]
    (value,) = values
    name = {"--dupe-window": "duplicate_window"}.get(flag, flag[2:].replace("-", "_"))
    if name in ("subjects", "discard"):
        return {name: value.split(",") if name == "subjects" else value}
    return {name: 120 * 10**9 if value == "2m" else int(value.removesuffix("ns"))}


async def findings(url, **options):
    with warnings.catch_warnings(record=True) as risks:
        warnings.simplefilter("always")
        try:
            async with new_log(domain="hub", **options).connect(url):
                return [str(risk.message) for risk in risks]
        except Unsupported as error:
            return str(error).splitlines()


@pytest.mark.parametrize(
    ("config", "options", "left"),
    [
        ({"allow_atomic": False, "allow_direct": False, "no_ack": True}, {}, ""),
        ({"subject_transform": {"src": "order.>", "dest": "other.>"}}, {}, ""),
        ({"subjects": ["order.1.>", "order.2.paid", "it's"]}, {}, ""),
        ({"subjects": ["order.*.paid"]}, {"subjects": ["order.eu.>"]}, ""),
        ({"max_age": 10**12, "max_msgs_per_subject": 5, "max_msgs": 9}, {}, ""),
        ({"allow_rollup_hdrs": True}, {}, ""),
        ({"sources": [{"name": "OTHER"}], "max_age": 10**10}, {}, ""),
        ({"discard": "new"}, {"config": {"max_bytes": 2**20, "deny_delete": True}}, ""),
        ({}, {"config": {"duplicate_window": 5 * 10**9, "max_msg_size": 4096}}, ""),
        ({"allow_msg_schedules": True, "max_bytes": 2**20}, {}, "allow_msg_schedules"),
        ({"subject_delete_marker_ttl": 10**9}, {}, "allow_rollup_hdrs"),
        ({"persist_mode": "async", "allow_atomic": False}, {}, "persist_mode"),
    ],
    ids=str,
)
async def test_each_command_is_accepted_and_cures(hub, config, options, left):
    async with client(hub.url) as nc:
        await api(nc, f"STREAM.CREATE.{STREAM}", {"name": STREAM, **FIT, **config})
        assert await findings(hub.url, **options)
        for _ in ("what is refused", "what is then warned of"):
            for finding in await findings(hub.url, **options):
                if command := re.search("nats .*", finding):
                    words = shlex.split(command[0])
                    assert words[:6] == ["nats", "--js-domain", "hub", "stream", "edit", STREAM]
                    await edit_stream(nc, STREAM, **changes(words[6:]))
    remaining = await findings(hub.url, **options)
    assert all("cannot be edited" in finding for finding in remaining), remaining
    assert left in "".join(remaining) and bool(left) == bool(remaining)


async def test_a_release_that_can_empty_a_stream_is_warned_of(caplog):
    async with Server(binary=release("2.14.4")) as server:
        async with new_log().connect(server.url), process(server.url, "check", STREAM) as checking:
            report, _ = await soon(checking.communicate())
    (warning,) = warnings_in(caplog)
    assert "upgrade to 2.14.5" in warning and b"upgrade to 2.14.5" in report
    assert checking.returncode == 0
