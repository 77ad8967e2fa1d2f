import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
RELEASED = ["fedbae0", "a402c91"]
"""The commit of each release. Add to it, and remove nothing."""


def unpack(commit, folder, *paths):
    archive = subprocess.run(["git", "archive", commit, *paths], cwd=ROOT, capture_output=True)
    assert archive.returncode == 0, f"{archive.stderr.decode()}; try: git fetch --unshallow"
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def importing_from(*trees):
    """An environment whose Python looks in `trees` before it looks at what is installed."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, trees))}
