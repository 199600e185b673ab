"""The forms that an option's value can take, read from its annotation for the loader and the schema alike."""

from __future__ import annotations

import collections.abc
import types
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple, Union, get_args, get_origin

from pipeline.definition.declaration import Declaration
from pipeline.definition.nodes import Checkpointing, Sink, Source, Stage, Tracing
from pipeline.definition.options import Role
from pipeline.registry import Category

SECTIONS: dict[str, tuple[str, type[Declaration]]] = {
    "checkpoint": ("checkpointing", Checkpointing),
    "trace": ("tracing", Tracing),
}
"""The top-level keys that hold a mapping of options, each with its field of `Definition` and its class."""

SPARE_PREFIX = "x-"
"""Top-level keys that start so are ignored, which makes them a home for anchors."""

_CATEGORIES: dict[Category, type] = {"source": Source, "stage": Stage, "sink": Sink}


class Form(NamedTuple):
    """One member of a union: a class or `Literal` or `Any`, its parameters, and what `Annotated` added."""

    base: Any
    parts: tuple[Any, ...]
    marks: tuple[Any, ...]

    def is_a(self, other: type) -> bool:
        return isinstance(self.base, type) and issubclass(self.base, other)

    @property
    def category(self) -> Category | None:
        """Whether the value is a source, a stage or a sink."""
        if Role.SOURCE in self.marks:
            return "source"
        return next((name for name, base in _CATEGORIES.items() if self.is_a(base)), None)

    @property
    def imported(self) -> bool:
        """Whether it is written as `module:name`."""
        return self.base is collections.abc.Callable or Role.OBJECT in self.marks

    @property
    def listed(self) -> bool:
        return self.base in (collections.abc.Sequence, tuple, list)

    @property
    def mapped(self) -> bool:
        return self.base in (collections.abc.Mapping, dict)


def forms(annotation: Any) -> list[Form]:
    return list(_flatten(annotation, ()))


def _flatten(annotation: Any, marks: tuple[Any, ...]) -> Iterator[Form]:
    origin, parts = get_origin(annotation) or annotation, get_args(annotation)
    if origin is Annotated:
        yield from _flatten(parts[0], (*marks, *parts[1:]))
    elif origin in (Union, types.UnionType):
        for part in parts:
            yield from _flatten(part, marks)
    elif origin is type(None):
        yield Form(origin, (), ())
    else:
        yield Form(origin, parts, marks)


def first_option(declaration: type[Declaration]) -> str | None:
    """The option that the kind's key holds."""
    return next((name for name, option in declaration.options().items() if option.positional), None)
