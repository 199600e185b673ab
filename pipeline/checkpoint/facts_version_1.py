"""This module recomputes the facts about code and `args` that format 1 stored, to check such a run.

The digests must match stored ones bit for bit, so nothing here may change.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any

from pipeline.checkpoint.facts import digest, fact_name, plain
from pipeline.checkpoint.fingerprint.code import Code

CODE, VALUE = ".code", ".#value"
_TUPLE_DEPTH = 3
_MOST_WRAPPINGS = 32
_ACCESSES = ("LOAD_GLOBAL", "STORE_GLOBAL", "STORE_DEREF")


def code_facts(owner: str, code: Code) -> Iterator[tuple[str, Any]]:
    """Yield the format 1 facts of `code`. `owner` is the prefix of the names of its stage's facts."""
    # A source that reads other pipelines put their labels in front of the names of their facts.
    labels = owner.removesuffix(code.stage.rpartition("/")[2])
    for option, value in code.options.items():
        if option not in ("init", "class", "items", "state"):
            yield fact_name(owner, option), plain(value)
        if callable(value) and option not in ("class", "items"):
            if own := _code_digest(value):
                yield f"{owner}.{option}{CODE}", own
            functions, values = _reachable(value)
            if functions:
                used = digest([_code_facts(each.__code__) for each in functions])
                yield f"{labels}what {code.stage}.{option} uses{CODE}", used
            for label, each in values.items():
                if (glimpse := _glimpse(each, _TUPLE_DEPTH)) is not None:
                    yield f"{labels}{label}{VALUE}", digest(glimpse)


def _glimpse(value: Any, depth: int) -> Any:
    """Return a sample of a number, string or tuple that is enough to notice a change, or else `None`."""
    kind = type(value)
    if issubclass(kind, int | float):
        return hex(value) if issubclass(kind, int) else float.hex(value)
    if not issubclass(kind, str | bytes | tuple) or not depth:
        return None
    if issubclass(kind, tuple):
        return [len(value), *(_glimpse(item, depth - 1) for item in value[:: len(value) // 32 + 1])]
    return [len(value), ascii(value[:: len(value) // 65536 + 1])]


def _code_digest(function: Any) -> str | None:
    function = _innermost(function)
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    defaults = [getattr(function, name, None) for name in ("__defaults__", "__kwdefaults__")]
    return code and digest([_code_facts(code), plain(defaults)])


def _code_facts(code: types.CodeType) -> list[Any]:
    constants = [
        _code_facts(each) if isinstance(each, types.CodeType) else plain(each) for each in code.co_consts
    ]
    return [code.co_code, code.co_names, constants]


def _references(function: types.FunctionType) -> list[tuple[str, Any]]:
    """Return the global and enclosed variables that `function` reads, as pairs sorted by name.

    Variables that it assigns to are left out, since most are counters, not settings.
    """
    read = _names(function, "LOAD_GLOBAL")
    found = {name: function.__globals__[name] for name in read if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            found[name] = cell.cell_contents
    return [(name, found[name]) for name in sorted(found.keys() - _assigned(function))]


def _reachable(function: Any) -> tuple[list[types.FunctionType], dict[str, Any]]:
    """The other functions of its module that `function` may call, and the references of them all.

    A class of that module, or an instance of one, counts as all its methods.
    """
    root = _innermost(function)
    module = root.__module__ if type(root) is types.FunctionType else _class_of(root).__module__
    functions: dict[types.FunctionType, None] = {}
    values: dict[str, Any] = {}
    pending = [function]
    while pending:
        for each in _functions(pending.pop(), module):
            if each.__module__ == module and each not in functions:
                functions[each] = None
                values.update(found := _references(each))
                pending += [value for _, value in found]
    assigned = set().union(*map(_assigned, functions))
    others = [each for each in functions if each is not root]
    return others, {name: value for name, value in values.items() if name not in assigned}


def _innermost(function: Any) -> Any:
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
                members = map(_innermost, list(vars(kind).values()))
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
