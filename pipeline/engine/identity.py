"""What decides a pipeline's output, as flat names and values, and how two such descriptions differ."""

from __future__ import annotations

import dataclasses
import enum
import functools
import hashlib
import math
import os
import types
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import msgpack
import numpy as np

from pipeline.definition.declaration import Declaration
from pipeline.definition.functions import function_name
from pipeline.definition.options import Role, roles
from pipeline.definition.references import innermost, reachable
from pipeline.errors import CheckpointError, PipelineWarning

Identity = dict[str, Any]
CODE, VALUE, SAMPLE, LIMIT = ".code", ".#value", ".#sample", ".limit"
"""Endings of names: of facts whose change is only warned of, and of those that may grow."""

_WARNED = {CODE: "code", VALUE: "value", SAMPLE: "data"}
_DIGEST = "digest "
_TUPLE_DEPTH = 3


def describe_options(node: Declaration, name: str, may_grow: bool) -> Iterator[tuple[str, Any]]:
    """The options that change the output. Defaults are left out, so that a later release can add options."""
    for option, (annotation, default, _) in node.options().items():
        value, marked = getattr(node, option), roles(annotation)
        if option == "init" and value is not None:
            yield from _describe_code(f"{name}.{option}", value)
        if option == "name" or marked & {Role.TUNING, Role.PATH, Role.SOURCE}:
            continue
        if Role.LIMIT in marked:
            yield f"{_fact(name, option)}{LIMIT if may_grow else ''}", value
        elif option == "sinks":
            yield f"{name}.sinks", plain(value)
            for number, sink in enumerate(value, 1):
                yield from describe_options(sink, f"{name}.{number}", may_grow)
        elif option == "args":
            yield from ((_fact(f"{name}.args", key), plain(item)) for key, item in (value or {}).items())
        elif value is not default and plain(value) != plain(default):
            yield _fact(name, option), plain(value)
            if callable(value):
                yield from _describe_code(f"{name}.{option}", value)


def _fact(owner: str, name: str) -> str:
    """An option or argument that is named like one of the endings must not pass for it."""
    return f'{owner}."{name}"' if f".{name}" in (CODE, LIMIT) else f"{owner}.{name}"


def plain(value: Any) -> Any:
    """`value` in msgpack's types. An object that they cannot hold is known by its type alone."""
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
    if isinstance(value, str) and value.startswith(_DIGEST):
        return value
    return (
        _DIGEST
        + hashlib.blake2b(msgpack.packb(value, unicode_errors="surrogateescape"), digest_size=8).hexdigest()
    )


def for_storage(identity: Identity, longest: int, redact: Callable[[str], str]) -> Identity:
    """`identity` with a digest in place of each value that is long, or that came from the environment."""
    shown = {name: repr(value) for name, value in identity.items()}
    return {
        name: value
        if name.endswith(LIMIT) or (len(shown[name]) <= longest and redact(shown[name]) == shown[name])
        else digest(value)
        for name, value in identity.items()
    }


def check_fit(stored: Identity, current: Identity, what: str, advice: str) -> bool:
    """Refuse what another pipeline stored, and warn of edited code or data. Returns whether a limit grew."""
    refused, grew = [], False
    changed: dict[str, list[str]] = {ending: [] for ending in _WARNED}
    for name in {**stored, **current}:
        old, new = stored.get(name), current.get(name)
        if digest(old) == digest(new):
            continue
        if name.endswith(tuple(_WARNED)):
            subject, _, ending = name.rpartition(".")
            changed[f".{ending}"] += [subject] if old and new else []
        elif name.endswith(LIMIT) and old is not None and (new is None or new > old):
            grew = True
        else:
            refused.append(_difference(name.removesuffix(LIMIT), old, new))
    if refused:
        # Other stages bring other options, which need no listing.
        lines = [line for line in refused if line.startswith("stages ")] or refused
        raise CheckpointError(f"{what} belongs to a different pipeline: {'; '.join(lines)}. {advice}")
    for ending, noun in _WARNED.items():
        if names := ", ".join(changed[ending]):
            message = f"the {noun} of {names} has changed since {what} was saved"
            warnings.warn(f"{message}; going on with the new {noun}", PipelineWarning, stacklevel=1)
    return grew


def _difference(name: str, old: Any, new: Any) -> str:
    binary = isinstance(new, list) and any(isinstance(item, bytes) for item in new)
    if binary or (isinstance(old, str) and old.startswith(_DIGEST)):
        return f"{name} has changed"
    if isinstance(old, dict) and isinstance(new, dict):
        old, new = list(old.items()), list(new.items())
    if isinstance(old, list) and isinstance(new, list) and len(repr([old, new])) > 160:
        gone, come = _missing(old, new), _missing(new, old)
        parts = [
            f"{label} {_some(items)}"
            for label, items in (("no longer has", gone), ("now has", come))
            if items
        ]
        return f"{name} {' and '.join(parts) or 'is in another order'}"
    return f"{name} was {_shown(old)} and is now {_shown(new)}"


def _missing(items: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    known = set(map(repr, others))
    return [item for item in items if repr(item) not in known]


def _some(items: Sequence[Any]) -> str:
    return ", ".join(map(_shown, items[:3])) + (f" and {len(items) - 3} more" if len(items) > 3 else "")


def _shown(value: Any) -> str:
    return "not set" if value is None else f"{value!r:.200}"


def _describe_code(name: str, function: Any) -> Iterator[tuple[str, str]]:
    if code := _code_digest(function):
        yield f"{name}{CODE}", code
    functions, values = reachable(function)
    if functions:
        yield f"what {name} uses{CODE}", digest([_code_facts(each.__code__) for each in functions])
    for label, value in values.items():
        if (glimpse := _glimpse(value, _TUPLE_DEPTH)) is not None:
            yield f"{label}{VALUE}", digest(glimpse)


def _glimpse(value: Any, depth: int) -> Any:
    """Enough of a number, a text or a tuple of them to see that it has changed. Other things give `None`."""
    kind = type(value)
    if issubclass(kind, int | float):
        return hex(value) if issubclass(kind, int) else float.hex(value)
    if not issubclass(kind, str | bytes | tuple) or not depth:
        return None
    if issubclass(kind, tuple):
        return [len(value), *(_glimpse(item, depth - 1) for item in value[:: len(value) // 32 + 1])]
    return [len(value), ascii(value[:: len(value) // 65536 + 1])]


def _code_digest(function: Any) -> str | None:
    function = innermost(function)
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    defaults = [getattr(function, name, None) for name in ("__defaults__", "__kwdefaults__")]
    return code and digest([_code_facts(code), plain(defaults)])


def _code_facts(code: types.CodeType) -> list[Any]:
    constants = [
        _code_facts(each) if isinstance(each, types.CodeType) else plain(each) for each in code.co_consts
    ]
    return [code.co_code, code.co_names, constants]
