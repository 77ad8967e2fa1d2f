"""The files in docker/, as far as they can be run without a container engine."""

import asyncio
import os
import re

import anyio

from examples.orders.settings import Settings
from natsoc.testing import Server
from tests.examples.support import ROOT, TOKEN, syncs_each_write

DOCKER = ROOT / "docker"


async def test_a_container_syncs_each_write():
    config = re.sub(r"store_dir: .*", "", (DOCKER / "nats.conf").read_text())
    async with Server(config=config) as server:
        assert await syncs_each_write(f"http://127.0.0.1:{server._monitor_port}")


def test_the_cluster_and_the_test_container_use_that_configuration():
    cluster = (DOCKER / "cluster.conf").read_text()
    assert cluster.startswith("include ./nats.conf\n") and "jetstream" not in cluster
    assert "--config /etc/natsoc/nats.conf" in (DOCKER / "with-nats").read_text()


async def token_of_a_copy(file, given=""):
    command = ["sh", DOCKER / "with-token", file, "printenv", "ORDERS_TOKEN"]
    done = await anyio.run_process(command, env=os.environ | {"ORDERS_TOKEN": given})
    return done.stdout.decode().removesuffix("\n")


async def test_copies_that_start_together_share_a_random_token_and_keep_it(tmp_path):
    file = tmp_path / "token"
    (token,) = set(await asyncio.gather(*(token_of_a_copy(file) for _ in range(8))))

    assert Settings(token=token).token == file.read_text() == await token_of_a_copy(file)
    assert list(tmp_path.iterdir()) == [file] and file.stat().st_mode & 0o077 == 0
    assert await token_of_a_copy(tmp_path / "another") != token


async def test_a_token_that_is_given_is_used_and_not_stored(tmp_path):
    assert await token_of_a_copy(tmp_path / "token", given=TOKEN) == TOKEN
    assert list(tmp_path.iterdir()) == []
