"""Older nats-server releases, which `make setup` installs from the hashes in .ci/lock/."""

import sys
from pathlib import Path


def release(version: str) -> Path:
    """The binary of 2.10.26, 2.11.11, 2.12.8 or 2.14.4."""
    binary = Path(sys.prefix, "releases", version, "bin", "nats-server")
    if not binary.exists():
        raise FileNotFoundError(
            f"nats-server {version} is not at {binary}; "
            "`make setup` installs those that the Makefile lists in RELEASES"
        )
    return binary
