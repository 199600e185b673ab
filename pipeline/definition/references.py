"""What a user's function reads from around it: globals and enclosed variables."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any

_MOST_WRAPPINGS = 32


def references(function: types.FunctionType) -> list[tuple[str, Any]]:
    """In order of name. Those that it assigns to are left out: most are counters, not settings."""
    read, assigned = set(), set()
    for code in _codes(function.__code__):
        for instruction in dis.get_instructions(code):
            if instruction.opname == "LOAD_GLOBAL":
                read.add(instruction.argval)
            elif instruction.opname in ("STORE_GLOBAL", "STORE_DEREF"):
                assigned.add(instruction.argval)
    found = {name: function.__globals__[name] for name in read if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            found[name] = cell.cell_contents
    return [(name, found[name]) for name in sorted(found.keys() - assigned)]


def reachable(function: Any) -> Iterator[tuple[str, Any]]:
    """The references of `function`, and in turn those of its own module's functions and classes among them.

    Such a function is given undecorated, and such a class, or an instance of it, as its methods.
    """
    function = innermost(function)
    module, seen = getattr(function, "__module__", None), set()
    pending = [("", function)]
    while pending:
        name, value = pending.pop()
        if (own := _own_functions(value, module)) is None:
            yield name, value
        for each in own or ():
            if each not in seen:
                seen.add(each)
                pending += references(each)
                if each is not function:
                    yield each.__qualname__, each


def innermost(function: Any) -> Any:
    """The function inside any partials, decorators and bound methods."""
    for _ in range(_MOST_WRAPPINGS):
        if isinstance(function, types.MethodType):
            function = function.__func__
        elif isinstance(function, functools.partial):
            function = function.func
        elif (inner := inspect.getattr_static(function, "__wrapped__", None)) is not None and callable(inner):
            function = inner
        else:
            break
    return function


def _own_functions(value: Any, module: str | None) -> list[types.FunctionType] | None:
    value = innermost(value)
    if isinstance(value, types.FunctionType):
        return [value] if value.__module__ == module else []
    kind = value if isinstance(value, type) else type(value)
    if kind.__module__ != module:
        return None
    members = map(innermost, vars(kind).values())
    return [each for each in members if isinstance(each, types.FunctionType) and each.__module__ == module]


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)
