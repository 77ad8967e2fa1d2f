"""`natsoc import`. It checks the whole file, compares it with the stream, and stores the rest."""

from typing import Annotated

import typer

from natsoc._cli.shared.aggregates import Aggregates, Layouts
from natsoc._cli.shared.connection import ServerOptions
from natsoc._cli.shared.export_file.reading import Archive, open_archive
from natsoc._cli.shared.options import StreamName
from natsoc._cli.shared.signals import interruptible
from natsoc._cli.shared.terminal import plural, say, tell
from natsoc._cli.transfer.plan import ImportPlan, messages_of
from natsoc._cli.transfer.soundness import open_soundness
from natsoc._errors import Conflict, InvalidInput, Unavailable
from natsoc._format.subjects import MARKERS, check_filter, check_name
from natsoc._log.jetstream import JetStream, Needs
from natsoc._log.session import Session, Stream
from natsoc._log.transfer.chunk import Chunk


async def import_(
    options: ServerOptions,
    stream: StreamName,
    file: Annotated[str, typer.Argument(metavar="FILE", help="A path, or - for standard input.")],
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check everything, and write nothing.")
    ] = False,
    as_is: Annotated[
        bool, typer.Option("--as-is", help="Also import what natsoc could not load, such as gaps.")
    ] = False,
    layout: Layouts = None,
    subject: Annotated[
        list[str] | None,
        typer.Option(help="For a new stream: a subject, in place of the file's. Repeatable."),
    ] = None,
    replicas: Annotated[
        int | None,
        typer.Option(min=1, help="For a new stream: its replicas. By default, three on a cluster."),
    ] = None,
) -> None:
    """Add to a stream what it lacks of an exported file. A missing stream is created."""
    aggregates = Aggregates(layout, stream)
    with open_archive(file) as archive, open_soundness(aggregates) as soundness, interruptible():
        plan = ImportPlan(archive, aggregates, soundness, as_is)
        async with options.open() as jetstream:
            exists = await jetstream.inspect(check_name("stream", stream))
            session = await _open(jetstream, stream, [], None) if exists else None
            archive.max_message = session.max_message if session else jetstream.max_payload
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
                await plan.check_file(Stream.planned(stream, subjects))
                if dry_run:
                    wanted = f" with {plural(replicas, 'replica')}" if replicas else ""
                    say(f"Would create stream {stream}{wanted}.")
                else:
                    session = await _open(jetstream, stream, subjects, replicas)
                    created = plural(session.stream.replicas, "replica")
                    say(f"Created stream {stream} with {created}.")
            if session:
                await plan.compare(session)
                if not dry_run and plan.present < plan.messages:
                    await _Loader(session, archive, plan).run()
    say(
        f"{'Would import' if dry_run else 'Imported'} "
        f"{plural(plan.messages - plan.present, 'message')} into {stream}; "
        f"{plan.present:,} already there."
    )


async def _open(
    jetstream: JetStream, stream: str, subjects: list[str], replicas: int | None
) -> Session:
    """Open the stream for writing, and create it if it is missing."""
    session, risks = await jetstream.open(stream, Needs(subjects), replicas)
    for risk in risks:
        tell(f"warning: {risk}")
    return session


class _Loader:
    """Stores whole commits in atomic batches.

    This is `Log.ingest` with guards: in a batch, one message of each aggregate carries that
    aggregate's guard. So neither a service nor another import can write to it unnoticed.
    """

    def __init__(self, session: Session, archive: Archive, plan: ImportPlan) -> None:
        self._session = session
        self._archive = archive
        self._plan = plan
        self._added = 0

    async def run(self) -> None:
        session = self._session
        try:
            with self._archive.reading("Importing") as commits:
                chunk = Chunk(session.max_message)
                async for commit in self._plan.missing(commits):
                    messages = messages_of(session.stream, commit)
                    while not chunk.try_add(messages):
                        await chunk.store(session, self._store)
                        chunk = Chunk(session.max_message)
                await chunk.store(session, self._store)
        except BaseException as error:
            if isinstance(error, Conflict):
                error = Unavailable(f"another writer or import has just written to {error.filter}")
            error.add_note(
                f"{plural(self._added, 'message')} known to be added; run the import again for "
                "what is missing"
            )
            raise error from None

    async def _store(self, chunk: Chunk) -> None:
        self._archive.check_unchanged()
        subjects = [subject for subject, _, _ in chunk.messages]
        guards = [None if each.startswith(MARKERS) else self._plan.guard(each) for each in subjects]
        filters = [guard[0] if guard else None for guard in guards]
        link = self._plan.relinker.link
        chunk.messages, note_stored = link(chunk.messages, filters, self._session.max_message)
        end = await self._session.write_built(chunk.to_commit(guards), self._session.deadline())
        before = end - len(subjects)
        note_stored(before)
        for sequence, subject in enumerate(subjects, before + 1):
            if not subject.startswith(MARKERS):
                self._plan.move_heads(subject, sequence)
                self._added += 1
