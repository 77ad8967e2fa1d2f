"""The ids under which a `Unique` keeps its values and their owners."""

import hmac
from dataclasses import dataclass

from natsoc._format.ids import Id, escape, id_text

WITNESS = "secret"
"""The id of the aggregate that shows which secret is in use."""

_CHECK_DIGITS = 8


@dataclass(frozen=True, slots=True, init=False)
class Owner:
    """Whose a unique value is: an `id`, and the `tenant` in which that claimed it, if any.

    Both are kept as text, so an `int` or a `UUID` that is given here compares as it should.
    """

    tenant: str | None
    id: str

    def __init__(self, *, tenant: Id | None = None, id: Id) -> None:
        object.__setattr__(self, "tenant", None if tenant is None else id_text(tenant, "a tenant"))
        object.__setattr__(self, "id", id_text(id, "an owner"))


class Digests:
    """Those of one `Unique`. Without its secret, they tell nothing of a value."""

    def __init__(self, name: str, secret: bytes) -> None:
        self._name = name
        self._secret = secret
        self.check = self._digest("secret", None, "")[:_CHECK_DIGITS]
        """It tells this secret from others, and is a part of every id."""

    def of_value(self, tenant: str | None, value: str) -> str:
        return f"v{self.check}{self._digest('value', tenant, value)}"

    def of_owner(self, owner: Owner) -> str:
        return f"o{self.check}{self._digest('owner', owner.tenant, owner.id)}"

    def _digest(self, kind: str, tenant: str | None, text: str) -> str:
        message = f"{self._name}\n{kind}\n{escape(tenant) if tenant else ''}\n{text}"
        return hmac.digest(self._secret, message.encode(errors="surrogatepass"), "sha256")[
            :16
        ].hex()


def check_in(id: str) -> str:
    """The `check` of the secret that made this id."""
    return id[1 : 1 + _CHECK_DIGITS]
