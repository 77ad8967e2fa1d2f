"""Output, questions and progress bars. `printable` makes text from a stream safe to show."""

import io
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout

import typer
from rich.cells import cell_len
from rich.console import Console
from rich.progress import Progress
from rich.text import Text

from natsoc._errors import InvalidInput

_CREDENTIALS = re.compile(r"(?<=://)\S*@")


def printable(text: str) -> str:
    """Escape each character that could move the cursor, colour or reorder text, or start a line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def say(text: str, label: str = "", style: str = "") -> None:
    """Print one line of results on standard output. `style` applies to the `label` before it."""
    console = Console(highlight=False, soft_wrap=True)
    with console.capture() as styled:
        console.print(Text.assemble((label, style), printable(text)))
    sys.stdout.write(styled.get())


def tell(text: str) -> None:
    """Print one line on standard error, with the login of any URL hidden."""
    line = printable(_CREDENTIALS.sub("***@", text).replace("\n", "; "))
    print(f"natsoc: {line}", file=sys.stderr, flush=True)


def print_json(fields: dict[str, object]) -> None:
    """Print one line for `--json`. It is ASCII, which keeps control characters off a terminal."""
    print(json.dumps(fields, separators=(",", ":")))


def print_table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a small table, all of whose rows are at hand. `None` is shown as a dash."""
    lines = [titles]
    for row in rows:
        lines.append(["-" if cell is None else printable(str(cell)) for cell in row])
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print(align(line, widths).rstrip())


def align(cells: Sequence[str], widths: Sequence[int]) -> str:
    """Pad each cell to its column's width, and put two spaces after it. No cell is cut."""
    return "".join(
        f"{cell}{' ' * (width - cell_len(cell))}  "
        for cell, width in zip(cells, widths, strict=True)
    )


def confirm(question: str, otherwise: str) -> None:
    """Ask on standard error, and raise unless the answer is yes. `otherwise` starts the error.

    Hold no connection meanwhile, since a person may take long to answer.
    """
    sys.stdout.flush()
    try:
        # Even with `err`, typer writes the prompt's last character to standard output.
        with redirect_stdout(sys.stderr):
            agreed = typer.confirm(printable(question), prompt_suffix=" ", err=True)
        is_line_ended = sys.stdin.isatty()  # A terminal echoes the answer's line end.
    except typer.Abort:  # The input has ended.
        agreed = False
        is_line_ended = False
    if not is_line_ended:
        print(file=sys.stderr)
    if not agreed:
        raise InvalidInput(f"{otherwise}; answer y, or give --yes")


@contextmanager
def progress(action: str, total: int) -> Iterator[Callable[[int], None]]:
    """Show a bar, if standard error is a terminal. Yields a function that sets how much is done."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(action, total=total)
        yield lambda done: bar.update(task, completed=done)


@contextmanager
def forgiving_stdout() -> Iterator[None]:
    """Keep an unencodable character, or output that nobody takes, from becoming a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    finally:
        try:
            sys.stdout.flush()
        except OSError:  # Python would try again at exit, and complain.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
