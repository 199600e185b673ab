"""A YAML document as immutable values that know where they were written."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from pipeline.definition.declaration import Where
from pipeline.errors import DefinitionError


class Origin(NamedTuple):
    """`where` is for messages. Relative paths start from `folder`."""

    where: str
    folder: str

    def refuse(self, message: str) -> DefinitionError:
        return DefinitionError(message, where=self.where)


class Scalar(NamedTuple):
    """Text as it was written. Only a `plain` one, without quotes, can be a number, a boolean or null."""

    text: str
    plain: bool
    origin: Origin


class YamlList(NamedTuple):
    items: tuple[Tree, ...]
    origin: Origin


class YamlEntry(NamedTuple):
    key: Scalar
    value: Tree


class YamlMapping(NamedTuple):
    entries: Mapping[str, YamlEntry]
    origin: Origin

    def with_entry(self, name: str, value: Tree, origin: Origin) -> YamlMapping:
        return self._replace(entries={**self.entries, name: YamlEntry(Scalar(name, True, origin), value)})


Tree: TypeAlias = Scalar | YamlList | YamlMapping


def is_blank(tree: Tree) -> bool:
    """Whether nothing was written after the key."""
    return isinstance(tree, Scalar) and tree.plain and not tree.text


def is_null(tree: Tree) -> bool:
    return isinstance(tree, Scalar) and tree.plain and tree.text in ("", "~", "null", "Null", "NULL")


def shown(tree: Tree) -> str:
    """A value in the words of an error message."""
    if isinstance(tree, Scalar):
        return "nothing" if is_blank(tree) else f'"{tree.text:.60}"'
    return "a list" if isinstance(tree, YamlList) else "a mapping"


def pinpoint(error: DefinitionError) -> None:
    """Move `error` from its declaration's line to that of the option at fault."""
    if isinstance(error.where, Where) and error.option is not None:
        error.where = error.where.options.get(error.option, error.where)
