"""The entries of a timer's index. Its checkpoint has the key `timer` in the same bucket."""

from pydantic import BaseModel, ValidationError

from natsoc._format.buckets import key_token, token_text


class _StoredDue(BaseModel):
    due: int  # in nanoseconds since 1970


def stored_name(name: str, revision: int) -> str:
    return name if revision == 1 else f"{name}@{revision}"


def entry_key(timer: str, id: str) -> str:
    return f"{timer}.{key_token(id)}"


def entry_value(due: int) -> bytes:
    return b'{"due":%d}' % due


def read_entry(timer: str, key: str, value: bytes) -> tuple[str, int] | None:
    """An entry's aggregate id and due time. A damaged entry is due at once.

    Returns `None` if the entry is deleted, or is not this timer's.
    """
    owner, _, token = key.partition(".")
    if owner != timer or not token or not value:
        return None
    try:
        return token_text(token), _StoredDue.model_validate_json(value).due
    except ValidationError:
        return token_text(token), 0
