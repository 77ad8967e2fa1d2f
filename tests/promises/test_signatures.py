"""Public names and signatures may be added to. Any other change is a listed break."""

import shutil

import griffe
import pytest

from tests.promises.breaks import accepted_breaks
from tests.promises.support import ROOT

MODULES = ["_public", "sql", "asgi", "testing", "testing._given"]
"""`natsoc` takes its names from the first. The last has the classes that `given` returns."""


def breaking_changes(old_tree, new_tree):
    """Each as `Class.method(parameter)`, or as much of that as it concerns."""
    old, new = (
        griffe.load("natsoc", search_paths=[tree], try_relative_path=False, resolve_aliases=True)
        for tree in (old_tree, new_tree)
    )
    found = []
    for module in MODULES:
        changes = griffe.find_breaking_changes(old[module], new[module])
        found += [name_of(change) for change in changes if concerns_users(change)]
        # griffe takes a name that is still imported for one that is still exported.
        withdrawn = set(old[module].exports or ()) - set(new[module].exports or ())
        found += withdrawn
    return set(found)


def name_of(change):
    name = change.obj.canonical_path.removeprefix(f"{change.obj.module.path}.")
    parameters = parameters_in(change)
    return f"{name}({parameters[0].name})" if parameters else name


def parameters_in(change):
    return [v for v in (change.old_value, change.new_value) if isinstance(v, griffe.Parameter)]


def concerns_users(change):
    """Not how an attribute is computed, nor a constructor that only natsoc calls."""
    private = any(parameter.name.startswith("_") for parameter in parameters_in(change))
    return not private and change.kind is not griffe.BreakageKind.ATTRIBUTE_CHANGED_VALUE


def test_no_signature_of_a_release_is_broken_unless_the_changelog_lists_that(commit, release):
    assert breaking_changes(release, ROOT) - accepted_breaks(commit) == set()


CHANGELOG = """
## Since `b`
#### One
**Upgrade:** do this.
<!-- accepts: Log.head -->
## Since `a`
<!-- accepts: not under a break -->
#### Another
**Upgrade:** do that.
<!-- accepts: Log.guard(where) -->
"""


def test_a_break_is_accepted_only_with_an_upgrade_step_and_for_the_releases_before_it():
    assert accepted_breaks("b", CHANGELOG) == {"Log.head"}
    assert accepted_breaks("a", CHANGELOG) == {"Log.head", "Log.guard(where)"}
    with pytest.raises(AssertionError, match="no upgrade step for: One"):
        accepted_breaks("b", CHANGELOG.replace("**Upgrade:** do this.", ""))
    with pytest.raises(AssertionError, match="no section"):
        accepted_breaks("c", CHANGELOG)


@pytest.mark.parametrize(
    ("file", "old", "new", "breaks"),
    [
        ("_public.py", '    "Guard",\n', "", True),
        ("_domain/repository.py", "cache: int = 1024", "size: int = 1024", True),
        ("_domain/repository.py", "cache: int = 1024", "cache: int = 3", True),
        ("_domain/repository.py", "cache: int = 1024", "cache: int = 1024, more: int", True),
        ("_domain/repository.py", "cache: int = 1024", "cache: int = 1024, more: int = 0", False),
        ("_domain/results.py", "    events: list[E]\n", "", True),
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
