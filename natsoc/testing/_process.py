"""A child process and its scratch folder, neither of which outlives this process."""

import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

# The watchdog kills the child and removes the folder once its own input ends, which it does with
# this process, even after SIGKILL. The last line of that input is the child's id, or empty.
_WATCHDOG = """
child=
while read -r line; do child=$line; done
[ -z "$child" ] || kill -9 "$child"
rm -rf "$1" || { sleep 1; rm -rf "$1"; }
"""


class Process:
    """Runs one command at a time. It belongs to no event loop, and `close` cannot be cancelled."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="natsoc-"))
        self.paused = False
        self._output = self.folder / "output.log"
        self._child: subprocess.Popen[bytes] | None = None
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG, "natsoc-watchdog", self.folder],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    @property
    def running(self) -> bool:
        if self._child and self._child.poll() is not None:
            self._watch(None)
        return self._child is not None

    def start(self, command: Sequence[str | Path]) -> None:
        with self._output.open("ab") as output:
            # In a session of its own, Ctrl-C does not stop the server under its clients.
            child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._watch(child)

    def signal(self, number: int) -> None:
        if self._child:
            self._child.send_signal(number)

    def pause(self) -> None:
        if self.running and self._child and not self.paused:
            self.signal(signal.SIGSTOP)
            os.waitpid(self._child.pid, os.WUNTRACED)  # its threads run on for a moment
            self.paused = True

    def resume(self) -> None:
        self.signal(signal.SIGCONT)
        self.paused = False

    def last_output(self) -> str:
        return "\n".join(self._output.read_text(errors="replace").splitlines()[-15:])

    def close(self) -> None:
        if self._child:
            self._child.kill()
            self._child.wait()
            self._watch(None)
        shutil.rmtree(self.folder, ignore_errors=True)
        with self._watchdog:
            self._watchdog.kill()  # a forked copy of this process would hold its input open

    def _watch(self, child: subprocess.Popen[bytes] | None) -> None:
        self._child = child
        self.paused = False
        assert self._watchdog.stdin
        self._watchdog.stdin.write(b"%d\n" % child.pid if child else b"\n")
