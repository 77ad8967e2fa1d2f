import ast
import pkgutil
import re
from collections import Counter
from pathlib import Path

import natsoc
from tests import surface

RIGHTLY_ANY = {
    # JSON, the server's settings, and a table's columns.
    "metadata: Mapping[str, Any] | None",
    "metadata -> dict[str, Any]",
    "data: dict[str, Any]",
    "upcast -> dict[str, Any]",
    "config: Mapping[str, Any] | None",
    "row: Callable[[S, Recorded[E]], Mapping[str, Any] | None]",
    # These are passed on to nats-py or pydantic.
    "options: Any",
    # Each store has its own events, and each projection its own target.
    "stores: Sequence[EventStore[Any]]",
    "handle: Callable[[Recorded[Any], None], Awaitable[object]]",
    "handle: Callable[[Recorded[Any], T], Awaitable[object]]",
    "handle: Callable[[list[Recorded[Any]], None], Awaitable[object]]",
    "handle: Callable[[list[Recorded[Any]], T], Awaitable[object]]",
    # Each ASGI framework has its own types for the three arguments.
    "app: Callable[[Any, Any, Any], Awaitable[None]]",
}


def test_no_other_module_looks_public():
    found = {module.name for module in pkgutil.iter_modules(natsoc.__path__, "natsoc.")}
    assert {name for name in found if "._" not in name} == set(surface.MODULES[1:])


def test_the_reference_is_current():
    assert surface.REFERENCE.read_text() == surface.reference(), "run: python -m tests.surface"


def annotations():
    for module in surface.MODULES:
        for name, thing in surface.public(module).items():
            for node in ast.walk(ast.parse(surface.stub(name, thing))):
                match node:
                    case ast.arg(name, kind) | ast.AnnAssign(ast.Name(name), kind) if kind:
                        yield f"{name}: {ast.unparse(kind)}"
                    case ast.FunctionDef() | ast.AsyncFunctionDef():
                        yield f"{node.name} -> {ast.unparse(node.returns)}"


def test_the_reference_shows_any_only_where_no_type_is_known():
    assert {each for each in annotations() if re.search(r"\bAny\b", each)} == RIGHTLY_ANY


def test_no_name_stands_for_two_types():
    names = Counter()
    for path in Path(natsoc.__file__).parent.rglob("*.py"):
        for node in ast.parse(path.read_text(encoding="utf-8")).body:
            match node:
                case ast.ClassDef(name) | ast.Assign([ast.Name(name)]):
                    if re.fullmatch(r"_?[A-Z][a-z]\w*", name):
                        names[name.lstrip("_")] += 1
    assert names["Log"] == 1
    assert [name for name, count in names.items() if count > 1] == []
