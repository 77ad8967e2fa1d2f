"""Public names and signatures may be added to, and never taken back."""

import shutil

import griffe
import pytest

from tests.promises.support import ROOT

MODULES = ["_public", "sql", "asgi", "testing", "testing._given"]
"""`natsoc` takes its names from the first. The last has the classes that `given` returns."""


def breaking_changes(old_tree, new_tree):
    old, new = (
        griffe.load("natsoc", search_paths=[tree], try_relative_path=False, resolve_aliases=True)
        for tree in (old_tree, new_tree)
    )
    found = []
    for module in MODULES:
        changes = griffe.find_breaking_changes(old[module], new[module])
        found += [change.explain() for change in changes if concerns_users(change)]
        # griffe takes a name that is still imported for one that is still exported.
        withdrawn = set(old[module].exports or ()) - set(new[module].exports or ())
        found += [f"{module} no longer exports {name}" for name in withdrawn]
    return found


def concerns_users(change):
    """Not how an attribute is computed, nor a constructor that only natsoc calls."""
    parameters = [
        v for v in (change.old_value, change.new_value) if isinstance(v, griffe.Parameter)
    ]
    private = any(parameter.name.startswith("_") for parameter in parameters)
    return not private and change.kind is not griffe.BreakageKind.ATTRIBUTE_CHANGED_VALUE


def test_no_signature_of_a_release_is_broken(release):
    assert breaking_changes(release, ROOT) == []


@pytest.mark.parametrize(
    ("file", "old", "new", "breaks"),
    [
        ("_public.py", '    "Guard",\n', "", True),
        ("_domain/repository.py", "cache: int = 1024", "size: int = 1024", True),
        ("_domain/repository.py", "attempts: int = 10", "attempts: int = 3", True),
        ("_domain/repository.py", "attempts: int = 10", "attempts: int = 10, more: int", True),
        ("_domain/repository.py", "attempts: int = 10", "attempts: int = 10, more: int = 0", False),
        ("_domain/repository.py", "    events: list[E]\n", "", True),
        ("_domain/unit.py", "async def load(", "async def fetch(", True),
        ("_sql/checkpoint.py", "schema: str | None = None,", "", True),
        ("testing/_given.py", "def then_raises(", "def raises(", True),
        ("testing/_proxy.py", "    def cut(", "    def more(self): ...\n    def cut(", False),
    ],
)
def test_the_check_passes_an_addition_and_fails_a_break(tmp_path, file, old, new, breaks):
    path = shutil.copytree(ROOT / "natsoc", tmp_path / "natsoc") / file
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    assert bool(breaking_changes(ROOT, tmp_path)) == breaks
