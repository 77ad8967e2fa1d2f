import ast
import pkgutil
import re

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
    "stores: Iterable[EventStore[Any] | str] | None",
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
