"""All of natsoc's cryptography: AES-256-GCM for values, and AES Key Wrap for their keys."""

import os
from collections.abc import Sequence
from contextlib import suppress

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.keywrap import InvalidUnwrap, aes_key_unwrap, aes_key_wrap

from natsoc._errors import InvalidInput
from natsoc._format.personal import NONCE_BYTES, TAG_BYTES

_KEY_BYTES = 32


def new_key() -> bytes:
    return AESGCM.generate_key(bit_length=8 * _KEY_BYTES)


def encrypt(key: bytes, name: str, secret: bytes) -> bytes:
    """A random nonce is safe for 2^32 uses of a key, and each key serves a single aggregate."""
    nonce = os.urandom(NONCE_BYTES)
    return nonce + AESGCM(key).encrypt(nonce, secret, name.encode())


def decrypt(key: bytes, name: str, part: bytes) -> bytes | None:
    if len(part) < NONCE_BYTES + TAG_BYTES:
        return None
    try:
        return AESGCM(key).decrypt(part[:NONCE_BYTES], part[NONCE_BYTES:], name.encode())
    except InvalidTag:
        return None


class MasterKeys:
    """The application's keys. The first wraps, and any of them unwraps."""

    def __init__(self, keys: Sequence[bytes]) -> None:
        if isinstance(keys, str | bytes | bytearray) or not isinstance(keys, Sequence) or not keys:
            raise InvalidInput("master_keys is a list of one or more keys: Keyring(log, [key])")
        for key in keys:
            is_bytes = isinstance(key, bytes | bytearray)
            if not is_bytes or len(key) != _KEY_BYTES:
                found = f"{len(key)} bytes" if is_bytes else type(key).__name__
                raise InvalidInput(
                    f"a master key must be {_KEY_BYTES} random bytes, not {found}; make one with "
                    "os.urandom(32), and decode it if you keep it as base64 or hex"
                )
        self._keys = [bytes(key) for key in keys]

    def wrap(self, key: bytes) -> bytes:
        """The same key always gives the same bytes."""
        return aes_key_wrap(self._keys[0], key)

    def unwrap(self, wrapped: bytes) -> bytes | None:
        """The key, or `None` if none of the master keys has wrapped it."""
        if len(wrapped) != _KEY_BYTES + 8:  # Wrapping adds eight bytes.
            return None
        for master in self._keys:
            with suppress(InvalidUnwrap):
                return aes_key_unwrap(master, wrapped)
        return None
