"""What a user's function reads from around it: globals and enclosed variables.

Values are known by their types alone, since even `isinstance` would wake a lazy proxy.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any

_MOST_WRAPPINGS = 32
_ACCESSES = ("LOAD_GLOBAL", "STORE_GLOBAL", "STORE_DEREF")


def references(function: types.FunctionType) -> list[tuple[str, Any]]:
    """In order of name. Those that it assigns to are left out: most are counters, not settings."""
    read = _names(function, "LOAD_GLOBAL")
    found = {name: function.__globals__[name] for name in read if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            found[name] = cell.cell_contents
    return [(name, found[name]) for name in sorted(found.keys() - _assigned(function))]


def reachable(function: Any) -> tuple[list[types.FunctionType], dict[str, Any]]:
    """The other functions of its module that `function` may call, and the references of them all.

    A class of that module, or an instance of one, counts as all its methods.
    """
    root = innermost(function)
    module = root.__module__ if type(root) is types.FunctionType else _class_of(root).__module__
    functions: dict[types.FunctionType, None] = {}
    values: dict[str, Any] = {}
    pending = [function]
    while pending:
        for each in _functions(pending.pop(), module):
            if each.__module__ == module and each not in functions:
                functions[each] = None
                values.update(found := references(each))
                pending += [value for _, value in found]
    assigned = set().union(*map(_assigned, functions))
    others = [each for each in functions if each is not root]
    return others, {name: value for name, value in values.items() if name not in assigned}


def innermost(function: Any) -> Any:
    """The function inside any partials, decorators and bound methods."""
    return _layers(function)[-1]


def _layers(function: Any) -> list[Any]:
    layers = [function]
    while len(layers) < _MOST_WRAPPINGS:
        if type(outer := layers[-1]) is types.MethodType:
            layers.append(outer.__func__)
        elif issubclass(type(outer), functools.partial):
            layers.append(outer.func)
        elif callable(inner := inspect.getattr_static(outer, "__wrapped__", None)):
            layers.append(inner)
        else:
            break
    return layers


def _functions(value: Any, module: str) -> Iterator[types.FunctionType]:
    layers = _layers(value)
    owners = [layer.__self__ for layer in layers if type(layer) is types.MethodType]
    for each in (layers[-1], *owners):
        if type(each) is types.FunctionType:
            yield each
            continue
        for kind in _class_of(each).__mro__:
            if kind.__module__ == module:
                members = map(innermost, list(vars(kind).values()))
                yield from (member for member in members if type(member) is types.FunctionType)


def _class_of(value: Any) -> type:
    return value if issubclass(type(value), type) else type(value)


def _assigned(function: types.FunctionType) -> set[str]:
    return _names(function, "STORE_GLOBAL", "STORE_DEREF")


def _names(function: types.FunctionType, *operations: str) -> set[str]:
    return {name for operation, name in _accesses(function.__code__) if operation in operations}


@functools.lru_cache(256)
def _accesses(code: types.CodeType) -> frozenset[tuple[str, str]]:
    own = {(each.opname, each.argval) for each in dis.get_instructions(code) if each.opname in _ACCESSES}
    return frozenset(own).union(*(_accesses(each) for each in code.co_consts if type(each) is types.CodeType))
