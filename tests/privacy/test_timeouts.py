"""A call that waits for the bucket of keys ends in its own time, whatever other calls do."""

import asyncio
import math

import pytest

from natsoc import Unavailable
from natsoc._domain.personal.keys.vault import _FEW
from natsoc._format.personal import WITNESS
from natsoc._time import Deadline
from tests.privacy.support import bucket_of, drop_witness
from tests.support import PATIENCE, soon

FOR_EVER = math.inf
BRIEF = 1
LONG = 10 * PATIENCE


def set_timeout(shop, seconds):
    """For the calls that begin from now on."""
    shop.log._connected().connection.timeout = seconds


async def test_a_write_does_not_wait_out_the_timeout_of_another(shop, open_shop, proxy):
    """The first to check the master key can be the one with the most time left."""
    await shop.register("c9", "zoe")
    writer = await open_shop(proxy.url, timeout=LONG)
    outage = proxy.drop_request(WITNESS, count=FOR_EVER)
    checking = proxy.wait_for_request(WITNESS)
    patient = asyncio.ensure_future(writer.register("c7", "bob"))
    await soon(checking)

    set_timeout(writer, BRIEF)
    with pytest.raises(Unavailable):
        await soon(writer.register("c8", "eve"))

    set_timeout(writer, PATIENCE)
    outage.cancel()
    await soon(patient)
    assert (await shop.customer("c7"), await shop.customer("c8")) == (("bob",), ())


async def test_erasures_that_wait_for_a_search_fail_with_it(shop, open_shop, proxy):
    """If each took its turn to time out, the last would wait for all their timeouts."""
    await shop.register("c9", "zoe")
    eraser = await open_shop(proxy.url)
    outage = proxy.drop_request(".=.customer.", count=FOR_EVER)
    set_timeout(eraser, BRIEF)
    erasures = [eraser.keyring.erase(f"c{n}") for n in range(2 * PATIENCE)]
    outcomes = await soon(asyncio.gather(*erasures, return_exceptions=True))
    assert {type(outcome) for outcome in outcomes} == {Unavailable}
    for n, outcome in enumerate(outcomes):
        assert outcome.__notes__ == [f"the erasure of 'c{n}' is unfinished; call erase again"]

    set_timeout(eraser, PATIENCE)
    outage.cancel()
    assert await eraser.keyring.erase("c9")
    assert await shop.customer("c9") == ("", "Erased")


@pytest.mark.parametrize("call", ["write", "read"])
async def test_reading_the_whole_bucket_starts_no_new_timeout(shop, open_shop, site, proxy, call):
    """As for a write that finds no witness, or a read of many keys, with little time left."""
    await shop.register("c9", "zoe")
    await drop_witness(site)
    late = await open_shop(proxy.url, timeout=LONG)
    vault = late.keyring._writable()
    for request in ("DIRECT.GET", "CONSUMER.CREATE"):
        proxy.drop_request(f"{request}.KV_{bucket_of(site)}", count=FOR_EVER)
    proxy.drop_request("next_by_subj", count=FOR_EVER)

    deadline = Deadline.after(BRIEF)
    with pytest.raises(Unavailable):
        if call == "write":
            await soon(vault.to_write("c7.customer.c7.0", deadline, is_used=False))
        else:
            names = [f"c{n}.customer.c{n}.0" for n in range(_FEW + 1)]
            await soon(vault.to_read(names, deadline, confirm=True))
