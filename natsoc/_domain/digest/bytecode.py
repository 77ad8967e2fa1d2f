"""What a function's code does and names, without its lines, its path and its docstring."""

import dis
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from inspect import CO_VARARGS, CO_VARKEYWORDS
from types import CodeType

from natsoc._domain.digest.usage import LOOKUP, WHOLE, Usage

_PADDING = {"NOP", "EXTENDED_ARG", "NOT_TAKEN"}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_LOADS_GLOBAL = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_LOADS_ATTRIBUTE = {"LOAD_ATTR", "LOAD_METHOD"}
_LOADS = {*_LOADS_GLOBAL, *_LOADS_ATTRIBUTE, "LOAD_SUPER_ATTR", "LOAD_DEREF", "IMPORT_FROM"}
_STORES = {"STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"}
_ON_A_LOCAL = re.compile(r"(?:LOAD|STORE)_FAST")
_LITERAL_ARGUMENTS = re.compile(
    r"LOAD_FAST(_BORROW)? LOAD_CONST (LOAD_(CONST|SMALL_INT|COMMON_CONSTANT) )?(PRE)?CALL\b"
)


@dataclass(slots=True)
class Bytecode:
    """What one function does, including the functions, classes and comprehensions inside it."""

    steps: list[str] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    globals: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    """The names that it imports, each of which may be a module. A relative one starts with dots."""


@lru_cache(maxsize=4096)
def read_bytecode(code: CodeType) -> Bytecode:
    found = Bytecode()
    _read(code, found)
    return found


def _read(code: CodeType, found: Bytecode) -> None:
    instructions = _instructions(code)
    found.steps += _steps(code, instructions)
    found.imports.update(_imports(instructions))
    for index, instruction in enumerate(instructions):
        if instruction.opcode in dis.hasconst:
            _read_constant(code.co_consts[instruction.arg or 0], found)
        elif instruction.opname in _STORES:
            found.usage.assigned.add(instruction.argval)
        elif instruction.opname in _LOADS:
            following = instructions[index + 1 : index + 20]
            if not _is_literal_getattr(instruction, following):
                found.usage.add(instruction.argval, _use(following))
        if instruction.opname in _LOADS_GLOBAL:
            found.globals.add(instruction.argval)


def _read_constant(constant: object, found: Bytecode) -> None:
    if isinstance(constant, CodeType):
        _read(constant, found)
    elif isinstance(constant, str):
        found.usage.add_text(constant)
    elif isinstance(constant, tuple | frozenset):
        for part in constant:
            _read_constant(part, found)


def _instructions(code: CodeType) -> list[dis.Instruction]:
    kept: list[dis.Instruction] = []
    for instruction in dis.get_instructions(code):
        is_class_attribute = instruction.opname == "STORE_NAME"
        if is_class_attribute and instruction.argval in ("__doc__", "__firstlineno__"):
            kept.pop()  # This loaded the value.
        elif instruction.opname not in _PADDING:
            kept.append(instruction)
    return kept


def _steps(code: CodeType, instructions: Sequence[dis.Instruction]) -> Iterator[str]:
    """The instructions as text. A jump names a step's number, as offsets move with the layout."""
    stars = code.co_flags & (CO_VARARGS | CO_VARKEYWORDS)
    yield f"{code.co_varnames} {code.co_argcount} {code.co_kwonlyargcount} {stars}"
    steps = [(each, step) for each in instructions for step in _steps_of(each, code)]
    offsets = [instruction.offset for instruction, _ in steps]
    for instruction, step in steps:
        if instruction.opcode in _JUMPS:
            yield f"{instruction.opname} {bisect_left(offsets, instruction.argval)}"
        else:
            yield step
    for handler in getattr(dis.Bytecode(code), "exception_entries", ()):
        yield str([bisect_left(offsets, offset) for offset in handler[:3]])


def _steps_of(instruction: dis.Instruction, code: CodeType) -> list[str]:
    """One instruction as steps.

    Python joins two steps on locals into one instruction if they are on the same line. They are
    split again here, so that line breaks do not matter.
    """
    argument = instruction.argval
    if instruction.opcode in dis.hasconst:
        return [f"{instruction.opname} {_literal(code.co_consts[instruction.arg or 0])}"]
    if operations := _ON_A_LOCAL.findall(instruction.opname):
        variables = argument if isinstance(argument, tuple) else [argument]
        return [" ".join(step) for step in zip(operations, variables, strict=True)]
    if instruction.opname == "COMPARE_OP" or not isinstance(argument, str):
        return [f"{instruction.opname} {instruction.arg}"]
    return [f"{instruction.opname} {argument}"]


def _literal(constant: object) -> str:
    if isinstance(constant, CodeType):
        return "code"
    if isinstance(constant, tuple):
        return f"({', '.join(map(_literal, constant))})"
    if isinstance(constant, frozenset):
        return f"{{{', '.join(sorted(map(_literal, constant)))}}}"
    return repr(constant)


def _imports(instructions: Sequence[dis.Instruction]) -> Iterator[str]:
    module = ""
    for index, instruction in enumerate(instructions):
        if instruction.opname == "IMPORT_NAME":
            level = instructions[index - 2].argval
            module = "." * level + instruction.argval
            yield module
            yield module.partition(".")[0] or module  # `import a.b` gives the code all of `a`.
        elif instruction.opname == "IMPORT_FROM":
            separator = "" if module.endswith(".") else "."
            yield module + separator + instruction.argval


def _use(following: Sequence[dis.Instruction]) -> str:
    """What the instructions that follow a load do with its value."""
    if following[0].opname in _LOADS_ATTRIBUTE:
        return str(following[0].argval)
    if following[0].opname == "CONTAINS_OP":
        return LOOKUP
    above = 0  # How many values lie on the stack above it.
    for instruction in following:
        is_subscript = instruction.opname == "BINARY_SUBSCR" or instruction.argrepr == "[]"
        if is_subscript and above == 1:
            return LOOKUP
        above += dis.stack_effect(instruction.opcode, instruction.arg)
        if above < 1 or instruction.opcode in _JUMPS:
            break
    return WHOLE


def _is_literal_getattr(load: dis.Instruction, following: Sequence[dis.Instruction]) -> bool:
    """Whether this is a call such as `getattr(event, "note", None)`, which computes no name."""
    if load.argval != "getattr":
        return False
    return bool(_LITERAL_ARGUMENTS.match(" ".join(each.opname for each in following)))
