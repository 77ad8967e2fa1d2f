import os
from pathlib import Path

ROOT = Path(__file__).parents[2]
RELEASED = ["fedbae0"]
"""The commit of each release. Add to it, and remove nothing."""


def importing_from(*trees):
    """An environment whose Python looks in `trees` before it looks at what is installed."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, trees))}
