"""Waiting for another call's check of the master key."""

from types import SimpleNamespace

import pytest

from natsoc import Unavailable
from natsoc._domain.personal.keys.master_check import MasterCheck
from natsoc._time import Deadline
from tests.support import never_cancelled


async def test_the_wait_ends_at_the_deadline_without_cancelling_its_caller():
    check = MasterCheck(session=None, bucket=SimpleNamespace(name="keys"), open=None, file=None)
    async with check._looking:
        with pytest.raises(Unavailable, match="bucket keys gave no answer in time"):
            await never_cancelled(check.find_fault(Deadline.after(0.01)))
