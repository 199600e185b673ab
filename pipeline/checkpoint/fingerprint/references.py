"""This module follows a function's references to variables and attributes, and finds those that it changes.

A call counter, a memo or a model that is loaded on first use is state of the run, not a setting.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import sys
import types
from collections.abc import Container, Iterator, Mapping
from typing import Any, NamedTuple

from pipeline.checkpoint.fingerprint import libraries
from pipeline.checkpoint.fingerprint.bytecode import Access, Lookup, summarize
from pipeline.checkpoint.fingerprint.project import Project, namespace

MISSING = object()
WHOLE = ...
"""The key of a slot that stands for all the contents of its owner."""

_CONTAINERS = (list, dict, set, bytearray, collections.deque)
_MUTATORS = frozenset(
    {"append", "appendleft", "extend", "insert", "add", "update", "setdefault", "subtract"}
    | {"pop", "popleft", "popitem", "remove", "discard", "clear", "move_to_end", "sort"}
)
_CONSTRUCTORS = ("__init__", "__post_init__", "__setstate__")
_CALLED_BY_THE_ENGINE = frozenset(
    {"__call__", "__getitem__", "__len__", "__iter__", "__next__", "__aiter__", "__anext__", "__getattr__"}
    | {"__enter__", "__exit__", "__aenter__", "__aexit__", "set_epoch", "get_state", "set_state"}
)


class Slot(NamedTuple):
    """A variable, attribute or item: `key` of `owner`, which is an object, a dict or a closure's cell."""

    owner: Any
    key: Any

    @property
    def id(self) -> tuple[int, Any]:
        return id(self.owner), self.key

    def value(self) -> Any:
        owner, kind = self.owner, type(self.owner)
        if self.key is WHOLE:
            return owner
        if kind is types.CellType:
            with contextlib.suppress(ValueError):
                return owner.cell_contents
            return MISSING
        if issubclass(kind, dict):
            return dict.get(owner, self.key, MISSING)
        return (vars(owner) if issubclass(kind, type) else attributes(owner)).get(self.key, MISSING)


@dataclasses.dataclass(eq=False, repr=False)
class Uses:
    """The project's code and objects that a stage uses.

    `functions` maps each function to those of its arguments whose values are known. `called` has the names of
    the bound methods that were found.
    """

    functions: dict[types.FunctionType, dict[str, Any]] = dataclasses.field(default_factory=dict)
    methods: list[types.FunctionType] = dataclasses.field(default_factory=list)
    instances: list[Any] = dataclasses.field(default_factory=list)
    called: set[str] = dataclasses.field(default_factory=set)


class Reference(NamedTuple):
    """The result of following an `Access` without running any code.

    `slot` is the place reached, and `rest` has the lookups that could not be followed.
    """

    label: str
    slot: Slot
    rest: tuple[Lookup, ...]


def attributes(value: Any) -> dict[str, Any]:
    """An object's own attributes, found without calling its methods."""
    state: Any = None
    with contextlib.suppress(Exception):
        state = object.__getstate__(value)
    return {**(state[0] or {}), **state[1]} if type(state) is tuple else state or {}


def follow(
    function: types.FunctionType,
    access: Access,
    project: Project,
    arguments: Mapping[str, Any],
    changing: Container[tuple[int, Any]] = (),
) -> Reference | None:
    """Follow an expression of `function` as far as is possible without running any code.

    Returns `None` for a local name that is not among `arguments`, or if the way leads through `changing`.
    """
    if access.scope == "enclosed":
        cell = (function.__closure__ or ())[function.__code__.co_freevars.index(access.name)]
        slot = Slot(cell, None)
    elif access.scope == "global":
        slot = Slot(function.__globals__, access.name)
    elif access.name in arguments and access.steps:
        slot = Slot(dict(arguments), access.name)
    else:
        return None
    label, rest = access.name, access.steps
    while slot.id not in changing and (id(value := slot.value()), WHOLE) not in changing:
        inner = _inside(value, rest[0], project) if rest else None
        if inner is not None and inner.id in changing:
            break
        if inner is None or inner.value() is MISSING:
            return Reference(label, slot, rest)
        label, slot, rest = f"{label}{rest[0]}", inner, rest[1:]
    return None


