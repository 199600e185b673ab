"""Which source, stage or sink a mapping declares."""

from __future__ import annotations

from pipeline.config.tree import Scalar, Tree, YamlMapping, is_null, shown
from pipeline.definition.nodes import Node
from pipeline.errors import DefinitionError, did_you_mean
from pipeline.registry import Category, kinds

_EXAMPLES = {"source": "{csv: train.csv}", "stage": "{batch: 64}", "sink": "{jsonl: out.jsonl}"}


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


def _unknown(table: YamlMapping, category: Category) -> DefinitionError:
    from pipeline.sources.file_source import source_for

    known = kinds(category)
    options = {option for kind in known.values() for option in kind.options()}
    name = next((name for name in table.entries if name not in options), None)
    if name is None:
        return table.origin.refuse(
            f'"{next(iter(table.entries))}" is an option, but no key beside it names a kind of {category}, '
            f"as in {_EXAMPLES[category]}"
        )
    hint = did_you_mean(name, known)
    if category == "stage" and name in ("write", *kinds("sink")):
        hint = 'output goes under the top-level key "sink"'
    elif (kind := name.partition(":")[0]) in known:
        hint = f'put a space after "{kind}:"'
    elif category != "stage" and (source := source_for(name)) and source.kind in known:
        hint = f"name the format, as in {{{source.kind}: {name}}}"
    return table.entries[name].key.origin.refuse(f'there is no {category} "{name}"; {hint}')
