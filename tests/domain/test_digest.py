"""The digest moves when a fold could give another state, and at no other time."""

import json
import os
import subprocess
import sys
from importlib import import_module, invalidate_caches
from pathlib import Path

import pytest

from examples.orders.domain import customer, order
from examples.orders.domain.stock import Restocked
from examples.orders.shop import SUBJECTS, Shop
from natsoc import EventStore, Repository, Snapshots
from tests.domain import digest_support
from tests.domain.digest_cases import CHANGES, NO_CHANGES, RICH
from tests.domain.digest_support import (
    NEW,
    OLD,
    all_digests,
    digest_of,
    digests_of_the_order_service,
    fold,
    write,
)

ROOT = Path(__file__).parents[2]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """On `sys.path`. What a test imports from it is forgotten afterwards."""
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    packages = {path.stem for path in tmp_path.iterdir()}
    for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
        del sys.modules[name]


@pytest.fixture
def load(folder):
    return lambda source, version=OLD: digest_support.load(folder, source, version)


def run_python(*arguments, seed=0):
    environment = os.environ | {"PYTHONHASHSEED": str(seed), "PYTHONPATH": str(ROOT)}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.check_output(command, env=environment, text=True)


def assert_only_the_change_moves_the_digest(load, source):
    app = load(source)
    digest = digest_of(app)
    assert digest_of(load(source)) == digest
    assert digest_of(load(source, NEW)) != digest
    fold(app)
    assert digest_of(app) == digest


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_moves_the_digest_and_a_fold_does_not(load, name):
    assert_only_the_change_moves_the_digest(load, CHANGES[name])


@pytest.mark.parametrize("name", NO_CHANGES)
def test_a_change_that_no_fold_can_see_leaves_the_digest(load, name):
    assert digest_of(load(NO_CHANGES[name])) == digest_of(load(NO_CHANGES[name], NEW))


@pytest.mark.parametrize("seed", [1, 2])
def test_a_process_with_another_hash_seed_and_path_has_the_same_digests(folder, seed):
    there = run_python("-m", digest_support.__name__, folder / "elsewhere", seed=seed)
    assert json.loads(there) == all_digests(folder)


def test_comments_and_docstrings_throughout_an_application_leave_the_digest(load):
    commented = RICH.replace(":\n", ":  # A comment.\n\n").replace("Money came in.", "Income.")
    assert digest_of(load(commented)) == digest_of(load(RICH))


async def test_commands_leave_the_digest(log, load):
    app = load(RICH)
    before = digest_of(app)
    accounts = Repository(
        EventStore(log, "account", app.Paid),
        initial=app.initial,
        evolve=app.evolve,
        snapshots=Snapshots(app.State, every=2),
    )
    for _ in range(3):
        await accounts.execute("a", lambda state: app.Paid(cents=100))
    assert app.SEEN["Paid"] >= 3
    assert digest_of(app) == before


async def test_commands_leave_the_digests_of_the_order_service(site):
    before = digests_of_the_order_service()
    shop = Shop(await site.log(subjects=SUBJECTS), pay_within=60, master_keys=[])
    await shop.stock.execute("tea", lambda stock: Restocked(warehouse="north", quantity=5))
    placed = await shop.place("ann", {"tea": 2}, None, key="k", fingerprint="f")
    await shop.orders.execute(placed.id, lambda state: order.pay(state, "card"))
    await shop.customers.execute(
        "ann", lambda state: customer.award_points(state, placed.id, placed.state.lines)
    )
    assert digests_of_the_order_service() == before


def test_a_script_has_the_digest_of_its_module_and_of_the_helpers_beside_it(folder):
    source = """
        from digested_fees import fee
        from natsoc._domain.digest.code import digest_code
        if __name__ == "__main__":
            print(digest_code([initial, evolve], {"Paid": Paid}, State))
        # file: digested_fees.py
        def fee(event): return <<1|2>>
    """
    write(folder, source)
    write(folder / "changed", source, NEW)
    script = (folder / "app.py").rename(folder / "digested_script.py")
    invalidate_caches()
    digest = digest_of(import_module(script.stem))
    assert run_python(script).strip() == digest
    assert run_python(folder / "changed" / "app.py").strip() != digest


