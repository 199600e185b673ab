"""Where the padded tokens of a batch are, after `bucket` or `pack`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from pipeline.data import trees
from pipeline.data.batches import TokenPadding
from pipeline.definition.nodes import Node, Stage
from pipeline.device.numbers import as_numbers

Array = np.ndarray[Any, Any]
Fields = Mapping[str, Any]
_LENGTH = "_length"


class Sequences(NamedTuple):
    """The `fields` whose real tokens are `real`, according to `markers`. Tokens are its last axis."""

    real: Array
    fields: tuple[str, ...]
    markers: tuple[str, ...]

    @property
    def axis(self) -> int:
        return self.real.ndim - 1


def token_padding(nodes: Iterable[Node]) -> TokenPadding | None:
    """How the last of `nodes` that pads sequences does so."""
    found = [node.token_padding() for node in nodes if isinstance(node, Stage)]
    return next((padding for padding in reversed(found) if padding is not None), None)


def marker_name(padding: TokenPadding) -> str:
    return f'"{padding.segments or f"FIELD{_LENGTH}"}"'


def arrays_of(batch: Any) -> dict[str, Any]:
    """The batch's arrays of numbers, by path."""
    return {path: array for path, leaf in trees.leaves(batch) if (array := as_numbers(leaf)) is not None}


def named(fields: Fields, name: str) -> list[str]:
    """The paths that end in `name`, since a function may have nested the batch in another."""
    return [path for path in fields if f".{path}".endswith(f".{name}")]


def find_sequences(fields: Fields, padding: TokenPadding, edited: bool) -> list[Sequences]:
    """One entry for each different set of real tokens, and none if the fields that tell them are gone.

    If the batch has been `edited`, it may hold sequences that the stage did not make.
    """
    if padding.segments is not None:
        masks = {path: np.asarray(fields[path]) != 0 for path in named(fields, padding.segments)}
        return [Sequences(real, shaped_like(fields, real.shape), (path,)) for path, real in masks.items()]
    groups: dict[bytes, Sequences] = {}
    for path, leaf in fields.items():
        lengths = fields.get(path + _LENGTH)
        if lengths is not None and leaf.ndim > lengths.ndim:
            real = np.arange(leaf.shape[lengths.ndim]) < np.asarray(lengths)[..., None]
            _, paths, markers = groups.get(real.tobytes(), (real, (), ()))
            groups[real.tobytes()] = Sequences(real, (*paths, path), (*markers, path + _LENGTH))
    if edited and len(groups) == 1:
        return [group._replace(fields=shaped_like(fields, group.real.shape)) for group in groups.values()]
    return list(groups.values())


def shaped_like(fields: Fields, shape: tuple[int, ...]) -> tuple[str, ...]:
    """The fields that start with `shape`, give or take the token that a shift of inputs and targets drops."""
    axis = len(shape) - 1
    return tuple(
        path
        for path, leaf in fields.items()
        if leaf.ndim > axis and leaf.shape[:axis] == shape[:axis] and abs(leaf.shape[axis] - shape[axis]) <= 1
    )
