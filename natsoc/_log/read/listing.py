"""The subjects that a stream holds under a filter.

The server lists them in one reply. For very many, it takes seconds, and a reply that is too large
closes the link to a leaf node. Those are gathered from the messages instead.
"""

from collections.abc import AsyncIterator

from natsoc._errors import Unavailable
from natsoc._format.subjects import matcher
from natsoc._log.read.reader import Reader
from natsoc._log.read.scan import Scan
from natsoc._time import Deadline

_MOST_LISTED = 100_000
_LONGEST_SUBJECT = 4096
_MOST_FILTERED = 2**16
"""Among more subjects, a filter costs the server more than sending every message does."""


async def subjects_under(reader: Reader, filter: str) -> AsyncIterator[str]:
    """Each subject that matches `filter`, at least once. Every page has its own timeout."""
    deadline = reader.deadline()
    stream = await reader.look.wait_for_new(deadline)
    await reader.check_fit(deadline)
    leaf_payload = stream.route.leaf_payload
    most = leaf_payload // _LONGEST_SUBJECT if leaf_payload else _MOST_LISTED
    if stream.subject_count <= most or await _are_few(reader, filter, most):
        at_least = max(reader.look.floor, stream.last_sequence) if stream.is_clustered else 0
        async for subject in reader.api.subjects(filter, at_least):
            yield subject
        return
    head, _ = await reader.head(">", reader.deadline())
    scan = Scan(reader, filter if stream.subject_count < _MOST_FILTERED else ">", 0, head)
    matches = matcher([filter])
    while records := await scan.page(reader.deadline()):
        for subject in {record.subject for record in records}:
            if matches(subject):
                yield subject


async def _are_few(reader: Reader, filter: str, most: int) -> bool:
    """Whether at most `most` subjects match. It asks once, since a slow count is a large one."""
    try:
        once = Deadline.after(reader.connection.max_silence)
        return await reader.api.count_subjects(filter, once) <= most
    except Unavailable:
        return False
