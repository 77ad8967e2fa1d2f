"""The ids under which a `Unique` keeps its values and their owners."""

import hmac
from dataclasses import dataclass

from natsoc._format.ids import Id, escape, id_text

WITNESS = "secret"
"""The id of the aggregate that shows which secret is in use."""

_CHECK_DIGITS = 8


@dataclass(frozen=True, slots=True, init=False)
class Owner:
    """Who holds a unique value: an `id`, and the `tenant` in which it made the claim, if any.

    Both are kept as text, so an `int` or a `UUID` that is given here compares as it should.
    """

    tenant: str | None
    id: str

    def __init__(self, *, tenant: Id | None = None, id: Id) -> None:
        object.__setattr__(self, "tenant", None if tenant is None else id_text(tenant, "a tenant"))
        object.__setattr__(self, "id", id_text(id, "an owner"))


class Digests:
    """Makes the ids of one `Unique`. Without its secret, they tell nothing of a value."""

    def __init__(self, name: str, secret: bytes) -> None:
        self._name = name
        self._secret = secret
        self.check = self._digest("secret", None, "")[:_CHECK_DIGITS]
        """A digest that tells this secret from others. It is a part of every id."""

    def of_value(self, tenant: str | None, value: str) -> str:
        return f"v{self.check}{self._digest('value', tenant, value)}"

    def of_owner(self, owner: Owner) -> str:
        return f"o{self.check}{self._digest('owner', owner.tenant, owner.id)}"

    def _digest(self, kind: str, tenant: str | None, text: str) -> str:
        tenant_token = escape(tenant) if tenant else ""
        message = f"{self._name}\n{kind}\n{tenant_token}\n{text}".encode(errors="surrogatepass")
        return hmac.digest(self._secret, message, "sha256")[:16].hex()


def check_in(id: str) -> str:
    """The `check` of the secret that made this id."""
    return id[1 : 1 + _CHECK_DIGITS]
