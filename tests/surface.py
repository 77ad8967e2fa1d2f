"""The public names, as stubs read from the source. Run it to rewrite the reference."""

import ast
import copy
import inspect
import re
import subprocess
import sys
import textwrap
from enum import Enum
from importlib import import_module
from pathlib import Path

MODULES = ["natsoc", "natsoc.sql", "natsoc.privacy", "natsoc.asgi", "natsoc.testing"]
REFERENCE = Path(__file__).parent.parent / "docs" / "api.md"

PRIVATE_BASES = {"_CopiesWhenRead", "KeyHolder"}

INTRODUCTION = """\
# API reference

Every public name, with its signature. What is not here is private, and may change. A class shown
without `__init__` or fields is made by natsoc, not by its users. The pages on [the log](log.md),
[aggregates](aggregates.md), [projections](projections.md), [workflows](workflows.md) and
[testing](testing.md) say how the parts work together. `python -m tests.surface` writes this
page from the source.

| in signatures | stands for |
|---|---|
| `E`, `E_co` | A store's union of events |
| `S`, `T`, `X` | A repository's state; any type; an exception |
| `Id` | `str`, `int` or `UUID` |
| `Expect` | `ANY` or `EXISTS` |
| `Decide[S, E]` | A function, sync or async, from a state to an event, several events or `None` |
| `Target` | A connected nats-py client, a URL or a list of URLs |
| `Source` | An iterable, sync or async, of `Message` or `Record` |
| `Checkpoint[T]` | `KvCheckpoint`, `SqlCheckpoint` or `LogCheckpoint`; a handler gets its `T` |
| `Start` | `"beginning"`, `"now"` or a `Position` |
| `OnError` | An async function from error, record and attempt to `"retry"`, `"skip"` or `"stop"` |
| `State` | `"stopped"`, `"standby"`, `"working"`, `"failing"` or `"lost"` |
| `TypeForm[X]` | A type, or a union of types, passed as a value |
| `NamedStore` | An `EventStore` |
| `_AsgiMessage`, `_Receive`, `_Send` | ASGI's scope or message, and its two functions |
"""


def public(module):
    found = {name: getattr(import_module(module), name) for name in import_module(module).__all__}
    if "given" in found:  # What it returns has no name to import, but its methods are public.
        steps = inspect.getmembers(inspect.getmodule(found["given"]), inspect.isclass)
        found |= {f"given: {n}": c for n, c in steps if c.__module__ == found["given"].__module__}
    return dict(sorted(found.items()))


def stub(name, thing):
    if isinstance(thing, Enum):
        return f"{name}: {type(thing).__name__}"
    if not (inspect.isclass(thing) or inspect.isfunction(thing)):
        return f"{name}: TypeAlias"
    (node,) = ast.parse(textwrap.dedent(inspect.getsource(thing))).body
    node = _class(node) if isinstance(node, ast.ClassDef) else _function(node)
    # `unparse` takes an attribute's docstring for a plain string.
    return re.sub(r"""(?m)^    (['"])(?!\1)(.+)\1$""", r'    """\2"""', ast.unparse(node))


def _is_public(name):
    return not name.startswith("_") or name in {
        *("__init__", "__init_subclass__", "__call__", "__lt__", "__str__"),
        *("__aenter__", "__aiter__", "__anext__"),
    }


def _docstring(node):
    return node.body[:1] if ast.get_docstring(node) else []


def _described(lines):
    """Each statement, with a list of the docstring that follows it, if one does."""
    for line, following in zip(lines, [*lines[1:], None], strict=True):
        match following:
            case ast.Expr(ast.Constant(str())):
                yield line, [following]
            case _:
                yield line, []


def _function(node):
    node = copy.copy(node)
    node.body = _docstring(node) or [ast.Expr(ast.Constant(...))]
    return node


def _class(node):
    body, overloaded = _docstring(node), set()
    node.bases = [base for base in node.bases if ast.unparse(base) not in PRIVATE_BASES]
    for member, description in _described(node.body):
        if isinstance(member, ast.AnnAssign) and _is_public(member.target.id):
            body += [member, *description]
        elif isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef) and _is_public(member.name):
            if member.name == "__init__":
                body += _attributes(member, body)
            internal = any(argument.arg.startswith("_") for argument in member.args.posonlyargs)
            internal |= node.name == "Workers" and member.name == "__init__"  # `running` makes it.
            if "overload" in map(ast.unparse, member.decorator_list):
                overloaded.add(member.name)
                body.append(_function(member))
            elif not internal and member.name not in overloaded:
                body.append(_function(member))
    node.body = body or [ast.Expr(ast.Constant(...))]
    return node


def _attributes(init, known):
    """`self.name = parameter`, with the parameter's type. One that needs an annotation is `Any`."""
    arguments = (*init.args.posonlyargs, *init.args.args, *init.args.kwonlyargs)
    types = {argument.arg: argument.annotation for argument in arguments}
    declared = {member.target.id for member in known if isinstance(member, ast.AnnAssign)}
    for line, description in _described(init.body):
        match line:
            case ast.Assign([ast.Attribute(ast.Name("self"), name)], ast.Compare()):
                annotation = ast.Name("bool")
            case ast.Assign([ast.Attribute(ast.Name("self"), name)], value):
                annotation = types.get(ast.unparse(value)) or ast.Name("Any")
            case ast.AnnAssign(ast.Attribute(ast.Name("self"), name), annotation):
                pass
            case _:
                continue
        if _is_public(name) and name not in declared:
            yield ast.AnnAssign(ast.Name(name), annotation, simple=1)
            yield from description


def reference():
    page = INTRODUCTION
    for module in MODULES:
        page += f"\n## `{module}`\n"
        for name, thing in public(module).items():
            page += f"\n### {name}\n\n```pyi\n{stub(name, thing)}\n```\n"
    before, *rest = page.split("```pyi\n")
    stubs, between = zip(*(part.split("```\n") for part in rest), strict=True)
    formatted = subprocess.run(
        [
            sys.executable,
            "-m",
            "ruff",
            "format",
            "--stdin-filename",
            "api.pyi",
            "--line-length=100",
        ],
        input="CUT\n".join(stubs),
        capture_output=True,
        text=True,
        check=True,
    ).stdout.split("CUT\n")
    blocks = (f"```pyi\n{s.strip()}\n```\n{b}" for s, b in zip(formatted, between, strict=True))
    return before + "".join(blocks)


if __name__ == "__main__":
    REFERENCE.write_text(reference())