def _inside(value: Any, step: Lookup, project: Project) -> Slot | None:
    kind = type(value)
    if not step.is_attribute:
        plain = issubclass(kind, dict) and kind.__getitem__ is dict.__getitem__
        return Slot(value, step.key) if plain and step.key is not ... else None
    if issubclass(kind, types.ModuleType):
        is_own = project.has_module(value) or (value is sys and step.key == "argv")
        return Slot(namespace(value), step.key) if is_own else None
    if issubclass(kind, type):
        member = vars(value).get(step.key)
        return (
            Slot(value, step.key)
            if project.has_class(value) and not hasattr(type(member), "__get__")
            else None
        )
    if (flag := libraries.flag(value, step.key)) is not None:
        return Slot(flag, "_value")
    is_record = kind is types.FunctionType or kind.__name__.endswith("Namespace") or project.has_class(kind)
    return Slot(value, step.key) if is_record and not issubclass(kind, dict) else None


def changed_slots(uses: Uses, project: Project) -> dict[tuple[int, Any], Slot]:
    """Return the variables, attributes and containers that the code may change as it runs, by `Slot.id`.

    An attribute counts only if it is set by a method that the stage may call. So a mean that `fit` set before
    the run stays in the fingerprint.
    """
    by_class = collections.defaultdict(list)
    for instance in uses.instances:
        by_class[type(instance)].append(instance)
    methods = [(name, method, kind) for kind in by_class for name, method in _methods(kind, project)]
    called = (_called_by(function, arguments, project) for function, arguments in uses.functions.items())
    names = uses.called.union(_CALLED_BY_THE_ENGINE, *called)
    # `__init_subclass__` runs as classes are defined, often to fill a registry, and not with the stage.
    calls = [*uses.functions.items()]
    calls += [(method, {}) for method in uses.methods if method.__name__ != "__init_subclass__"]
    while running := [each for each in methods if each[0] in names and each[0] not in _CONSTRUCTORS]:
        methods = [each for each in methods if each[0] not in names]
        for _, method, kind in running:
            first = method.__code__.co_varnames[:1]
            names |= _called_by(method, dict.fromkeys(first, by_class[kind][0]), project)
            calls += [(method, dict.fromkeys(first, instance)) for instance in by_class[kind]]
    slots = (slot for function, arguments in calls for slot in _changed_by(function, arguments, project))
    return {slot.id: slot for slot in slots}


def functions_of(member: Any) -> Iterator[types.FunctionType]:
    """The functions behind a member of a class, which may be decorated."""
    kind = type(member)
    if kind is property:
        inner = [member.fget, member.fset]
    elif kind in (staticmethod, classmethod):
        inner = [member.__func__]
    elif kind in (functools.cached_property, functools.partialmethod):
        inner = [member.func]
    else:
        inner = [attributes(member).get("__wrapped__")] if callable(member) else []
    if kind is types.FunctionType:
        yield member
    for each in inner:
        yield from functions_of(each)


def _methods(kind: type, project: Project) -> Iterator[tuple[str, types.FunctionType]]:
    for base in filter(project.has_class, kind.__mro__):
        for name, member in list(vars(base).items()):
            own = (each for each in functions_of(member) if project.has_file(each.__code__.co_filename))
            yield from ((name, function) for function in own)


def _called_by(function: types.FunctionType, arguments: Mapping[str, Any], project: Project) -> set[str]:
    """The names of the project's methods that `function` may call. `json.load` and `row.update` name none."""
    code = summarize(function.__code__)
    own: set[str] = set()
    others: set[str] = set()
    for access in code.accesses:
        found = follow(function, access, project, arguments)
        names = {step.key for step in (found.rest if found else access.steps) if step.is_attribute}
        if found is None:
            others |= names & _MUTATORS
            own |= names - _MUTATORS
        elif len(found.rest) == 1 and not project.has_class(type(found.slot.value())):
            others |= names
        else:
            own |= names
    return set(code.names - (others - own))


def _changed_by(
    function: types.FunctionType, arguments: Mapping[str, Any], project: Project
) -> Iterator[Slot]:
    for access in summarize(function.__code__).accesses:
        mutates = any(step.is_attribute and step.key in _MUTATORS for step in access.steps)
        reference = follow(function, access, project, arguments) if access.assigns or mutates else None
        if reference is None:
            continue
        value, rest = reference.slot.value(), reference.rest
        if access.assigns and not rest:
            yield reference.slot
        elif access.assigns and len(rest) == 1 and (new := _inside(value, rest[0], project)):
            yield new
        elif issubclass(type(value), _CONTAINERS) or (access.assigns and not rest[0].is_attribute):
            yield Slot(value, WHOLE)
