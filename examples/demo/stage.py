"""How the demo looks on a terminal."""

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

_console = Console(highlight=False)
_console.width = min(_console.width, 100)


def act(title: str) -> None:
    _console.print()
    _console.rule(Text(title, "bold"))


def scene(title: str, explanation: str) -> None:
    _console.print()
    _console.print(Text(title, "bold cyan"))
    say(explanation)
    _console.print()


def say(text: str) -> None:
    _console.print(Padding(Text(text), (0, 0, 0, 3), expand=False))


def show(label: str, result: object, *, refused: bool = False) -> None:
    row = Table.grid(padding=(0, 1))
    row.add_column(width=24, style="dim")
    row.add_column(style="yellow" if refused else "green", overflow="fold")
    row.add_row(Text(label), Text(str(result)))
    _console.print(Padding(row, (0, 0, 0, 3), expand=False))
