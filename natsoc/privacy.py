"""Personal data that can be erased from a log that keeps everything. Needs the `privacy` extra."""

try:
    import cryptography  # noqa: F401
except ImportError as error:
    raise ImportError(
        'natsoc.privacy needs cryptography; install natsoc with its "privacy" extra, as in '
        '`pip install "natsoc[privacy]"`'
    ) from error

from natsoc._domain.personal.keys.keyring import Keyring
from natsoc._domain.personal.marks import Erased
from natsoc._domain.personal.personal import Personal

__all__ = ["Erased", "Keyring", "Personal"]
