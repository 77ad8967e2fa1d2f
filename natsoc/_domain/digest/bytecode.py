"""What a function's code does and names, without its lines, its path and its docstring."""

import dis
import re
from bisect import bisect_left
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType

_PADDING = ("NOP", "EXTENDED_ARG", "NOT_TAKEN")
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_LOCAL = re.compile(r"(?:LOAD|STORE)_FAST")


@dataclass(slots=True)
class Bytecode:
    """Of a function, with the functions and comprehensions inside it."""

    steps: list[tuple[object, ...]] = field(default_factory=list)
    names: set[str] = field(default_factory=set)
    """Of attributes, and any text that could be one."""
    globals: set[str] = field(default_factory=set)
    assigned: set[str] = field(default_factory=set)
    """The globals and the variables of a closure that it gives new values."""
    imports: set[str] = field(default_factory=set)
    """Modules, or what may be one. A relative name starts with dots."""


@lru_cache(maxsize=4096)
def read_bytecode(code: CodeType) -> Bytecode:
    found = Bytecode()
    _read(code, found)
    return found


def _read(code: CodeType, found: Bytecode) -> None:
    found.names.update(code.co_names)
    found.steps.append((code.co_argcount, code.co_kwonlyargcount, code.co_varnames))
    instructions = [
        (name, value, each)
        for each in dis.get_instructions(code)
        for name, value in _single_steps(each, code)
    ]
    offsets = [each.offset for _, _, each in instructions]
    module = ""
    for index, (name, value, each) in enumerate(instructions):
        if isinstance(value, CodeType):
            _read(value, found)
            value = None
        elif each.opcode in _JUMPS:
            value = bisect_left(offsets, each.argval)
        elif isinstance(value, str) and value.isidentifier() and each.opcode in dis.hasconst:
            found.names.add(value)
        elif name in ("LOAD_GLOBAL", "LOAD_NAME"):
            found.globals.add(each.argval)
        elif name in ("STORE_GLOBAL", "STORE_DEREF"):
            found.assigned.add(each.argval)
        elif name == "IMPORT_NAME":
            level = instructions[index - 2][2].argval
            module = "." * level + each.argval
            found.imports.add(module)
        elif name == "IMPORT_FROM":
            found.imports.add(f"{module}{'' if module.endswith('.') else '.'}{value}")
        found.steps.append((name, value))
    for entry in getattr(dis.Bytecode(code), "exception_entries", ()):
        found.steps.append(tuple(bisect_left(offsets, offset) for offset in entry[:3]))


def _single_steps(instruction: dis.Instruction, code: CodeType) -> list[tuple[str, object]]:
    """Python joins two steps on locals into one instruction only if they are on the same line."""
    name, value = instruction.opname, instruction.argval
    if name in _PADDING:
        return []
    if instruction.opcode in dis.hasconst:
        return [(name, code.co_consts[instruction.arg or 0])]
    if names := _LOCAL.findall(name):
        return list(zip(names, value if isinstance(value, tuple) else [value], strict=True))
    return [(name, value)]
