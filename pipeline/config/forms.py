"""How declarations are written in YAML: the key that names a kind, and the forms of an option's value."""

from __future__ import annotations

import collections.abc
import types
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple, Union, get_args, get_origin

from pipeline.config.tree import Scalar, Tree, YamlMapping, is_null, shown
from pipeline.definition.declaration import Declaration
from pipeline.definition.nodes import Checkpointing, Node, Tracing
from pipeline.definition.options import Role
from pipeline.errors import DefinitionError, did_you_mean
from pipeline.registry import BASES, Category, kinds

SECTIONS: dict[str, tuple[str, type[Declaration]]] = {
    "checkpoint": ("checkpointing", Checkpointing),
    "trace": ("tracing", Tracing),
}
"""The top-level keys that hold a mapping of options, each with its field of `Definition` and its class."""

SPARE_PREFIX = "x-"
"""Top-level keys with this prefix are ignored, so that they can hold YAML anchors."""

_EXAMPLES = {"source": "{csv: train.csv}", "stage": "{batch: 64}", "sink": "{jsonl: out.jsonl}"}


class Form(NamedTuple):
    """One of the types that an option's annotation allows.

    Attributes:
        base: A class, `Literal` or `Any`.
        parts: Its type parameters.
        marks: What `Annotated` added to it.
    """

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
        return next((name for name, base in BASES.items() if self.is_a(base)), None)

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


def identify(tree: Tree, category: Category) -> tuple[type[Node], YamlMapping]:
    """The class that `tree` names, and `tree` as a mapping, which a bare kind is not."""
    if isinstance(tree, Scalar) and not is_null(tree):
        tree = YamlMapping({}, tree.origin).with_entry(tree.text, Scalar("", True, tree.origin), tree.origin)
    if not isinstance(tree, YamlMapping) or not tree.entries:
        raise tree.origin.refuse(f"expected a {category}, such as {_EXAMPLES[category]}, not {shown(tree)}")
    for plugins in (False, True):
        known = kinds(category, plugins=plugins)
        found = [name for name in tree.entries if name in known]
        if len(found) > 1:
            advice = '; start each stage with "- "' if category == "stage" else ""
            raise tree.entries[found[1]].key.origin.refuse(
                f'"{found[0]}" and "{found[1]}" are two kinds of {category} in one mapping{advice}'
            )
        if found:
            return known[found[0]], tree
    raise _unknown(tree, category)


def _unknown(mapping: YamlMapping, category: Category) -> DefinitionError:
    from pipeline.sources.file_source import source_for

    known = kinds(category)
    options = {option for kind in known.values() for option in kind.options()}
    name = next((name for name in mapping.entries if name not in options), None)
    if name is None:
        return mapping.origin.refuse(
            f'"{next(iter(mapping.entries))}" is an option, but no key beside it names a kind of {category}, '
            f"as in {_EXAMPLES[category]}"
        )
    hint = did_you_mean(name, known)
    if category == "stage" and name in ("write", *kinds("sink")):
        hint = 'output goes under the top-level key "sink"'
    elif (kind := name.partition(":")[0]) in known:
        hint = f'put a space after "{kind}:"'
    elif category != "stage" and (source := source_for(name)) and source.kind in known:
        hint = f"name the format, as in {{{source.kind}: {name}}}"
    return mapping.entries[name].key.origin.refuse(f'there is no {category} "{name}"; {hint}')
