"""A `Schema` holds what a source knows of its fields before reading them, which single values do not show."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np


class Schema(NamedTuple):
    """Which fields can be null, and the time zones of the fields that hold times.

    Each is a tree of dicts that follows the items' structure, but names only the fields that it is about.

    `nullable` has a dtype for each field that is missing from some records; for an array of a fixed shape, a
    dtype with that shape. Such a field is in every batch, and in the same form whether or not the batch has a
    missing cell. `zones` has the time zone of each field of `datetime64`, whose values are in UTC.
    """

    nullable: Any = None
    zones: Any = None

    def zone(self, path: Sequence[Any]) -> str | None:
        """The time zone of the field that these names lead to."""
        found = self.zones
        for name in path:
            found = found.get(name) if isinstance(found, Mapping) else None
        return found if isinstance(found, str) else None

    def map(self, function: Callable[[Mapping[Any, Any]], Any]) -> Schema:
        """The schema for items whose fields `function` has picked or renamed."""
        return Schema(*((function(tree) or None) if isinstance(tree, Mapping) else None for tree in self))

    @classmethod
    def of_fields(cls, fields: Mapping[Any, Schema]) -> Schema:
        """Return the schema for dict items whose fields have the schemas in `fields`, by name."""
        trees = ({name: schema[i] for name, schema in fields.items()} for i in range(len(cls._fields)))
        return cls(
            *({name: part for name, part in tree.items() if part is not None} or None for tree in trees)
        )

    @classmethod
    def union(cls, schemas: Sequence[Schema]) -> Schema:
        """The schema for a stream of items from all of these. Times of several zones are given in UTC."""
        return cls(
            _union([schema.nullable for schema in schemas], np.dtype(np.float64)),
            _union([schema.zones for schema in schemas], "UTC"),
        )


def _union(trees: Sequence[Any], otherwise: Any) -> Any:
    known = [tree for tree in trees if tree is not None]
    branches = [tree for tree in known if isinstance(tree, Mapping)]
    if not branches:
        return otherwise if len(set(known)) > 1 else next(iter(known), None)
    names = {name: None for branch in branches for name in branch}
    return {name: _union([branch.get(name) for branch in branches], otherwise) for name in names}
