"""Facts are the options and data that decide a pipeline's output, as flat names and values.

A fact's name joins a node's name and an option's, such as `batch.size`. If its last part starts with `#`, the
fact is compared only when the earlier run stored it too. Names and values are stored in checkpoints, so their
form must not change.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import hashlib
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgpack
import numpy as np

from pipeline.checkpoint.contents import Contents
from pipeline.checkpoint.fingerprint.code import Code
from pipeline.definition.declaration import Declaration
from pipeline.definition.functions import function_name
from pipeline.definition.nodes import Definition
from pipeline.definition.options import Role, roles

Facts = dict[str, Any]
LIMIT = ".limit"
"""Ends the name of a fact that may grow between two runs, such as `epochs.limit`."""

_DIGEST = "digest "
_BUILT_IN = tuple(
    f"pipeline.{package}." for package in ("sources", "stages", "sinks", "device", "serving", "engine")
)
_SIMPLE = (type(None), bool, int, float, str, bytes, os.PathLike, enum.Enum, Declaration)


@dataclasses.dataclass(frozen=True)
class Changeable:
    """The fact of a stage's option with `Role.CHANGEABLE`. Its `value` is `None` at the option's default."""

    value: Any
    stage: str
    option: str


@dataclasses.dataclass(frozen=True)
class Members:
    """The `names` of the pipelines of a source that can go on with some added, removed or in another order.

    The source's reader gives it as its fact `pipelines`. A pipeline's own facts, which start with its name
    and a dot, are then compared only if both runs have that pipeline.
    """

    names: Sequence[str]


def fixed(facts: Mapping[str, Any]) -> Facts:
    """Return a sub-pipeline's `facts` with none left changeable, for a node whose state depends on all."""
    kept: Facts = {}
    for name, value in facts.items():
        if isinstance(value, Members):
            kept[name] = [Definition.kind] * len(value.names)
        elif not isinstance(value, Changeable):
            kept[name] = value
        elif value.value is not None:
            kept[name] = value.value
    return kept


def describe_options(node: Declaration, name: str, may_grow: bool) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of a fact for each option of `node` that affects the output.

    Options at their defaults are left out, so that a later release can add options.
    """
    objects = {} if type(node).__module__.startswith(_BUILT_IN) else {"class": type(node)}
    args: Mapping[str, Any] = {}
    for option, (annotation, default, _) in node.options().items():
        value, marked = getattr(node, option), roles(annotation)
        if option == "init" and value is not None:
            # A resume may give `state` in its place.
            yield f"{name}.init.#code", Code(name, {option: value})
        if option == "name" or marked & {Role.TUNING, Role.PATH, Role.SOURCE}:
            continue
        if Role.LIMIT in marked:
            yield f"{fact_name(name, option)}{LIMIT if may_grow else ''}", value
        elif option == "sinks":
            yield f"{name}.sinks", plain(value)
            for number, sink in enumerate(value, 1):
                yield from describe_options(sink, f"{name}.{number}", may_grow)
        elif option == "args":
            args = value or {}
        elif value is not default and not _is_simple(value):
            objects[option] = value
        elif Role.CHANGEABLE in marked:
            given = None if value is default or plain(value) == plain(default) else plain(value)
            yield fact_name(name, option), Changeable(given, name, option)
        elif value is not default and plain(value) != plain(default):
            yield fact_name(name, option), plain(value)
    if objects or args:
        yield f"{name}.#code", Code(name, objects, args)


def _is_simple(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_simple, value.values() if type(value) is dict else value))
    return issubclass(type(value), _SIMPLE)


def fact_name(owner: str, name: str) -> str:
    """The name of an option's fact. A name with a meaning of its own here, such as `limit`, is quoted."""
    return f'{owner}."{name}"' if name in ("code", "limit") or name.startswith("#") else f"{owner}.{name}"


def as_fact(value: Any) -> Any:
    """Return `plain(value)`, but keep the facts that `Identity` compares in ways of their own."""
    return value if isinstance(value, Code | Contents | Changeable | Members) else plain(value)


def plain(value: Any) -> Any:
    """Convert `value` to msgpack's types. An object that they cannot hold becomes its type's name."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        return str(value)
    if isinstance(value, float) and math.isnan(value):
        return "nan"
    if value is None or isinstance(value, bool | int | float | str | bytes):
        return value
    if isinstance(value, Declaration):
        return value.kind
    if isinstance(value, Mapping):
        return {str(key): plain(value[key]) for key in sorted(value, key=str)}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted((plain(item) for item in value), key=repr)
    if isinstance(value, np.ndarray):
        sample = plain(value.flat[:: value.size // 1024 + 1].tolist())
        return f"{value.dtype}{list(value.shape)} {digest(sample)}"
    if isinstance(value, functools.partial):
        return [function_name(value), plain(value.args), plain(value.keywords)]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return function_name(value) if callable(value) else type(value).__name__


def digest(value: Any) -> str:
    """Return the digest that is stored in place of a long or secret fact. A digest is returned unchanged."""
    if isinstance(value, str) and value.startswith(_DIGEST):
        return value
    return (
        _DIGEST
        + hashlib.blake2b(msgpack.packb(value, unicode_errors="surrogateescape"), digest_size=8).hexdigest()
    )


def is_digest(value: Any) -> bool:
    """Whether a stored fact is a digest of its value, by this module's `digest` or a fingerprint's."""
    return isinstance(value, bytes) or (isinstance(value, str) and value.startswith(_DIGEST))
