"""`Walker` walks over a stage's functions and values, and all the user's code that they refer to."""

from __future__ import annotations

import collections
import copyreg
import dataclasses
import enum
import functools
import hashlib
import inspect
import io
import os
import sys
import types
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

import msgpack
import numpy as np

from pipeline.checkpoint.fingerprint import libraries
from pipeline.checkpoint.fingerprint.bytecode import summarize
from pipeline.checkpoint.fingerprint.project import Project, namespace
from pipeline.checkpoint.fingerprint.references import (
    MISSING,
    WHOLE,
    Slot,
    Uses,
    attributes,
    follow,
    functions_of,
)
from pipeline.checkpoint.secrets import is_secret, without_credentials
from pipeline.definition.declaration import Declaration

SECRET = "<a secret>"
_NUMBERS = frozenset({float, bool, type(None)})
_BUILT_IN = (types.BuiltinFunctionType, types.MethodWrapperType, types.MethodDescriptorType, np.ufunc)
_MANY = 256
_LARGE_BYTES = 1 << 20


class Policy(enum.Enum):
    """What a fingerprint is for."""

    RESUME = "must not refuse the same pipeline, so it forgives new credentials, connections and folders"
    CACHE = "must never match after a change, so it forgives nothing"
    ITEMS = "covers data alone, and knows functions and classes by their names"


@dataclasses.dataclass(eq=False, repr=False)
class FingerprintPart:
    """A named part of a fingerprint: one function, class, variable or argument.

    Attributes:
        value: The object itself.
        described: Its description, in msgpack's types.
        deferred: Functions that digest its large tensors and containers. Only `digest` calls them.
        texts: The strings in it, some of which may name files.
        unknown: The types of the objects in it that could not be looked into.
    """

    value: Any
    described: Any = None
    deferred: list[Callable[[], Any]] = dataclasses.field(default_factory=list)
    texts: list[str] = dataclasses.field(default_factory=list)
    unknown: list[str] = dataclasses.field(default_factory=list)
    known_digest: bytes | None = None

    def digest(self) -> bytes:
        if self.known_digest is None:
            self.known_digest = digest([self.described, *(compute() for compute in self.deferred)])
        return self.known_digest


class _Unknown(Exception):
    """An object that cannot be looked into."""


def digest(described: Any) -> bytes:
    return hashlib.sha256(msgpack.packb(described, unicode_errors="surrogatepass")).digest()[:16]


