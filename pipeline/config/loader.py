"""`load`: builds a pipeline from its YAML, guided only by the annotations of each declaration's options."""

from __future__ import annotations

import dataclasses
import glob
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeVar

from pipeline.builder import Pipeline
from pipeline.config.forms import SECTIONS, SPARE_PREFIX, Form, first_option, forms, identify
from pipeline.config.imports import import_module, import_object
from pipeline.config.overrides import overridden
from pipeline.config.parsing import parse_file
from pipeline.config.tree import (
    Origin,
    Scalar,
    Tree,
    Variables,
    YamlEntry,
    YamlList,
    YamlMapping,
    is_blank,
    is_null,
    meaning,
    pinpoint,
    shown,
)
from pipeline.definition.declaration import Declaration, Section, Where
from pipeline.definition.nodes import Definition, Node, Sink
from pipeline.definition.options import Role
from pipeline.errors import DefinitionError, did_you_mean
from pipeline.registry import Category, kinds
from pipeline.stages.write import Write

D = TypeVar("D", bound=Declaration)
_URL = re.compile(r"[A-Za-z][\w+.:-]+://")


def load(path: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Pipeline:
    """Build the pipeline that a YAML file declares.

    It imports the modules that the file names, and opens no data. A mistake in the file raises
    `DefinitionError`, with its line.

    Args:
        path: The YAML file. Paths and modules in it are looked for beside it.
        overrides: Changes to make first, each written `KEY=VALUE` as on the command line.

    Example:
        import pipeline

        pipeline.load("pipeline.yaml", ["epochs=3", "stages.train.args.lr=3e-4"]).run_sync()
    """
    return build(parse_file(path), [overrides] if isinstance(overrides, str) else list(overrides))


def build(tree: Tree, overrides: Sequence[str]) -> Pipeline:
    """The pipeline that a parsed document declares, after `overrides`."""
    if not isinstance(tree, YamlMapping):
        raise tree.origin.refuse(f'a pipeline is a mapping with "source" and "stages", not {shown(tree)}')
    builder = _Builder(tree.origin.folder)
    try:
        # Plugins come first, since the other overrides may address their stages.
        early = [override for override in overrides if override.startswith("plugins")]
        for override in early:
            tree = overridden(tree, override)
        _import_plugins(builder, tree)
        for override in overrides:
            tree = tree if override in early else overridden(tree, override)
        assert isinstance(tree, YamlMapping)
        return _pipeline(builder, tree)
    except DefinitionError as error:
        pinpoint(error)
        raise


def _listed(entry: YamlEntry | None) -> Sequence[Tree]:
    if entry is None or is_null(entry.value):
        return []
    return entry.value.items if isinstance(entry.value, YamlList) else [entry.value]


def _import_plugins(builder: _Builder, tree: Tree) -> None:
    assert isinstance(tree, YamlMapping)
    for plugin in _listed(tree.entries.get("plugins")):
        if not isinstance(plugin, Scalar):
            raise plugin.origin.refuse(f"plugins lists the names of modules, not {shown(plugin)}")
        import_module(builder.variables.fill(plugin).text, builder.folder, plugin.origin)


def _pipeline(builder: _Builder, mapping: YamlMapping) -> Pipeline:
    own, entries = ["plugins", "sink", *SECTIONS], mapping.entries
    rest = {
        name: entry
        for name, entry in entries.items()
        if name not in own and not name.startswith(SPARE_PREFIX)
    }
    arguments = builder.options(Pipeline, rest, mapping.origin, own)
    sinks = [builder.value(sink, Sink) for sink in _listed(entries.get("sink"))]
    stages = arguments.get("stages", [])
    if sinks and isinstance(stages, list):
        arguments["stages"] = [*stages, Write(sinks, where=Where(entries["sink"].key.origin.where))]
    for name, (field, declaration) in SECTIONS.items():
        if name in entries and not is_null(entries[name].value):
            arguments[field] = builder.section(declaration, entries[name].value, entries[name].key.origin)
    return Pipeline(**arguments, variables=builder.variables.used)


class _Builder:
    """Turns trees into declarations, and looks for their modules in `folder` first.

    It does not check types: a value of the wrong type is passed on, for its declaration to refuse.
    """

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.variables = Variables()

    def node(self, tree: Tree, category: Category) -> Node:
        """A source, stage or sink. The key that names its kind may hold its first option."""
        filled = self.variables.fill(tree) if isinstance(tree, Scalar) else tree
        declaration, mapping = identify(filled, category)
        kind, first = declaration.kind, first_option(declaration)
        entries = dict(mapping.entries)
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
        """A declaration's arguments and place. `others` are valid keys that the caller has taken."""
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
        arguments: dict[str, Any] = {declaration.place_field: where}
        for name, (key, tree) in entries.items():
            annotation, default, _ = options[name]
            if not is_blank(tree):
                arguments[name] = self.value(tree, annotation, key.origin)
            elif default is dataclasses.MISSING or not any(f.listed or f.mapped for f in forms(annotation)):
                # Taken as null, a forgotten "epochs:" would train for ever.
                raise key.origin.refuse(f"{kind}: {name} has no value; give one, or null if that is meant")
        return arguments

    def value(self, tree: Tree, annotation: Any, origin: Origin | None = None) -> Any:
        """An option's value. Errors in a nested mapping name `origin`, the line of the key above it."""
        choices, origin = forms(annotation), origin or tree.origin
        if is_null(tree) and any(form.base is type(None) for form in choices):
            return None
        for form in choices:
            if form.category is not None:
                return self.node(tree, form.category)
            if form.is_a(Definition):
                return self._pipeline(tree)
            if form.is_a(Declaration) and isinstance(tree, YamlMapping):
                nested = {name: isinstance(each.value, YamlMapping) for name, each in tree.entries.items()}
                if not (form.is_a(Section) and form.base.names_several(nested)):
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
        """A scalar as the option wants it: a number, text, a path or an imported object."""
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
