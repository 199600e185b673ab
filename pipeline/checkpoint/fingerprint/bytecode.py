"""This module summarizes bytecode: its instructions, and the names that it reads, assigns and imports."""

from __future__ import annotations

import bisect
import dis
import functools
import hashlib
import itertools
import types
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

_WITHOUT_EFFECT = ("NOP", "EXTENDED_ARG", "NOT_TAKEN")
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_LONGEST_INDEX = 40


class Lookup(NamedTuple):
    """`.key` or `[key]`. An index that is not a constant has the key `...`."""

    is_attribute: bool
    key: Any

    def __str__(self) -> str:
        return f".{self.key}" if self.is_attribute else f"[{self.key!r}]"


class Access(NamedTuple):
    """An expression such as `config.sizes["x"]`, which the code reads or `assigns` to."""

    scope: Literal["global", "enclosed", "local"]
    name: str
    steps: tuple[Lookup, ...]
    assigns: bool


class Import(NamedTuple):
    """An import statement. `level` counts its leading dots."""

    module: str
    level: int
    names: tuple[str, ...]


class Summary(NamedTuple):
    """A summary of a code object and the code objects nested in it.

    Comments, docstrings and line numbers do not change `digest`.
    """

    digest: bytes
    accesses: tuple[Access, ...]
    imports: tuple[Import, ...]
    names: frozenset[str]
    texts: tuple[str, ...]


@functools.lru_cache(4096)
def summarize(code: types.CodeType) -> Summary:
    bytecode = dis.Bytecode(code)
    every = [each for each in bytecode if each.opname not in _WITHOUT_EFFECT]
    number = functools.partial(bisect.bisect_left, [each.offset for each in every])
    constants = [each.argval for each in every if each.opname in ("LOAD_CONST", "RETURN_CONST")]
    inner = [summarize(constant) for constant in constants if type(constant) is types.CodeType]
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    handlers = getattr(bytecode, "exception_entries", ())
    described = [
        parameters,
        [
            (each.opname, number(each.argval) if each.opcode in _JUMPS else _argument(code, each))
            for each in every
        ],
        [(number(entry.start), number(entry.end), number(entry.target)) for entry in handlers],
    ]
    # A variable that an inner function takes from this one counts as local in the combined summary.
    accesses = [*_accesses(every), *(a for each in inner for a in each.accesses if a.scope != "local")]
    accesses = [
        access._replace(scope="local")
        if access.scope == "enclosed" and access.name not in code.co_freevars
        else access
        for access in accesses
    ]
    grouped = [each for constant in constants if type(constant) is tuple for each in constant]
    texts = [constant for constant in (*constants, *grouped) if type(constant) is str]
    return Summary(
        hashlib.sha256(ascii(described).encode()).digest(),
        tuple(dict.fromkeys(accesses)),
        tuple(itertools.chain(_imports(every), *(each.imports for each in inner))),
        frozenset(code.co_names).union(*(each.names for each in inner)),
        tuple(itertools.chain(texts, *(each.texts for each in inner))),
    )


def _argument(code: types.CodeType, instruction: dis.Instruction) -> Any:
    if instruction.opcode in dis.hasconst:
        return _constant(code.co_consts[instruction.arg or 0])
    return instruction.argval if instruction.opcode in dis.hasname else instruction.arg


def _constant(value: Any) -> Any:
    if type(value) is types.CodeType:
        return summarize(value).digest
    if type(value) is frozenset:
        return sorted(ascii(_constant(member)) for member in value)
    if type(value) is tuple:
        return tuple(map(_constant, value))
    return [hex(value)] if type(value) is int else value


def _imports(every: Sequence[dis.Instruction]) -> Iterator[Import]:
    for at, each in enumerate(every):
        if each.opname == "IMPORT_NAME":
            yield Import(each.argval, every[at - 2].argval, every[at - 1].argval or ())


def _accesses(every: Sequence[dis.Instruction]) -> Iterator[Access]:
    for at, each in enumerate(every):
        operation, name = each.opname, each.argval
        if operation in ("STORE_GLOBAL", "STORE_DEREF"):
            yield Access("global" if operation == "STORE_GLOBAL" else "enclosed", name, (), True)
        elif operation in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield Access("global", name, *_steps(every, at + 1))
        elif operation == "LOAD_DEREF":
            yield Access("enclosed", name, *_steps(every, at + 1))
        elif "LOAD_FAST" in operation:
            # From Python 3.13, one instruction may load two names.
            if type(name) is tuple and operation.startswith("LOAD"):
                yield Access("local", name[0], *_steps(every, at + 1, above=1))
            yield Access("local", name[-1] if type(name) is tuple else name, *_steps(every, at + 1))


def _steps(every: Sequence[dis.Instruction], at: int, above: int = 0) -> tuple[tuple[Lookup, ...], bool]:
    """Return the lookups that the instructions from `at` make on a value, and whether the last one assigns.

    `above` counts the values on the stack above that one.
    """
    steps: list[Lookup] = []
    for place in range(at, min(at + _LONGEST_INDEX, len(every) - 1)):
        each, after, before = every[place], every[place + 1], every[place - 1]
        operation = each.opname
        # `+=` copies its target first.
        updates = operation == "COPY" and each.arg == above + 1
        if above == 0 and operation in ("LOAD_ATTR", "LOAD_METHOD"):
            steps.append(Lookup(True, each.argval))
            if dis.stack_effect(each.opcode, each.arg):
                break
        elif above == 0 and operation in ("STORE_ATTR", "DELETE_ATTR"):
            return (*steps, Lookup(True, each.argval)), True
        elif above == 0 and updates and after.opname == "LOAD_ATTR":
            return (*steps, Lookup(True, after.argval)), True
        elif above == 1 and (updates or operation.endswith("_SUBSCR") or each.argrepr == "[]"):
            constant = before.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and type(before.argval) in (str, int)
            steps.append(Lookup(False, before.argval if constant else ...))
            if updates or operation.startswith(("STORE", "DELETE")):
                return tuple(steps), True
            above = 0
        elif above == 2 and operation == "STORE_SLICE":
            return (*steps, Lookup(False, ...)), True
        elif each.opcode in _JUMPS or (above := above + dis.stack_effect(each.opcode, each.arg)) <= 0:
            break
    return tuple(steps), False