class Walker:
    """Describes values in msgpack's types, following references into the project's code.

    It tells values apart by `type()` alone, since even `isinstance` would wake a lazy proxy. It leaves out
    the slots in `changing`, which the code changes as it runs.

    Attributes:
        parts: Each of the project's functions, classes and variables that it has met, by name.
        uses: What `changed_slots` needs to know about them.
        importers: For each file, a function in it that imports modules by name.
    """

    def __init__(self, policy: Policy, project: Project, changing: Container[tuple[int, Any]] = ()) -> None:
        self._policy = policy
        self._project = project
        self._changing = changing
        self.parts: dict[str, FingerprintPart] = {}
        self.uses = Uses()
        self.importers: dict[str, FingerprintPart] = {}
        self._labels: dict[Any, str] = {}
        self._repeats: collections.Counter[str] = collections.Counter()
        self._pending: collections.deque[tuple[FingerprintPart, Any]] = collections.deque()
        # The objects are kept, so that their ids are not reused.
        self._seen: dict[int, tuple[Any, Any]] = {}
        self._part = FingerprintPart(None)
        self._in_library = self._every_text = False

    def add(self, value: Any, name: str | None = None, every_text: bool = False) -> FingerprintPart:
        """Walk `value`, which the user calls `name`, and return its part of the fingerprint.

        With `every_text`, the part's `texts` include the strings in long lists too.
        """
        part = self._part = FingerprintPart(value)
        self._every_text = every_text
        part.described = self._named(name, value)
        self._every_text = False
        while self._pending:
            self._part, describe = self._pending.popleft()
            self._part.described = self._guarded(describe, self._part.value)
        self._seen.clear()
        return part

    def _refer(self, key: Any, label: str, value: Any, describe: Any) -> str:
        """Return the label of the part for `value`. The first time, queue that part to be described later."""
        if key not in self._labels:
            self._repeats[label] += 1
            label += f" ({self._repeats[label]})" * (self._repeats[label] > 1)
            self._labels[key] = label
            self.parts[label] = FingerprintPart(value)
            self._pending.append((self.parts[label], describe))
        return self._labels[key]

    def _named(self, name: object, value: Any) -> Any:
        return SECRET if self._policy is Policy.RESUME and is_secret(name, value) else self._value(value)

    def _value(self, value: Any) -> Any:
        kind = type(value)
        if kind in _NUMBERS or kind is bytes:
            return value
        if kind is int:
            return value if -(2**63) <= value < 2**64 else [hex(value)]
        if kind is str:
            return self._text(value)
        if (id(value), WHOLE) in self._changing:
            return ["state"]
        if id(value) not in self._seen:
            self._seen[id(value)] = value, ["cycle"]
            self._seen[id(value)] = value, [digest(self._guarded(self._compound, value))]
        return self._seen[id(value)][1]

    def _guarded(self, describe: Any, value: Any) -> Any:
        try:
            return describe(value)
        except Exception as error:
            if self._in_library:
                raise _Unknown from error
            self._part.unknown.append(type(value).__name__)
            return [type(value).__name__]

    def _text(self, text: str) -> str:
        if self._policy is Policy.ITEMS:
            return text
        self._part.texts.append(text)
        return self._project.relative(without_credentials(text) if self._policy is Policy.RESUME else text)

    def _compound(self, value: Any) -> Any:
        kind = type(value)
        if kind is list or kind is tuple:
            return [kind.__name__, self._each(value)]
        if kind is dict or kind is types.MappingProxyType:
            return self._fields(value, value)
        if issubclass(kind, set | frozenset):
            if len(value) > _MANY and self._policy is Policy.RESUME:
                return self._deferred(set(value), ())
            if set(map(type, value)) in ({str}, {int}):
                return ["set", self._each(sorted(value))]
            return ["set", sorted(digest(self._value(member)) for member in list(value))]
        if issubclass(kind, np.generic) and not value.dtype.hasobject:
            return [str(value.dtype), value.tobytes()]
        if libraries.is_tensor(kind):
            return self._tensor(value)
        if issubclass(kind, os.PathLike):
            return ["path", self._value(os.fspath(value))]
        if issubclass(kind, enum.Enum):
            return [self._class(kind), value.name, self._value(value.value)]
        if issubclass(kind, type):
            return self._class(value)
        if issubclass(kind, types.ModuleType):
            return self._module(value)
        if kind is types.FunctionType:
            return self._function(value)
        if kind is types.MethodType or issubclass(kind, (functools.partial, *_BUILT_IN)):
            return self._bound(value)
        if issubclass(kind, Declaration) and not self._project.has_class(kind):
            return [value.kind, self._fields(value, {name: getattr(value, name) for name in value.options()})]
        return [self._class(kind), self._instance(value)]

    def _each(self, values: Iterable[Any]) -> list[Any]:
        values = list(values)
        if len(values) <= _MANY:
            return [self._value(value) for value in values]
        if self._policy is Policy.RESUME:
            return self._deferred(values, values)
        if self._every_text:
            self._part.texts += _texts_in(values)
        options = {
            "default": self._value,
            "strict_types": self._policy is Policy.CACHE,
            "unicode_errors": "surrogatepass",
        }
        packed = (msgpack.packb(values[at : at + _MANY], **options) for at in range(0, len(values), _MANY))
        return [hashlib.sha256(piece).digest() for piece in packed]

    def _deferred(self, copy: Any, values: Iterable[Any]) -> list[Any]:
        """Describe a large container by its length and types. Its values are digested only if need be."""
        self._part.deferred.append(lambda: Walker(Policy.ITEMS, self._project).add(copy).digest())
        kinds = sorted(set(map(type, values)), key=lambda kind: kind.__name__)
        functions = filter(inspect.isfunction, values) if types.FunctionType in kinds else ()
        return [len(copy), *map(self._class, kinds), *map(self._function, functions)]

    def _fields(self, owner: Any, fields: Mapping[Any, Any]) -> list[Any]:
        """Describe a mapping. Only a cache heeds the keys' order, which is random if they came from a set."""
        fields = dict(fields)
        if len(fields) > _MANY and self._policy is Policy.RESUME:
            return self._deferred(fields, fields.values())
        keys = list(fields)
        if self._policy is not Policy.CACHE and set(map(type, keys)) in ({str}, {int}):
            keys.sort()
        if len(keys) > _MANY:
            return [self._each(keys), self._each(map(fields.get, keys))]
        return [
            [key if type(key) is str else self._value(key), self._named(key, fields[key])]
            for key in keys
            if (id(owner), key) not in self._changing
        ]

    def _tensor(self, tensor: Any) -> list[Any]:
        described: list[Any] = [str(tensor.dtype), list(tensor.shape)]
        if np.ma.isMaskedArray(tensor):
            return [self._tensor(np.ma.getmaskarray(tensor)), self._tensor(np.ma.filled(tensor))]
        if isinstance(tensor, np.ndarray):
            if tensor.dtype.hasobject or tensor.dtype.kind == "T":
                return [described, self._each(tensor.ravel().tolist())]
            if self._policy is Policy.CACHE and (file := libraries.mapped_file(tensor)):
                described.append(os.stat(file).st_mtime_ns)
            if tensor.nbytes < _LARGE_BYTES:
                return [described, libraries.tensor_digest(tensor)]
        elif self._policy is Policy.ITEMS and getattr(tensor, "nbytes", _LARGE_BYTES) < _LARGE_BYTES:
            # The same data has the same digest on the host and on a device.
            return [described, libraries.tensor_digest(tensor)]
        self._part.deferred.append(functools.partial(libraries.tensor_digest, tensor))
        return described

    def _library_name(self, module: object, name: str) -> list[Any]:
        package = str(module).partition(".")[0]
        loaded = sys.modules.get(package) if self._policy is Policy.CACHE else None
        return [package, name, loaded and str(namespace(loaded).get("__version__"))]

    def _module(self, module: types.ModuleType) -> Any:
        variables = namespace(module)
        if not self._project.has_module(module):
            return self._library_name(variables["__name__"], variables["__name__"])
        if self._policy is Policy.ITEMS:
            return variables["__name__"].rpartition(".")[2]
        return self._fields(variables, {name: each for name, each in variables.items() if name[:2] != "__"})

    def _class(self, kind: type) -> Any:
        if not self._project.has_class(kind):
            return self._library_name(kind.__module__, kind.__name__)
        if self._policy is Policy.ITEMS:
            return kind.__name__
        return self._refer(id(kind), kind.__name__, kind, self._members)

    def _members(self, kind: type) -> list[Any]:
        """Describe a class. All its methods count, since a library's base class may call any of them."""
        members = dict(vars(kind))
        methods = [each for member in members.values() for each in functions_of(member)]
        methods = [each for each in methods if self._project.has_file(each.__code__.co_filename)]
        self.uses.methods += methods
        # A library's base class keeps its own records in the class, under private names.
        managed = not all(map(self._project.has_class, kind.__mro__[:-1]))
        used = set().union(*(summarize(each.__code__).names for each in methods))
        constants = {
            name: member
            for name, member in members.items()
            if not name.startswith("_" if managed and name not in used else "__")
            and not (any(functions_of(member)) or hasattr(type(member), "__set__"))
        }
        # A library's function is a setting too, as in `activation = jax.nn.gelu`.
        constants |= {
            name: [each.__code__.co_name for each in functions]
            for name, member in members.items()
            if name[0] != "_" and (functions := [*functions_of(member)]) and functions[-1] not in methods
        }
        constants |= libraries.declared_fields(members)
        bases = [self._class(base) for base in kind.__bases__]
        return [bases, sorted(map(self._own_function, methods)), self._fields(kind, constants)]

    def _function(self, function: types.FunctionType) -> Any:
        if self._policy is Policy.ITEMS:
            return function.__name__
        if self._project.has_file(function.__code__.co_filename):
            self.uses.functions.setdefault(function, _defaults(function))
            return self._own_function(function)
        enclosed = [Slot(cell, None).value() for cell in function.__closure__ or ()]
        if "__wrapped__" in vars(function):
            settings = [
                each for each in enclosed if type(each) in (int, float, bool, tuple, types.FunctionType)
            ]
            enclosed = [vars(function)["__wrapped__"], *settings]
        # A library's closure, such as an optimizer, holds the settings that it was made with.
        name = self._library_name(function.__globals__.get("__name__"), function.__code__.co_name)
        return [name, [self._value(each) for each in enclosed if each is not MISSING]]

    def _own_function(self, function: types.FunctionType) -> str:
        label = function.__code__.co_qualname.rpartition("<locals>.")[2].replace("<lambda>", "lambda")
        return self._refer(id(function), label, function, self._body)

    def _body(self, function: types.FunctionType) -> list[Any]:
        code = summarize(function.__code__)
        self._part.texts += code.texts
        labels = []
        for access in code.accesses:
            found = None if access.assigns else follow(function, access, self._project, {}, self._changing)
            if found and (value := found.slot.value()) is not MISSING and access.name != "__name__":
                names = [access.name, *(step.key for step in access.steps)]
                describe = functools.partial(self._named, names[-1 - len(found.rest)])
                if access.name == "__file__":
                    # Code names its own file to find those beside it.
                    labels.append(self._text(os.path.dirname(os.path.abspath(value))))
                elif any(functions_of(value)) or issubclass(type(value), type | types.ModuleType):
                    labels.append(self._value(value))
                else:
                    labels.append(self._refer(found.slot.id, found.label, value, describe))
        described: list[Any] = [code.digest, labels, self._fields(None, _defaults(function))]
        if "globals" in code.names:
            # Any function or class of the module may be looked up by a name that is only known later.
            variables = dict(function.__globals__)
            described.append(self._fields(None, {k: v for k, v in variables.items() if self._is_own_code(v)}))
        if code.imports:
            imported = functools.partial(self._project.imported, code.imports, function.__code__.co_filename)
            self._part.deferred.append(imported)
            # The program may have set other values in a module than its file has.
            for variables in self._project.loaded(code.imports, function.__globals__.get("__package__")):
                read = {
                    k: v
                    for k, v in dict(variables).items()
                    if k in code.names and type(v) is not types.ModuleType
                }
                described.append(self._fields(variables, read))
        if code.names & {"import_module", "__import__"}:
            self.importers[function.__code__.co_filename] = self._part
        if self._policy is Policy.CACHE and code.names & {"environ", "getenv"}:
            described.append([os.environ.get(text) for text in code.texts if text.isidentifier()])
        return described

    def _is_own_code(self, value: Any) -> bool:
        if issubclass(type(value), type):
            return self._project.has_class(value)
        return any(self._project.has_file(each.__code__.co_filename) for each in functions_of(value))

    def _bound(self, value: Any) -> list[Any]:
        """Describe a bound method, a partial, or a function that is native code."""
        if issubclass(type(value), functools.partial):
            described = [self._value(value.func), self._each(value.args), self._fields(None, value.keywords)]
            self.bind(value.func, value.keywords, value.args)
            return described
        owner = getattr(value, "__self__", None)
        self.uses.called.add(value.__name__)
        if type(value) is types.MethodType:
            described = [self._value(value.__func__), self._value(owner)]
            self.bind(value.__func__, {}, [owner])
            return described
        # `random.random` is a method of a hidden generator, and `seen.append` gives nothing back.
        hidden = libraries.is_generator(type(owner)) or value.__name__ in ("append", "add")
        return [value.__name__, None if hidden else self._value(owner)]

    def bind(self, function: Any, named: Mapping[str, Any], positional: Iterable[Any] = ()) -> None:
        """Record the arguments that `function` is called with, since it may change them."""
        for each in functions_of(function):
            if each in self.uses.functions:
                self.uses.functions[each].update(
                    zip(each.__code__.co_varnames, positional, strict=False), **named
                )

    def _instance(self, value: Any) -> Any:
        kind = type(value)
        if libraries.is_logger(kind) or (not self._in_library and libraries.holds_no_data(value)):
            return None
        own, fields = self._project.has_class(kind), attributes(value)
        if not own and "__wrapped__" in fields:
            # The rules of `jax.custom_vjp` and its like are kept beside the function.
            rules = {name: each for name, each in fields.items() if type(each) is types.FunctionType}
            return self._fields(None, {**rules, "__wrapped__": fields["__wrapped__"]})
        described: list[Any] = []
        if issubclass(kind, dict):
            default = value.default_factory if issubclass(kind, collections.defaultdict) else None
            described = [self._fields(value, value), self._value(default)]
        elif issubclass(kind, list | tuple | collections.deque):
            described = self._each(value)
        elif not (
            dataclasses.is_dataclass(kind) or kind.__name__.endswith("Namespace") or (own and _is_plain(kind))
        ):
            return self._library_object(value)
        if own and self._policy is not Policy.ITEMS:
            self.uses.instances.append(value)
        # Flax numbers its modules in a private attribute.
        managed = dataclasses.is_dataclass(kind) and not all(map(self._project.has_class, kind.__mro__[:-1]))
        fields = {
            name: field
            for name, field in fields.items()
            if type(getattr(kind, name, None)) is not functools.cached_property
            and not (managed and name.startswith("_") and name not in kind.__dataclass_fields__)
        }
        return [described, self._fields(value, fields)]

    def _library_object(self, value: Any) -> Any:
        """Describe an object by what pickling would store. If that fails, it counts as a connection."""
        kind = type(value)
        if libraries.is_generator(kind) and self._policy is not Policy.CACHE:
            return None
        if libraries.package_of(kind) == "pipeline" and not callable(value):
            return None
        if issubclass(kind, io.IOBase) and type(name := getattr(value, "name", None)) is str:
            return self._text(name)
        if issubclass(kind, Iterator) or any("__class__" in vars(base) for base in kind.__mro__[:-1]):
            raise _Unknown
        outer, self._in_library = self._in_library, True
        try:
            if (contents := libraries.contents(value)) is not None:
                return self._each(contents)
            reduce: Any = copyreg.dispatch_table.get(kind)
            reduced = reduce(value) if reduce else value.__reduce_ex__(4)
            if isinstance(reduced, str):
                return reduced
            return [
                self._value(list(each) if issubclass(type(each), Iterator) else each) for each in reduced[1:5]
            ]
        finally:
            self._in_library = outer


def _texts_in(values: Iterable[Any]) -> Iterator[str]:
    for value in values:
        if type(value) is str:
            yield value
        elif type(value) in (dict, list):
            yield from _texts_in(value.values() if type(value) is dict else value)


def _is_plain(kind: type) -> bool:
    """Whether an instance holds nothing but attributes."""
    return not any(type(vars(base).get("__new__")) is types.BuiltinFunctionType for base in kind.__mro__[:-1])


def _defaults(function: types.FunctionType) -> dict[str, Any]:
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    positional = zip(reversed(names), reversed(function.__defaults__ or ()), strict=False)
    return {**dict(positional), **(function.__kwdefaults__ or {})}
