"""The keyring's public face."""

from collections.abc import Iterable, Sequence

from natsoc._domain.context import current_tenant
from natsoc._domain.personal.holder import ErasableStore, KeyHolder, NamedStore
from natsoc._domain.personal.keys.cipher import MasterKeys
from natsoc._domain.personal.keys.erasure import Erasure
from natsoc._domain.personal.keys.replicas import Replicas
from natsoc._domain.personal.keys.rotation import Rotation
from natsoc._domain.personal.keys.vault import Vault
from natsoc._errors import InvalidInput, NatsocError
from natsoc._format.buckets import check_bucket_name
from natsoc._format.events import is_encrypted, undecodable
from natsoc._format.ids import Id, id_text
from natsoc._format.tokens import Position
from natsoc._log.log import Log
from natsoc._log.session import Session, Stream


class Keyring(KeyHolder):
    """Holds the keys that encrypt `Personal` fields, and erases a person by destroying theirs.

    Give it to each store that has such fields. Each owner gets a random key in each aggregate. The
    keys are kept in the key-value `bucket`, wrapped by the first of `master_keys`. The other master
    keys only unwrap. Each master key is 32 random bytes.

    Up to 100,000 keys are cached. An owner's first value in an aggregate costs a few more round
    trips, and a process's first `append` to an aggregate reads its history.
    """

    def __init__(
        self, log: Log, master_keys: Sequence[bytes], *, bucket: str | None = None
    ) -> None:
        if not isinstance(log, Log):
            raise InvalidInput(f"a Keyring is built on a Log, not on {type(log).__name__}")
        self._log = log
        self._masters = MasterKeys(master_keys)
        self._bucket = check_bucket_name(bucket)
        self._stores: dict[str, ErasableStore] = {}
        self._vault: Vault | None = None

    async def erase(
        self,
        owner: Id,
        *,
        stores: Iterable[NamedStore | str] | None = None,
        all_tenants: bool = False,
    ) -> Position | None:
        """Append `Erased` to each aggregate that has data of `owner`, and destroy the owner's keys.

        Returns a position that includes all those events, or `None` if nothing was left to do.
        After an error or a crash, call it again. If the error keeps naming a damaged aggregate, all
        other aggregates are erased; docs/stored-data.md says how to repair that one.

        `stores` limits the erasure to those stores, or store names. It is required if `owner` is a
        number, and the id of an aggregate with its own personal data in several stores: customer 7
        and employee 7 may be different people.

        In `per_tenant` stores, only the present tenant's data is erased, unless `all_tenants` is
        true. If a tenant's owner also has data in a shared store, `stores` must say whether to
        erase there, since that id may be another person's.
        """
        vault = self._writable()
        names = self._names(stores)
        tenant = self._tenant(names, all_tenants)
        erasure = Erasure(vault, self._stores, id_text(owner, "an owner"), names, tenant)
        try:
            await self._find_bucket(vault)
            return await erasure.run()
        except NatsocError as error:
            error.add_note(f"the erasure of {erasure.owner!r} is unfinished; call erase again")
            raise

    async def rotate(self) -> int:
        """Wrap every key with the first master key. Returns how many keys had another before."""
        vault = self._writable()
        stream = await self._find_bucket(vault)
        return await Rotation(vault).run(stream) if stream else 0

    def _names(self, stores: Iterable[NamedStore | str] | None) -> set[str] | None:
        if stores is None:
            return None
        is_list = isinstance(stores, Iterable) and not isinstance(stores, str)
        names = [self._name_of(store) for store in stores] if is_list else []
        if not names or None in names:
            known = ", ".join(self._stores) or "none"
            raise InvalidInput(f"stores is a list of one or more of this keyring's stores: {known}")
        return set(filter(None, names))

    def _name_of(self, given: NamedStore | str) -> str | None:
        """`None` if that is not one of this keyring's stores, nor the name of one."""
        for name, erasable in self._stores.items():
            if given in (name, erasable.store):
                return name
        return None

    def _tenant(self, names: set[str] | None, all_tenants: bool) -> str | None:
        """The tenant that an erasure from these stores is limited to, if any."""
        if not isinstance(all_tenants, bool):
            raise InvalidInput(f"all_tenants takes True or False, not {all_tenants!r:.60}")
        stores = [self._stores[name] for name in names or self._stores]
        if all_tenants or not any(store.tenancy.per_tenant for store in stores):
            return None
        tenant = current_tenant()
        if tenant is None:
            raise InvalidInput(
                "each tenant has its own owners, and this erase has no tenant, so nothing was "
                "erased; call it inside `with natsoc.context(tenant=...)`, or give all_tenants=True"
            )
        return tenant

    async def _find_bucket(self, vault: Vault) -> Stream | None:
        """The bucket's stream, or `None` if no key was ever made.

        If there is no bucket although an event is encrypted, the bucket was lost, and this raises.
        """
        session = vault.session
        if stream := await vault.describe(session.deadline()):
            return stream
        await session.reader.confirm_leader(session.deadline())
        filters = [filter for store in self._stores.values() for filter in store.fields.filters()]
        if not filters:
            return None
        for _, newest in await session.reader.heads(filters, session.deadline()):
            if newest and is_encrypted(newest):
                # The very first key may have been made since the bucket was looked for.
                if stream := await vault.describe(session.deadline()):
                    return stream
                raise undecodable(
                    newest,
                    f"its key is missing, as bucket {vault.bucket.name} does not exist; restore "
                    "the bucket, or name the right one",
                )
        return None

    def _keys(self, session: Session) -> Vault:
        if self._vault is None or self._vault.era is not session.era:
            bucket = session.bucket("keys", self._bucket)
            self._vault = Vault(
                session, session.era, bucket, self._masters, Replicas(session, bucket)
            )
        self._vault.replicas.keep_up()
        return self._vault

    def _writable(self) -> Vault:
        session = self._log._connected()
        if session.stream.read_only:
            raise session.stream.read_only_error()
        return self._keys(session)
