"""The top level of a pipeline's YAML."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence

from pipeline.builder import Pipeline
from pipeline.config.building import Builder
from pipeline.config.forms import SECTIONS, SPARE_PREFIX
from pipeline.config.imports import import_module
from pipeline.config.overrides import overridden
from pipeline.config.parsing import parse_file
from pipeline.config.tree import Scalar, Tree, YamlEntry, YamlList, YamlMapping, is_null, pinpoint, shown
from pipeline.definition.declaration import Where
from pipeline.definition.nodes import Sink
from pipeline.errors import DefinitionError
from pipeline.stages.write import Write


def load(path: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Pipeline:
    """The pipeline that a YAML file declares, after `overrides` such as `"stages.train.args.lr=3e-4"`.

    It imports the modules that the file names, and opens no data. A fault raises `DefinitionError`, with the
    file and line.
    """
    return build(parse_file(path), [overrides] if isinstance(overrides, str) else list(overrides))


def build(tree: Tree, overrides: Sequence[str]) -> Pipeline:
    if not isinstance(tree, YamlMapping):
        raise tree.origin.refuse(f'a pipeline is a mapping with "source" and "stages", not {shown(tree)}')
    builder = Builder(tree.origin.folder)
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


def _import_plugins(builder: Builder, tree: Tree) -> None:
    assert isinstance(tree, YamlMapping)
    for plugin in _listed(tree.entries.get("plugins")):
        if not isinstance(plugin, Scalar):
            raise plugin.origin.refuse(f"plugins lists the names of modules, not {shown(plugin)}")
        import_module(builder.variables.fill(plugin).text, builder.folder, plugin.origin)


def _pipeline(builder: Builder, table: YamlMapping) -> Pipeline:
    own, entries = ["plugins", "sink", *SECTIONS], table.entries
    rest = {
        name: entry
        for name, entry in entries.items()
        if name not in own and not name.startswith(SPARE_PREFIX)
    }
    arguments = builder.options(Pipeline, rest, table.origin, own)
    sinks = [builder.value(sink, Sink) for sink in _listed(entries.get("sink"))]
    stages = arguments.get("stages", [])
    if sinks and isinstance(stages, list):
        arguments["stages"] = [*stages, Write(sinks, where=Where(entries["sink"].key.origin.where))]
    for name, (field, declaration) in SECTIONS.items():
        if name in entries and not is_null(entries[name].value):
            arguments[field] = builder.section(declaration, entries[name].value, entries[name].key.origin)
    return Pipeline(**arguments, variables=builder.variables.used)
