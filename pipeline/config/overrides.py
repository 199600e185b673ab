"""Applies a `KEY=VALUE` override to a YAML tree, before anything in the tree is checked."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from pipeline.config.forms import first_option, forms, identify
from pipeline.config.parsing import parse
from pipeline.config.tree import Origin, Scalar, Tree, Variables, YamlList, YamlMapping, is_null
from pipeline.definition.item_stage import ItemStage
from pipeline.errors import DefinitionError, did_you_mean
from pipeline.registry import Category

_CATEGORIES: dict[str, Category] = {"source": "source", "stages": "stage", "sink": "sink"}


def overridden(tree: Tree, override: str) -> Tree:
    """`tree` with one value replaced. An alias of that value elsewhere keeps the old one."""
    key, equals, text = override.partition("=")
    steps = re.sub(r"\[(\d+)\]", r".\1", key.strip()).split(".")
    if not equals or not all(steps):
        raise DefinitionError(f'"{override}" is not an override; write KEY=VALUE, such as epochs=3')
    origin = Origin(f"override {key.strip()}", os.getcwd())
    # The shell has already taken one level of quotes, so "*.csv" and "a #1" arrive bare.
    structured = text.lstrip().startswith(("[", "{", '"', "'"))
    value = parse(text, lambda _: origin) if structured else Scalar(text, True, origin)
    return _Override(value, origin).apply(tree, steps, None)


class _Override:
    def __init__(self, value: Tree, origin: Origin) -> None:
        self._value, self._origin = value, origin
        self._in_args = False

    def apply(self, tree: Tree | None, steps: Sequence[str], category: Category | None) -> Tree:
        """`category` says that `tree` is a source, stage or sink, or a list of them."""
        if not steps:
            return self._value
        if isinstance(tree, YamlList):
            return self._in_list(tree, steps, category)
        if tree is None or is_null(tree):
            if category == "stage":
                raise self._origin.refuse(f'there is no stage "{steps[0]}": the pipeline has none')
            tree = YamlMapping({}, self._origin)
        elif category is not None:
            declaration, tree = identify(tree, category)
            if steps[0] == first_option(declaration) and steps[0] not in tree.entries:
                steps = [declaration.kind, *steps[1:]]
        if not isinstance(tree, YamlMapping):
            raise self._origin.refuse(
                f'the value at {tree.origin.where} is no mapping, so it has no "{steps[0]}"'
            )
        name, entry = steps[0], tree.entries.get(steps[0])
        self._in_args = self._in_args or name == "args"
        value = self.apply(entry and entry.value, steps[1:], None if self._in_args else _CATEGORIES.get(name))
        keeps_place = entry is not None and len(steps) > 1
        return tree.with_entry(name, value, entry.key.origin if entry and keeps_place else self._origin)

    def _in_list(self, tree: YamlList, steps: Sequence[str], category: Category | None) -> YamlList:
        names = _names(tree, category)
        if steps[0] in names:
            at = names.index(steps[0])
        elif steps[0].isdecimal() and int(steps[0]) < len(names):
            at = int(steps[0])
        else:
            raise self._origin.refuse(
                f'there is no {category or "entry"} "{steps[0]}"; {did_you_mean(steps[0], names)}'
            )
        rest = steps[1:]
        if category is not None and not rest and not isinstance(self._value, YamlMapping):
            rest = [identify(tree.items[at], category)[0].kind]
        changed = self.apply(tree.items[at], rest, category)
        return tree._replace(items=(*tree.items[:at], changed, *tree.items[at + 1 :]))


def _names(tree: YamlList, category: Category | None) -> list[str]:
    """The names that the run will give, worked out without importing anything."""
    given = [_text(item, "name") for item in tree.items]
    names: list[str] = []
    for at, (item, name) in enumerate(zip(tree.items, given, strict=True)):
        if name is None:
            name = default = str(at) if category is None else _default_name(item, category)
            repeat = 1
            while name in names or name in given:
                repeat += 1
                name = f"{default}_{repeat}"
        names.append(name)
    return names


def _default_name(tree: Tree, category: Category) -> str:
    declaration, mapping = identify(tree, category)
    first = first_option(declaration)
    if issubclass(declaration, ItemStage) and first and forms(declaration.options()[first][0])[0].imported:
        reference = _text(mapping, declaration.kind) or _text(mapping, first)
        if reference:
            return re.split("[:.]", reference)[-1]
    return declaration.kind


def _text(tree: Tree, key: str) -> str | None:
    value = tree.entries[key].value if isinstance(tree, YamlMapping) and key in tree.entries else None
    return Variables().fill(value).text if isinstance(value, Scalar) and not is_null(value) else None
