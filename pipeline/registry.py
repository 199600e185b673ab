"""The kinds of source, stage and sink, by the names that YAML uses."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Iterator, Mapping
from typing import Literal, TypeVar

from pipeline.definition.nodes import Node, Sink, Source, Stage
from pipeline.errors import DefinitionError, describe_exception
from runners.exports import export_lazily

Category = Literal["source", "stage", "sink"]
NodeType = TypeVar("NodeType", bound=type[Node])

BASES: dict[Category, type[Node]] = {"source": Source, "stage": Stage, "sink": Sink}
_PACKAGES = {"source": ["sources"], "stage": ["stages", "device"], "sink": ["sinks"]}
_kinds: dict[Category, dict[str, type[Node]]] = {category: {} for category in BASES}
_places: dict[tuple[Category, str], str] = {}
_built_in: dict[Category, dict[str, str]] = {category: {} for category in BASES}


class _Kinds(Mapping[str, type[Node]]):
    """The kinds of one category. A built-in one is imported only when its class is asked for."""

    def __init__(self, category: Category) -> None:
        for package in _PACKAGES[category]:
            importlib.import_module(f"pipeline.{package}")
        self._registered, self._packages = _kinds[category], _built_in[category]

    def __getitem__(self, kind: str) -> type[Node]:
        if kind not in self._registered:
            getattr(sys.modules[self._packages[kind]], kind)
        return self._registered[kind]

    def __contains__(self, kind: object) -> bool:
        return kind in self._registered or kind in self._packages

    def __iter__(self) -> Iterator[str]:
        return iter({**self._packages, **self._registered})

    def __len__(self) -> int:
        return len({*self._packages, *self._registered})


def provide(category: Category, package: str, places: Mapping[str, str]) -> None:
    """Declare the kinds that one of our packages exports, and their modules, without importing them."""
    export_lazily(package, places)
    _built_in[category].update(dict.fromkeys(places, package))


def register(node: NodeType) -> NodeType:
    """Make your source, stage or sink available in YAML under its kind. Use it as a class decorator.

    In YAML the options are written beside the kind's key, so no option may have the name of a kind.

    Args:
        node: A subclass of `Source`, `Stage` or `Sink` that has a `kind` of its own.

    Example:
        from pipeline import register
        from pipeline.extend import ItemStage

        @register
        class Scale(ItemStage, kind="scale"):
            factor: float

            def function(self):
                return lambda item: item * self.factor
    """
    frame = sys._getframe(1)
    where = f"{frame.f_code.co_filename}:{frame.f_lineno}"
    categories = [name for name, base in BASES.items() if isinstance(node, type) and issubclass(node, base)]
    if not categories or "kind" not in vars(node):
        raise DefinitionError(
            'register takes a class such as `class Mine(Stage, kind="mine")`, from Source, Stage or Sink',
            where=where,
        )
    category, kind = categories[0], node.kind
    known = _kinds[category]
    package = _built_in[category].get(kind)
    if package is None or not node.__module__.startswith(f"{package}."):
        # Someone else's kind must be checked against all of ours.
        list(_Kinds(category).values())
    if kind in known:
        raise DefinitionError(
            f'the {category} "{kind}" is already registered, at {_places[category, kind]}', where=where
        )
    every: list[type[Node]] = [*known.values(), node]
    for other in every:
        for owner, name in ((other, kind), (every[-1], other.kind)):
            if name in owner.__dataclass_fields__:
                raise DefinitionError(
                    f'"{name}" would be both a {category} and an option of the {category} "{owner.kind}"',
                    where=where,
                )
    known[kind] = node
    _places[category, kind] = where
    return node


def kinds(category: Category, *, plugins: bool = False) -> Mapping[str, type[Node]]:
    """The kinds registered so far. With `plugins`, installed packages are first asked for theirs."""
    if plugins:
        _load_plugins()
    return _Kinds(category)


@functools.cache
def _load_plugins() -> None:
    from importlib.metadata import entry_points

    for entry in entry_points(group="pipectl"):
        try:
            entry.load()
        except DefinitionError:
            raise
        except Exception as error:
            message = (
                f'the plugin "{entry.name}" ({entry.value}) cannot be loaded: {describe_exception(error)}'
            )
            raise DefinitionError(message) from error