@pytest.mark.parametrize(
    "registry",
    [
        "HANDLERS = {}\nadd = HANDLERS.update\nfee = lambda event: HANDLERS[Paid]()",
        "HANDLERS = {}\nadd = HANDLERS.update\nfee = lambda event: [*HANDLERS.values()][0]()",
    ],
    ids=["looked up", "searched"],
)
def test_a_handler_that_is_registered_after_one_digest_counts_in_the_next(load, registry):
    def digest_with(version):
        app = load(f"{registry}\ndef late(): return <<1|2>>", version)
        digest_of(app)
        app.add({app.Paid: app.late})
        return digest_of(app)

    assert digest_with(OLD) != digest_with(NEW)


LIBRARY = """
import functools, os

class Meter:
    def __init__(self):
        self.process = os.urandom(8)
    def count(self):
        return self.process

class Dispatcher:
    def __init__(self, handlers):
        self.handlers = handlers
        self.cache = {}
    def __call__(self, event):
        return self.cache.setdefault(type(event), self.handlers[type(event)])(event)

def traced(function, wraps):
    meter = Meter()
    def wrapper(*arguments):
        meter.count()
        return function(*arguments)
    return functools.wraps(function)(wrapper) if wraps else wrapper
"""


@pytest.mark.parametrize(
    "use",
    [
        "evolve = library.traced(evolve, wraps=True)",
        "fee = library.traced(fee, wraps=False)",
        "fee = library.Dispatcher({Paid: fee})",
        "evolve = functools.partial(lambda m, s, e: m.count() and fee(e), library.Meter())",
    ],
    ids=["a decorator", "a bare decorator", "a dispatcher", "an argument"],
)
def test_an_installed_application_counts_and_the_library_around_it_does_not(folder, load, use):
    (folder / "digested_library-1.0.dist-info").mkdir()
    (folder / "digested_library.py").write_text(LIBRARY)
    source = f"import digested_library as library\ndef fee(event): return <<1|2>>\n{use}"
    assert_only_the_change_moves_the_digest(load, source)


# With a server


@pytest.fixture
async def repository(site):
    async def open(app, **options):
        store = EventStore(await site.log(), "account", app.Paid)
        snapshots = Snapshots(app.State, every=10, **options)
        return Repository(store, initial=app.initial, evolve=app.evolve, snapshots=snapshots)

    return open


async def pay_ten_times(accounts, app):
    await accounts.execute("a", lambda state: [app.Paid(cents=100)] * 10)


async def balance(accounts):
    return (await accounts.load("a")).state


COUNTS_ITS_FOLDS = """
folded = []
def evolve(state, event):
    folded.append(event)
    return state + <<event.cents|2 * event.cents>>
"""
CHANGED_HELPER = """
from .rules import fee
# file: rules.py
def fee(event): return <<100|200>>
"""


@pytest.mark.parametrize("source", [COUNTS_ITS_FOLDS, CHANGED_HELPER], ids=["evolve", "a helper"])
async def test_changed_code_gives_the_replays_answer_without_a_new_revision(
    repository, load, source
):
    old = load(source)
    await pay_ten_times(await repository(old), old)
    assert await balance(await repository(load(source, NEW))) == 2000


async def test_two_repositories_with_one_type_of_state_each_use_their_own_snapshot(
    repository, load
):
    single = load(COUNTS_ITS_FOLDS)
    await pay_ten_times(await repository(single), single)
    assert await balance(await repository(load(COUNTS_ITS_FOLDS, NEW))) == 2000

    for version, expected in [(OLD, 1000), (NEW, 2000)]:
        restarted = load(COUNTS_ITS_FOLDS, version)
        assert await balance(await repository(restarted)) == expected
        assert restarted.folded == []


async def test_without_a_digest_only_the_revision_sets_a_snapshot_aside(repository, load):
    old = load(COUNTS_ITS_FOLDS)
    new = load(COUNTS_ITS_FOLDS, NEW)
    await pay_ten_times(await repository(old, digest=False), old)
    assert await balance(await repository(new, digest=False)) == 1000
    assert await balance(await repository(new, digest=False, revision=2)) == 2000


async def test_a_new_revision_sets_aside_a_snapshot_with_the_same_digest(repository, load):
    app = load(COUNTS_ITS_FOLDS)
    await pay_ten_times(await repository(app), app)
    restarted = load(COUNTS_ITS_FOLDS)
    assert await balance(await repository(restarted, revision=2)) == 1000
    assert len(restarted.folded) == 10
