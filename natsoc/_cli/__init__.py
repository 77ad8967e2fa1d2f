"""The `natsoc` command.

`app.py` runs a command. Each command, or family of commands, has a file or a folder, and what
several of them use is in `shared/`.
"""

import signal
import sys
from importlib.util import find_spec


def main() -> None:
    # Ctrl-C simply ends the process, except while a command has something to tidy up.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if not (find_spec("typer") and find_spec("rich")):
        sys.exit("natsoc: the command needs the cli extra; install it: pip install 'natsoc[cli]'")
    from natsoc._cli.app import run
    from natsoc._cli.shared.terminal import forgiving_stdout

    with forgiving_stdout():
        sys.exit(run(sys.argv[1:]))
