"""The kinds of write. Each is first planned as plain data, so that any process can repeat it."""

import json
from random import Random
from time import monotonic

from natsoc import ANY, Guard, UnitOfWork, atomically
from tests.faults.bank import Account, Bank, Moved, Overdrawn

MIX = {
    "transfer": 25,
    "command": 25,
    "top up": 6,
    "any": 12,
    "append": 8,
    "publish": 12,
    "transaction": 18,
}
OFFICE_WRITES = {"ticket": "timer", "note": "erasure"}
"""Further kinds, each with the part of the back office that it is for."""
TAB_MIX = {"charge": 12, "pay": 5, "remove": 2, "close": 2}
"""Further kinds, if the back office has tabs. The last two remove one."""
WALLET_MIX = {"adjust": 2, "lend": 2}
"""Further kinds, with "tenants". Each is made in every tenant, so it counts three times."""
NAME_MIX = {"claim": 4, "release": 3, "swap": 3}
"""Further kinds, with "unique"."""
TENANTS = ["acme", "bolt", "zeta"]
_GENERATION_SECONDS = 5
_OWN_SECONDS = 300


def pick(random: Random, width: int) -> str:
    """One of a few contended ids. They change over time, and one in a hundred is long-lived."""
    if width == 1 or random.random() < 0.01:
        return "old"
    return f"{int(monotonic() / _GENERATION_SECONDS - random.random())}-{random.randrange(width)}"


def pick_hot(random: Random, width: int, client: int) -> str:
    """The client's own, where chains grow long, or that of all clients, where they often fail."""
    if width == 1:
        return "old"
    return f"hot{random.choice([client, ''])}-{int(monotonic() / _GENERATION_SECONDS)}"


def pick_own(random: Random, writer: str) -> list[str]:
    """Three ids that no other writer uses.

    They last some minutes. Otherwise each new life of a client would begin by loading most of a
    long run's stream.
    """
    generation = int(monotonic() / _OWN_SECONDS)
    return [f"{writer}{letter}{generation}" for letter in random.sample("abc", 3)]


def pick_owner(random: Random) -> str:
    return f"owner{int(monotonic() / _GENERATION_SECONDS - random.random())}-{random.randrange(4)}"


def pick_person(random: Random) -> str:
    return f"{int(monotonic() / _GENERATION_SECONDS - random.random())}-{random.randrange(8)}"


def pick_tab(random: Random) -> str:
    """One of the last seconds, which all clients race for; or an old one, which may be purged."""
    age = random.uniform(0, 2 if random.random() < 0.9 else 30)
    return f"{int(monotonic() - age)}-{random.randrange(6)}"


def pick_wallet(random: Random) -> str:
    return pick(random, 8)


def pick_name(random: Random) -> str:
    return f"{int(monotonic() / _GENERATION_SECONDS - random.random())}-{random.randrange(8)}"


def pick_member(random: Random, name: str) -> dict:
    """One of those who contest that name. All tenants have the same ids."""
    generation = name.partition("-")[0]
    return {"tenant": random.choice(TENANTS), "id": f"{generation}-{random.randrange(3)}"}


async def plan(bank: Bank, random: Random, kind: str, ids: list[str]) -> dict:
    ids = list(dict.fromkeys(ids))
    amounts = [random.randint(1, 30) for _ in range(random.choice([1, 1, 2, 3]))]
    match kind:
        case "transfer":
            source, target, *witness = ids if len(ids) > 1 else [ids[0], "other"]
            witness = witness if random.random() < 0.3 else []
            return {"source": source, "target": target, "witness": witness, "amount": amounts[0]}
        case "command":
            sign = random.choice([1, 1, -1])
            return {"id": ids[0], "amounts": [sign * amount for amount in amounts]}
        case "top up":
            return {"id": ids[0], "amounts": amounts, "below": random.choice([10, 100, 1000])}
        case "any":
            return {"id": ids[0], "amounts": amounts}
        case "append":
            version = (await bank.store.read(ids[0], last=1)).version
            return {"id": ids[0], "amounts": amounts, "version": version}
        case "ticket":
            seconds = random.choice([None, random.uniform(0, 0.2), random.uniform(0, 2)])
            return {"id": ids[0], "seconds": seconds}
        case "note":
            return {"id": pick_person(random), "owner": pick_owner(random)}
        case "charge":
            return {"tab": pick_tab(random)}
        case "pay" | "close":
            return {"tab": pick_tab(random), "account": ids[0], "amounts": amounts[:1]}
        case "remove":
            tab = pick_tab(random)
            if random.random() < 0.5:
                return {"tab": tab, "version": None}
            return {"tab": tab, "version": (await bank.tabs.store.read(tab, last=1)).version}
        case "adjust":
            return {"id": pick_wallet(random), "amount": random.choice([1, 1, -1]) * amounts[0]}
        case "lend":
            id, to_id = pick_wallet(random), pick_wallet(random)
            to_id = "other" if to_id == id else to_id
            to_tenant = random.choice(TENANTS)
            return {"id": id, "to_tenant": to_tenant, "to_id": to_id, "amount": amounts[0]}
        case "claim" | "swap":
            name = pick_name(random)
            return {"name": name, **pick_member(random, name)}
        case "release":
            name = pick_name(random)
            owner = (await bank.members.look_up(name))["owner"] if random.random() < 0.8 else None
            return {"name": name, **(owner or pick_member(random, name))}
        case "publish":
            subjects, filters = random.choice(
                [
                    ([f"cell.{ids[0]}"], []),
                    ([f"cell.{ids[0]}"], [f"cell.{ids[0]}"]),
                    ([f"cell.{ids[0]}"], [f"cell.{ids[-1]}"]),
                    ([f"pair.{ids[0]}.left"], [f"pair.{ids[0]}.*"]),
                ]
            )
        case _:
            pair, cells = (
                [f"pair.{ids[0]}.left", f"pair.{ids[0]}.right"],
                [f"cell.{i}" for i in ids],
            )
            shapes = [
                (pair, [f"pair.{ids[0]}.*"]),
                (pair, [*(f"pair.{id}.*" for id in ids), cells[0]]),
                ([*cells, cells[0]], cells),
                ([*cells, cells[0]], []),
                ([cells[0], cells[0]], [f"pair.{ids[0]}.*"]),
                ([cells[0], cells[0]], [">"]),
            ]
            subjects, filters = random.choices(shapes, [4, 3, 3, 3, 2, 1])[0]
    guards = {filter: (await bank.log.guard(filter)).sequence for filter in filters}
    return {"subjects": subjects, "guards": guards}


