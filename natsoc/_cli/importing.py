"""`natsoc import`."""

import warnings
from typing import Annotated

import typer

from natsoc._cli.aggregates import Aggregates, Layouts
from natsoc._cli.archive import Archive, open_archive
from natsoc._cli.connection import ServerOptions, StreamName, find
from natsoc._cli.plan import Plan
from natsoc._cli.signals import interruptible
from natsoc._cli.terminal import plural, say, tell
from natsoc._errors import Conflict, InvalidInput, OutcomeUnknown, Unavailable
from natsoc._format.commits import MAX_MESSAGES, new_commit_id
from natsoc._format.keys import STREAM_SCOPE
from natsoc._format.record import Outgoing
from natsoc._format.subjects import MARKERS, check_filter
from natsoc._log import fitness
from natsoc._log.guard import Guard
from natsoc._log.read.commits import check_end
from natsoc._log.session import Session
from natsoc._log.stream import Stream, open_stream
from natsoc._log.transfer.restamp import restamp
from natsoc._log.write.commit import Commit, measure
from natsoc._wire import acks
from natsoc._wire.api import Api

_BATCH_BYTES = 2**20


async def import_(
    options: ServerOptions,
    stream: StreamName,
    file: Annotated[str, typer.Argument(metavar="FILE", help="A path, or - for standard input.")],
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check everything, and write nothing.")
    ] = False,
    layout: Layouts = None,
    subject: Annotated[
        list[str] | None,
        typer.Option(help="For a new stream: a subject, in place of the file's. Repeatable."),
    ] = None,
    replicas: Annotated[int, typer.Option(min=1, help="For a new stream: its replicas.")] = 1,
) -> None:
    """Add to a stream what it lacks of an exported file. A missing stream is created."""
    aggregates = Aggregates(layout, stream)
    with open_archive(file) as archive, interruptible():
        plan = Plan(archive, aggregates)
        async with options.open() as api:
            session = await _open(api, stream, [], 1) if await find(api, stream) else None
            archive.max_message = (
                session.max_message if session else api.connection.client.max_payload
            )
            opening = archive.opening()
            if session:
                await plan.check_file(session.stream)
            else:
                subjects = [check_filter(each) for each in subject or opening.subjects]
                if not subjects:
                    raise InvalidInput(
                        f"stream {stream} does not exist, and the exported one had no subjects of "
                        "its own; name them with --subject"
                    )
                config = fitness.new_config(stream, subjects, replicas, {})
                await plan.check_file(Stream(config, read_only=False))
                if not dry_run:
                    session = await _open(api, stream, subjects, replicas)
                verb = "Would create" if dry_run else "Created"
                say(f"{verb} stream {stream} with {plural(replicas, 'replica')}.")
            if session:
                await plan.compare(session)
                if not dry_run and plan.present < plan.messages:
                    await _Loader(session, archive, plan).run()
    say(
        f"{'Would import' if dry_run else 'Imported'} "
        f"{plural(plan.messages - plan.present, 'message')} into {stream}; "
        f"{plan.present:,} already there."
    )


async def _open(api: Api, stream: str, subjects: list[str], replicas: int) -> Session:
    with warnings.catch_warnings(record=True) as risks:
        warnings.simplefilter("always", UserWarning)
        opened, reached = await open_stream(api, stream, subjects, replicas, {}, False)
    for risk in risks:
        tell(f"warning: {risk.message}")
    session = Session(api, opened, reached)
    await check_end(session.reader, session.deadline())
    return session


class _Loader:
    """Stores whole commits in atomic batches.

    This is `Log.ingest` with guards: in a batch, one message of each aggregate carries that
    aggregate's. So neither a service nor another import can write there unnoticed.
    """

    def __init__(self, session: Session, archive: Archive, plan: Plan) -> None:
        self._session = session
        self._archive = archive
        self._plan = plan
        self._entries: list[Outgoing] = []
        self._size = self._added = 0

    async def run(self) -> None:
        try:
            with self._archive.reading("Importing") as commits:
                async for commit in self._plan.missing(commits):
                    await self._add(restamp(self._session.stream, commit.records))
                await self._store()
        except BaseException as error:
            if isinstance(error, Conflict):
                error = Unavailable(f"another writer or import has just written to {error.filter}")
            elif isinstance(error, OutcomeUnknown):
                error = Unavailable(str(error).rpartition(";")[0])
            error.add_note(
                f"{plural(self._added, 'message')} known to be added; run the import again for "
                "what is missing"
            )
            raise error from None

    async def _add(self, entries: list[Outgoing]) -> None:
        size = sum(measure(*entry, self._session.max_message) for entry in entries)
        if len(self._entries) + len(entries) > MAX_MESSAGES or self._size + size > _BATCH_BYTES:
            await self._store()
        self._entries += entries
        self._size += size

    async def _store(self) -> None:
        if not self._entries:
            return
        self._archive.check_unchanged()
        entries, self._entries, self._size = self._entries, [], 0
        carriers: dict[Guard, int] = {}
        for n, (subject, _, _) in enumerate(entries):
            if not subject.startswith(MARKERS):
                # As `placement` requires: a literal guard on the first, any other on the last.
                guard = self._plan.guard(subject)
                carriers[guard] = carriers.get(guard, n) if guard.filter == subject else n
        frames = entries.copy()
        for guard, n in carriers.items():
            subject, data, fields = frames[n]
            control = acks.guard_headers(guard.filter, guard.sequence, subject)
            frames[n] = (subject, data, control | fields)
        batch = Commit(new_commit_id(), None, STREAM_SCOPE, list(carriers))
        subject, data, fields = frames.pop()
        batch.frames = [*frames, (subject, data, {acks.MESSAGE_ID: batch.id, **fields})]
        receipt = await self._session.send(batch, self._session.deadline(), share=False)
        for sequence, (subject, _, _) in enumerate(entries, receipt.sequence - len(entries) + 1):
            if not subject.startswith(MARKERS):
                self._plan.move(subject, sequence)
                self._added += 1
