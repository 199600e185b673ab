"""From a tree to declarations, guided by nothing but their options' annotations."""

from __future__ import annotations

import dataclasses
import glob
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeVar

from pipeline.builder import Pipeline
from pipeline.config.forms import Form, first_option, forms
from pipeline.config.imports import import_object
from pipeline.config.kinds import identify
from pipeline.config.scalars import Variables, meaning
from pipeline.config.tree import (
    Origin,
    Scalar,
    Tree,
    YamlEntry,
    YamlList,
    YamlMapping,
    is_blank,
    is_null,
    shown,
)
from pipeline.definition.declaration import Declaration, Where
from pipeline.definition.nodes import Definition, Node
from pipeline.definition.options import Role
from pipeline.errors import did_you_mean
from pipeline.registry import Category, kinds

D = TypeVar("D", bound=Declaration)
_URL = re.compile(r"[A-Za-z][\w+.:-]+://")


class Builder:
    """Modules are looked for in `folder` first. A value of the wrong type is left to its declaration."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.variables = Variables()

    def node(self, tree: Tree, category: Category) -> Node:
        filled = self.variables.fill(tree) if isinstance(tree, Scalar) else tree
        declaration, table = identify(filled, category)
        kind, first = declaration.kind, first_option(declaration)
        entries = dict(table.entries)
        key, held = entries.pop(kind)
        given = not is_null(held)
        if isinstance(held, YamlMapping) and not (first and _takes_mapping(declaration, first)):
            if held.entries.keys() & declaration.options().keys():
                holds = f", which holds {first}" if first else ""
                raise key.origin.refuse(
                    f'{kind}: its options go beside the key "{kind}"{holds}, not under it'
                )
            given = bool(held.entries)
        if given:
            if first is None:
                raise key.origin.refuse(f"{kind} takes no argument, but was given {shown(held)}")
            if first in entries:
                raise entries[first].key.origin.refuse(f'{first} is already given, by the key "{kind}"')
            entries = {first: YamlEntry(key, held), **entries}
        return declaration(**self.options(declaration, entries, key.origin))

    def section(self, declaration: type[D], tree: Tree, origin: Origin) -> D:
        if not isinstance(tree, YamlMapping):
            raise origin.refuse(
                f"{declaration.kind} must be a mapping ({', '.join(declaration.options())}), "
                f"not {shown(tree)}"
            )
        return declaration(**self.options(declaration, tree.entries, origin))

    def options(
        self,
        declaration: type[Declaration],
        entries: Mapping[str, YamlEntry],
        origin: Origin,
        others: Iterable[str] = (),
    ) -> dict[str, Any]:
        """A declaration's arguments, with `where`. `others` are valid keys that the caller has taken."""
        kind, options = declaration.kind, declaration.options()
        for name, (key, _) in entries.items():
            if name not in options:
                hint = did_you_mean(name, [*options, *others])
                if issubclass(declaration, Definition) and not hint.endswith("?"):
                    hint = _misplaced(name) or hint
                elif name.partition(":")[0] in options:
                    hint = "put a space after the colon"
                raise key.origin.refuse(f'{kind} has no option "{name}"; {hint}')
        for name, option in options.items():
            if option.default is dataclasses.MISSING and name not in entries:
                held = issubclass(declaration, Node) and name == first_option(declaration)
                raise origin.refuse(f'{kind} needs "{name}"' + (f', as in "{kind}: ..."' if held else ""))
        where = Where(origin.where)
        where.options = {name: key.origin.where for name, (key, _) in entries.items()}
        arguments: dict[str, Any] = {"where": where}
        for name, (key, tree) in entries.items():
            annotation, default, _ = options[name]
            if not is_blank(tree):
                arguments[name] = self.value(tree, annotation, key.origin)
            elif default is dataclasses.MISSING or not any(f.listed or f.mapped for f in forms(annotation)):
                # Taken as null, a forgotten "epochs:" would train for ever.
                raise key.origin.refuse(f"{kind}: {name} has no value; give one, or null if that is meant")
        return arguments

    def value(self, tree: Tree, annotation: Any, origin: Origin | None = None) -> Any:
        """`origin` is that of the key, which a mapping on the lines below it goes by."""
        choices, origin = forms(annotation), origin or tree.origin
        if is_null(tree) and any(form.base is type(None) for form in choices):
            return None
        for form in choices:
            if form.category is not None:
                return self.node(tree, form.category)
            if form.is_a(Definition):
                return self._pipeline(tree)
            if form.is_a(Declaration) and isinstance(tree, YamlMapping):
                return self.section(form.base, tree, origin)
        if isinstance(tree, Scalar):
            return self._scalar(self.variables.fill(tree), choices)
        if isinstance(tree, YamlList):
            parts = next((form.parts for form in choices if form.listed), None) or (Any,)
            fixed = len(parts) == len(tree.items) and ... not in parts
            return [self.value(item, parts[i if fixed else 0]) for i, item in enumerate(tree.items)]
        keys, values = next((form.parts for form in choices if form.mapped), None) or (Any, Any)
        return {
            self._scalar(key, forms(keys)): self.value(item, values, key.origin)
            for key, item in tree.entries.values()
        }

    def _pipeline(self, tree: Tree) -> Pipeline:
        if isinstance(tree, YamlMapping) and tree.entries.keys() & Pipeline.options().keys() - {"name"}:
            return self.section(Pipeline, tree, tree.origin)
        source = self.node(tree, "source")
        return Pipeline(source, where=source.where)

    def _scalar(self, scalar: Scalar, choices: list[Form]) -> Any:
        value, bases = meaning(scalar), [form.base for form in choices]
        if isinstance(value, float) and int in bases and value.is_integer() and "e" in scalar.text.lower():
            return int(value)
        literal = any(form.base is Literal and value in form.parts for form in choices)
        if literal or not isinstance(value, str):
            if literal or str not in bases or {type(value), Any} & {*bases}:
                return value
            if type(value) is int and float in bases:
                return value
        text = scalar.text
        if any(form.imported for form in choices) and (":" in text or str not in bases):
            return import_object(text, self.folder, scalar.origin)
        return _path(text, scalar.origin.folder) if any(Role.PATH in f.marks for f in choices) else text


def _takes_mapping(declaration: type[Declaration], option: str) -> bool:
    return any(form.mapped or form.base is Any for form in forms(declaration.options()[option].annotation))


def _misplaced(name: str) -> str | None:
    if name in kinds("stage"):
        return f'list it under stages, as "- {name}: ..."'
    return f'write it as "source: {{{name}: ...}}"' if name in kinds("source") else None


def _path(path: str, folder: str) -> str:
    if path in ("", "-") or _URL.match(path):
        return path
    path = os.path.expanduser(path).removeprefix("./")
    if glob.has_magic(path) and not os.path.exists(os.path.join(folder, path)):
        folder = glob.escape(folder)
    return os.path.join(folder, path)