def _events(stamp: dict, amounts: list[int], saw: dict[str, int]) -> list[Moved]:
    return [
        Moved(**stamp, part=part, of=len(amounts), amount=amount, saw=saw)
        for part, amount in enumerate(amounts, 1)
    ]


def _told(result) -> dict:
    return {"position": result.position, "duplicate": result.duplicate}


async def transfer(bank: Bank, stamp: dict, key, source, target, witness, amount) -> dict:
    async def work(unit: UnitOfWork) -> None:
        states = {
            id: (await unit.load(bank.accounts, id)).state for id in [source, target, *witness]
        }
        saw = {f"account.{id}": state.count for id, state in states.items()}
        if states[source].balance < amount:
            raise Overdrawn(f"account.{source}", states[source], saw)
        debit, credit = _events(stamp, [-amount, amount], saw)
        await unit.execute(bank.accounts, source, lambda _: debit)
        await unit.execute(bank.accounts, target, lambda _: credit)

    return _told(await atomically(bank.log, work, key=key))


async def command(bank: Bank, stamp: dict, key, id, amounts, below=None) -> dict:
    def decide(state: Account) -> list[Moved]:
        if below is not None and state.balance >= below:
            return []
        if state.balance + sum(amounts) < 0:
            raise Overdrawn(f"account.{id}", state)
        return _events(stamp, amounts, {f"account.{id}": state.count})

    result = await bank.accounts.execute(id, decide, key=key)
    view = {"group": f"account.{id}", **result.state._asdict()}
    return {**_told(result), "version": result.version, "view": view, "is_no_op": not result.events}


async def append(bank: Bank, stamp: dict, key, id, amounts, version=None) -> dict:
    saw, expect = ({}, ANY) if version is None else ({f"account.{id}": version}, version)
    result = await bank.store.append(id, _events(stamp, amounts, saw), expect=expect, key=key)
    return {**_told(result), "version": result.version}


def _payload(stamp: dict, part: int, subjects: list[str], guards: dict[str, int]) -> bytes:
    return json.dumps({**stamp, "part": part, "of": len(subjects), "guards": guards}).encode()


async def publish(bank: Bank, stamp: dict, key, subjects, guards) -> dict:
    expect = next((Guard(*guard) for guard in guards.items()), None)
    data = _payload(stamp, 1, subjects, guards)
    return {"position": await bank.log.publish(subjects[0], data, expect=expect, key=key)}


async def transaction(bank: Bank, stamp: dict, key, subjects, guards) -> dict:
    async with bank.log.transaction(key=key) as tx:
        for guard in guards.items():
            tx.expect(Guard(*guard))
        for part, subject in enumerate(subjects, 1):
            tx.publish(subject, _payload(stamp, part, subjects, guards))
    return _told(tx)


WRITES = {
    "transfer": transfer,
    "command": command,
    "top up": command,
    "any": append,
    "append": append,
    "publish": publish,
    "transaction": transaction,
    "ticket": lambda office, *call, **spec: office.set_ticket(*call, **spec),
    "note": lambda office, *call, **spec: office.note(*call, **spec),
    "charge": lambda office, *call, **spec: office.tabs.charge(*call, **spec),
    "pay": lambda office, *call, **spec: office.tabs.pay(*call, **spec),
    "remove": lambda office, *call, **spec: office.tabs.remove(*call, **spec),
    "close": lambda office, *call, **spec: office.tabs.close(*call, **spec),
    "adjust": lambda office, *call, **spec: office.wallets.adjust(*call, **spec),
    "lend": lambda office, *call, **spec: office.wallets.lend(*call, **spec),
    "claim": lambda office, *call, **spec: office.members.claim(*call, **spec),
    "release": lambda office, *call, **spec: office.members.release(*call, **spec),
    "swap": lambda office, *call, **spec: office.members.swap(*call, **spec),
}
