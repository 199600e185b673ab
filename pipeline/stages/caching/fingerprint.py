"""What a disk cache depends on beyond a pipeline's identity.

An identity is made to let a run resume, so it forgives files that were moved or touched, and samples data in
memory. A cache that is wrongly reused gives wrong data in silence, so this looks further, and errs towards a
rebuild.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import datetime
import enum
import functools
import hashlib
import numbers
import os
import re
import sys
import types
import uuid
from array import ArrayType
from collections.abc import Iterator
from typing import Any

import numpy as np

from pipeline.definition.context import Context
from pipeline.definition.declaration import Declaration
from pipeline.definition.nodes import Definition, Node
from pipeline.definition.options import Role, roles
from pipeline.definition.references import references

_PLAIN = (int, float, str, bytes, type(None), np.generic, np.dtype, range, enum.Enum, os.PathLike)
_SCALARS = (*_PLAIN, numbers.Number, datetime.date, datetime.time, datetime.timedelta, uuid.UUID)
_CONSTANTS = (*_SCALARS, tuple, frozenset, np.ndarray, re.Pattern, functools.partial)
_DEPTH = 12
_HASHED_BYTES = 16 << 20


def fingerprint(pipeline: Definition, context: Context) -> str:
    """A digest of the files' paths and times, the data in memory, and the values that functions refer to."""
    digest = hashlib.sha256()
    for piece in _Walk(context).pieces(pipeline, _DEPTH):
        digest.update(piece if isinstance(piece, bytes) else f"{piece!r}\0".encode(errors="backslashreplace"))
    return digest.hexdigest()


class _Walk:
    def __init__(self, context: Context) -> None:
        self._context = context
        # The objects are kept, so that their ids are not reused.
        self._seen: dict[int, Any] = {}

    def pieces(self, value: Any, depth: int) -> Iterator[Any]:
        if isinstance(value, _SCALARS):
            yield [os.fspath(value) if isinstance(value, os.PathLike) else value]
        elif isinstance(value, Definition):
            for node in (value.source, *value.stages):
                yield from self._node(node)
        elif isinstance(value, np.ndarray) and value.dtype.kind not in "OT":
            yield from self._array(value)
        elif depth:
            yield type(value).__name__
            for part in self._parts(value):
                yield from self.pieces(part, depth - 1)
            yield "end"

    def _node(self, node: Node) -> Iterator[Any]:
        for name, option in node.options().items():
            value = getattr(node, name)
            if value is not option.default and (
                isinstance(value, Definition) or not roles(option.annotation) & {Role.TUNING, Role.PATH}
            ):
                yield from self.pieces((name, value), _DEPTH)
        for file in node.find(self._context) if hasattr(node, "find") else ():
            self._context.check()
            yield file.path if file.filesystem else _stamp(file.path)

    def _array(self, array: np.ndarray[Any, Any]) -> Iterator[Any]:
        yield array.dtype, array.shape
        if isinstance(array, np.memmap) and array.filename and array.mode == "r":
            yield _stamp(array.filename), array.strides, array.flat[:: array.size // 1024 + 1].tobytes()
            return
        rows = np.atleast_1d(array)
        step = max(1, _HASHED_BYTES * len(rows) // (rows.nbytes + 1))
        for start in range(0, len(rows), step):
            self._context.check()
            yield rows[start : start + step].tobytes()

    def _parts(self, value: Any) -> Any:
        package = type(value).__module__.partition(".")[0]
        if isinstance(value, list | tuple):
            return value
        if isinstance(value, set | frozenset):
            return sorted(repr(member) for member in value if isinstance(member, (*_SCALARS, tuple)))
        if isinstance(value, np.ndarray):
            return value.flat
        if isinstance(value, bytearray | memoryview | ArrayType):
            return [np.asarray(value)]
        if isinstance(value, re.Pattern):
            return value.pattern, value.flags
        if isinstance(value, types.CodeType):
            return value.co_code, value.co_names, value.co_consts
        if id(value) in self._seen:
            return ()
        self._seen[id(value)] = value
        if isinstance(value, dict | types.MappingProxyType | collections.UserDict | collections.ChainMap):
            return value.items()
        if isinstance(value, collections.deque | collections.UserList):
            return value
        if isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        if isinstance(value, types.MethodType):
            return value.__func__, value.__self__
        if isinstance(value, types.FunctionType):
            return value.__code__, value.__defaults__, value.__kwdefaults__, *_settings(value)
        if isinstance(value, type | Declaration):
            return [getattr(value, "__qualname__", None)]
        if (contents := _foreign_contents(value, package)) is not None:
            return contents
        if dataclasses.is_dataclass(value) and not hasattr(value, "__dict__"):
            return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
        # Locks, loggers and open files differ from run to run, and say nothing about the output.
        if package in sys.stdlib_module_names and not type(value).__name__.endswith("Namespace"):
            return ()
        methods = [getattr(type(value), name, None) for name in ("__call__", "__getitem__", "__iter__")]
        return *getattr(value, "__dict__", {}).items(), *methods


def _foreign_contents(value: Any, package: str) -> list[Any] | None:
    """What another library's tensor, table or image holds, which its attributes do not show."""
    if package == "pandas" and hasattr(value, "to_numpy"):
        # As one array, a table would round its integers to fit its floats.
        columns = [column for _, column in value.items()] if getattr(value, "ndim", 1) == 2 else [value]
        return [part.to_numpy() for part in (*getattr(value, "axes", ()), *columns)]
    if package == "polars" and hasattr(value, "to_arrow"):
        return [value.to_arrow()]
    if package == "datasets" and hasattr(value, "_fingerprint"):
        # Hugging Face's tables are mapped from files that may be far too large to read through.
        return [value._fingerprint]
    if package == "PIL" and hasattr(value, "getpalette"):
        return [value.mode, value.getpalette(), np.asarray(value)]
    if package in ("jax", "jaxlib") and hasattr(value, "__array__"):
        with contextlib.suppress(TypeError):
            return [np.asarray(value)]
    if any(cls.__module__ == "torch" and cls.__name__ == "Tensor" for cls in type(value).__mro__):
        tensor = value.detach().cpu()
        try:
            return [tensor.numpy()]
        except TypeError:
            return [tensor.to_dense().float().numpy()]
    if package == "pyarrow":
        if hasattr(value, "buffers"):
            stored = [np.frombuffer(buffer, np.uint8) for buffer in value.buffers() if buffer]
            return [str(value.type), value.offset, len(value), getattr(value, "dictionary", None), *stored]
        if hasattr(value, "columns"):
            return [value.column_names, *value.columns]
        return [value.as_py()] if hasattr(value, "as_py") else getattr(value, "chunks", None)
    return None


def _settings(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """The constants that a function reads from around it, and the functions of its module that it calls.

    Lists and dicts are left out: they are more often counters than settings.
    """
    around, enclosed = function.__globals__, function.__code__.co_freevars
    for name, value in references(function):
        near = isinstance(value, types.FunctionType) and (name in enclosed or value.__globals__ is around)
        if near or isinstance(value, _CONSTANTS):
            yield name, value


def _stamp(path: str | os.PathLike[str]) -> tuple[str, int]:
    return os.path.realpath(path), os.stat(path).st_mtime_ns
