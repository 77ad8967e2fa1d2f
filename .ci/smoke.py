"""Use an installed natsoc that has no extras."""

import asyncio
import sys
from importlib import import_module
from pathlib import Path

import natsoc
from natsoc.testing import Server


async def main() -> None:
    package = Path(natsoc.__file__).parent
    assert package.is_relative_to(sys.prefix), package
    assert (package / "py.typed").exists()
    for name in natsoc.__all__:
        getattr(natsoc, name)
    try:
        import_module("natsoc.privacy")
    except ImportError as error:
        assert "natsoc[privacy]" in str(error), error
    else:
        raise AssertionError("the core has brought cryptography with it")

    log = natsoc.Log("SMOKE", subjects=["smoke.>"])
    async with Server() as server, log.connect(server.url):
        await log.publish("smoke.1", b"stored", expect=natsoc.Guard("smoke.>", 0))
        assert [record.data async for record in log.replay()] == [b"stored"]
    print(f"natsoc works from {package}")


asyncio.run(main())
