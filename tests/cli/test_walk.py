"""The pass over a stream that `check`, `export`, `purge` and `repair` share."""

from natsoc._cli.shared.connection import ServerOptions
from natsoc._cli.shared.deleting import Deletion
from natsoc._cli.shared.scan import walk
from natsoc._format.gaps import NO_STORE, Ranges
from tests.cli.support import flood


def stretch(first, last):
    ranges = Ranges()
    ranges.add(first, last)
    return ranges


async def test_only_what_the_leader_still_has_is_left_over(natsoc_url, natsoc_log):
    await flood(natsoc_log, 200)
    options = ServerOptions(server=natsoc_url, no_context=True)
    async with options.open_stream(natsoc_log.stream, may_write=True) as session:
        head, _ = await session.head(">", session.deadline())
        to_record = {"order.*.>": stretch(1, 140), NO_STORE: stretch(141, 150)}
        deletion = Deletion(session, session.era, head, to_record)
        await deletion.record()
        walked = await walk(session, "Reading", lambda commit, condition: None)
        assert walked.left_over.count == 150

        # The pass has seen these, as it would have on a replica that lags.
        await deletion.delete(stretch(3, 147))
        await walked.confirm_left_over(session)

    assert list(walked.left_over.sequences()) == [1, 2, 148, 149, 150]
    assert [record.sequence for record in walked.torn_left_over] == [148, 149, 150]
