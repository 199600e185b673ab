"""The types that options are declared with, and the check of a value against its type.

A declaration's annotations are the one description of its options: Python arguments, YAML values and
the JSON Schema are all read from them.
"""

from __future__ import annotations

import collections.abc
import enum
import math
import numbers
import os
import re
import reprlib
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias, Union, get_args, get_origin

from pipeline.errors import did_you_mean


class Role(enum.Enum):
    """What an option means beyond its type. Attach one with `Annotated`.

    Attributes:
        PATH: A path, which in YAML is relative to the file.
        DURATION: Seconds, or text such as "500ms", "30s", "5m" or "2h". It is stored as seconds.
        SOURCE: Anything that a pipeline can read. In YAML it is a source mapping.
        OBJECT: Any Python object. In YAML it is `module:name`.
        TUNING: It leaves the output as it is, so it may change when a run resumes.
        LIMIT: It says when to end, and may grow when a run resumes.
        CHANGEABLE: It may change on a resume that accepts changes. The node's state must suit any value.

    Example:
        from typing import Annotated
        from pipeline.extend import Role, Stage

        class Lookup(Stage, kind="lookup"):
            connections: Annotated[int, Role.TUNING] = 4
    """

    PATH = "a path, which in YAML is relative to the file"
    DURATION = "seconds, or text such as 500ms, 30s, 5m or 2h; stored as seconds"
    SOURCE = "anything that a pipeline can read; in YAML, a source mapping"
    OBJECT = "any Python object; in YAML, module:name"
    TUNING = "leaves the output as it is, so it may change when a run resumes"
    LIMIT = "says when to end, and may grow when a run resumes"
    CHANGEABLE = "alters the output, but a resume that accepts changes may go on with another value"


class AtLeast(NamedTuple):
    """The lowest value of a number."""

    minimum: float


Function: TypeAlias = Callable[..., Any]
Count: TypeAlias = Annotated[int, AtLeast(0)]
Size: TypeAlias = Annotated[int, AtLeast(1)]
OnePath: TypeAlias = Annotated[str | os.PathLike[str], Role.PATH]
Paths: TypeAlias = OnePath | Sequence[OnePath]
Duration: TypeAlias = Annotated[float | str, Role.DURATION]
MaxErrors: TypeAlias = Annotated[Count | Literal["unlimited"], Role.TUNING]
Args: TypeAlias = Mapping[str, Any] | None

DURATION = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(ms|s|sec|m|min|h|d)\s*")
_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_NAMES = {int: "a whole number", float: "a number", str: "text", bool: "true or false", type(None): "null"}


class _Mismatch(Exception):
    pass


def seconds(duration: float | str) -> float:
    """The seconds in a number of seconds, or in text such as `5m`. Raises `ValueError`."""
    match = DURATION.fullmatch(duration) if isinstance(duration, str) else None
    if match:
        duration = float(match[1]) * _SECONDS[match[2]]
    if isinstance(duration, str) or not 0 < duration < math.inf:
        raise ValueError(f"must be a duration above zero, such as 500ms, 30s, 5m or 2h, not {duration!r}")
    return float(duration)


def checked(value: Any, annotation: Any) -> Any:
    """Check `value` against `annotation`, and return its stored form, with containers copied.

    Raises `ValueError` if it is not of that type.
    """
    try:
        return _convert(value, annotation)
    except _Mismatch:
        choices = _choices(annotation)
        hint = did_you_mean(value, choices) if isinstance(value, str) and choices else ""
        hint = f"; {hint}" if hint.endswith("?") else ""
        raise ValueError(f"must be {expectation(annotation)}, not {reprlib.repr(value)}{hint}") from None


def roles(annotation: Any) -> set[Role]:
    """The roles that an annotation carries, at any depth."""
    if isinstance(annotation, Role):
        return {annotation}
    return {role for part in get_args(annotation) for role in roles(part)}


def expectation(annotation: Any) -> str:
    """An annotation in the words of an error message."""
    origin, parts = get_origin(annotation) or annotation, get_args(annotation)
    if origin is Any:
        return "any value"
    if origin is Annotated:
        if Role.PATH in parts[1:]:
            return "a path"
        if Role.DURATION in parts[1:]:
            return "a duration such as 30s"
        bounds = [f" of at least {part.minimum}" for part in parts[1:] if isinstance(part, AtLeast)]
        return expectation(parts[0]) + "".join(bounds)
    if origin in (Union, types.UnionType):
        return " or ".join(expectation(part) for part in parts if part is not type(None))
    if origin is Literal:
        return " or ".join(f'"{part}"' if isinstance(part, str) else repr(part) for part in parts)
    if origin is collections.abc.Callable:
        return "a function"
    if origin is collections.abc.Sequence:
        return f"a list (each {expectation(parts[0])})"
    if origin is tuple:
        return f"a list of {len(parts)} ({', '.join(map(expectation, parts))})"
    if origin is collections.abc.Mapping:
        keys = "" if parts[0] in (str, Any) else f"each key {expectation(parts[0])}, "
        return "a mapping" if parts[1] is Any else f"a mapping ({keys}each value {expectation(parts[1])})"
    return _NAMES.get(origin) or getattr(origin, "described_as", None) or f"a {origin.__name__}"


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return [part for part in get_args(annotation) if isinstance(part, str)]
    return [choice for part in get_args(annotation) for choice in _choices(part)]


def _convert(value: Any, annotation: Any) -> Any:
    origin, parts = get_origin(annotation) or annotation, get_args(annotation)
    if origin is Any:
        return value
    if origin is Annotated:
        value = _convert(value, parts[0])
        if any(isinstance(part, AtLeast) and not value >= part.minimum for part in parts[1:]):
            raise _Mismatch
        if Role.DURATION in parts[1:]:
            return seconds(value)
        return os.fspath(value) if Role.PATH in parts[1:] else value
    if origin in (Union, types.UnionType):
        for part in parts:
            try:
                return _convert(value, part)
            except _Mismatch:
                continue
    elif origin is Literal:
        if any(type(value) is type(part) and value == part for part in parts):
            return value
    elif origin is collections.abc.Sequence or origin is tuple:
        if isinstance(value, Sequence) and not isinstance(value, str | bytes):
            kinds = parts if origin is tuple else parts * len(value)
            if len(kinds) == len(value):
                return tuple(map(_convert, value, kinds))
    elif origin is collections.abc.Mapping:
        if isinstance(value, Mapping):
            return {_convert(key, parts[0]): _convert(item, parts[1]) for key, item in value.items()}
    elif origin is int or origin is float:
        kind: Any = numbers.Integral if origin is int else numbers.Real
        if type(value) is not bool and isinstance(value, kind):
            return origin(value)
    elif isinstance(value, origin):
        return value
    elif isinstance(value, Mapping) and hasattr(origin, "names_several"):  # It is a `Section`.
        holds_mapping = {key: isinstance(each, Mapping | origin) for key, each in value.items()}
        if not origin.names_several(holds_mapping):
            return origin.from_mapping(value)
    raise _Mismatch
