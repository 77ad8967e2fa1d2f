"""The contexts of the `nats` command: connection settings that it has saved under a name."""

import json
import os
import re
from pathlib import Path
from typing import Any

from natsoc._errors import InvalidInput

_LOGIN = ("user", "password", "token", "creds", "nkey")

_TEXTS = {
    "url": "server",
    "user": "user",
    "password": "password",
    "token": "token",
    "jetstream_domain": "domain",
    "inbox_prefix": "inbox_prefix",
}
_FILES = {"creds": "creds", "nkey": "nkey", "ca": "tlsca", "cert": "tlscert", "key": "tlskey"}
_OPTIONS = {**_TEXTS, **_FILES, "tls_first": "tlsfirst"}
"""The option that each setting stands for."""
_OTHER_LOGINS = ("nsc", "user_jwt", "user_seed")
_IRRELEVANT = (
    "name",
    "description",
    "color_scheme",
    "jetstream_event_prefix",
    "windows_cert_match_by",  # It has a value also where no certificate store is used.
)
_REFERENCE = re.compile(r"(op|nsc|env|file|data):", re.IGNORECASE)
"""How a value starts if the `nats` command fetches the real one from elsewhere."""


def selected_context() -> str | None:
    """The name that `nats context select` chose."""
    try:
        return (_folder() / "context.txt").read_text("utf-8-sig").strip() or None
    except (OSError, UnicodeError):
        return None


class SavedSettings:
    """The settings of one context. `name` is the context's name, or the path of a `.json` file."""

    def __init__(self, name: str) -> None:
        self._name = name
        is_path = name.endswith(".json") and os.path.isfile(name)
        file = Path(name) if is_path else _folder() / "context" / f"{name}.json"
        try:
            settings = json.loads(file.read_bytes())
        except OSError as error:
            raise self._fault(f"cannot be read from {file}: {error.strerror}") from None
        except ValueError:
            settings = None
        if not isinstance(settings, dict):
            raise self._fault(f"is damaged: {file} is not a JSON object")
        self._settings = {
            setting: value
            for setting, value in settings.items()
            if value and setting not in _IRRELEVANT
        }

    def has_servers(self, urls: str) -> bool:
        """Whether each of `urls` is among the context's servers."""
        return _addresses(urls) <= _addresses(str(self._settings.get("url", "")))

    def options(self, given: set[str], has_login: bool) -> dict[str, Any]:
        """The context's values for the options that are not among those `given`.

        If the user gave a login, no part of the context's login is used, so the two never mix.
        """
        overridden = given.union(_LOGIN, _OTHER_LOGINS) if has_login else given
        options = {}
        for setting, value in self._settings.items():
            option = _OPTIONS.get(setting, setting)
            if option not in overridden:
                options[option] = self._value(setting, value)
        return options

    def _value(self, setting: str, value: Any) -> object:
        if setting not in _OPTIONS:
            raise self._fault(f"sets {setting:.60}, which natsoc does not support")
        expected_type = bool if setting == "tls_first" else str
        if type(value) is not expected_type:
            raise self._fault(f"is damaged: its {setting} has the wrong type")
        text = str(value)
        if setting in _FILES:
            text = text.removeprefix("file://")
        source = _REFERENCE.match(text)
        if source and setting in ("password", "token", *_FILES):
            raise self._fault(f"takes its {setting} from {source[0]}, which natsoc cannot read")
        if setting not in _FILES:
            return value
        path = os.path.expanduser(os.path.expandvars(text))
        if not os.path.isfile(path):  # The value is not shown, since it may be the secret itself.
            raise self._fault(f"names a {setting} file that does not exist")
        return Path(path)

    def _fault(self, cause: str) -> InvalidInput:
        return InvalidInput(
            f"the nats context {self._name} {cause}; correct it, choose another with --context, or "
            "give --no-context and the connection's options"
        )


def _folder() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "nats")


def _addresses(urls: str) -> set[str]:
    """Each URL with its scheme and port filled in. A login stays, and so is compared too."""
    found = set()
    for part in urls.split(","):
        url = part.strip().rstrip("/")
        if "://" not in url:
            url = f"nats://{url}"
        if not re.search(r":\d+$", url) and not url.startswith("ws"):
            url = f"{url}:4222"
        found.add(url)
    return found
