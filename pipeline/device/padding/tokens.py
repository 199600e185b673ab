"""Finds the padded tokens of a batch, and decides whether a function keeps them out of a result."""

from __future__ import annotations

import types
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from pipeline.data import trees
from pipeline.data.batches import TokenPadding
from pipeline.definition.nodes import Node, Stage
from pipeline.device.numbers import as_numbers
from pipeline.device.padding.dataflow import Flow

Array = np.ndarray[Any, Any]
FieldArrays = Mapping[str, Any]
_LENGTH = "_length"


class Sequences(NamedTuple):
    """Fields of a batch that have their padding in the same places.

    Attributes:
        real: Which tokens are real. Its last axis runs over the tokens.
        fields: The paths of the fields.
        markers: The paths of the lengths or segment ids that `real` was read from.
        moved: By path, the axis of the tokens in each field that has it later than `real` has.
    """

    real: Array
    fields: tuple[str, ...]
    markers: tuple[str, ...]
    moved: Mapping[str, int] = types.MappingProxyType({})

    @property
    def axis(self) -> int:
        return self.real.ndim - 1

    def axis_in(self, path: str) -> int:
        return self.moved.get(path, self.axis)

    def last_tokens(self, path: str, leaf: Array) -> Any:
        """The last token of each padded row of `leaf`, which is the field at `path`."""
        return leaf.take(-1, axis=self.axis_in(path))[~self.real[..., -1]]


def token_padding(nodes: Iterable[Node]) -> TokenPadding | None:
    """Return the `TokenPadding` of the last stage in `nodes` that pads sequences, or None."""
    found = [node.token_padding() for node in nodes if isinstance(node, Stage)]
    return next((padding for padding in reversed(found) if padding is not None), None)


def marker_name(padding: TokenPadding) -> str:
    """Return the quoted name of the field that marks the real tokens, for use in messages."""
    return f'"{padding.segments or f"FIELD{_LENGTH}"}"'


def arrays_of(batch: Any) -> dict[str, Any]:
    """The batch's arrays of numbers, by path."""
    return {path: array for path, leaf in trees.leaves(batch) if (array := as_numbers(leaf)) is not None}


def paths_named(fields: FieldArrays, name: str) -> list[str]:
    """The paths that end in `name`, since a function may have nested the batch in another."""
    return [path for path in fields if f".{path}".endswith(f".{name}")]


def find_sequences(fields: FieldArrays, padding: TokenPadding, edited: bool) -> list[Sequences]:
    """Group a batch's padded fields by where their padding is.

    Returns an empty list if the batch no longer has its lengths or segment ids.

    If a function has `edited` the batch, it may hold sequences that the padding stage did not make.
    """
    if padding.segments is not None:
        masks = {path: np.asarray(fields[path]) != 0 for path in paths_named(fields, padding.segments)}
        return [Sequences(real, shaped_like(fields, real.shape), (path,)) for path, real in masks.items()]
    groups: dict[bytes, Sequences] = {}
    for path, leaf in fields.items():
        lengths = fields.get(path + _LENGTH)
        if lengths is not None and leaf.ndim > lengths.ndim:
            later = padding.axis_of(path.rpartition(".")[2]) % (leaf.ndim - lengths.ndim)
            real = np.arange(leaf.shape[lengths.ndim + later]) < np.asarray(lengths)[..., None]
            _, paths, markers, moved = groups.get(real.tobytes(), Sequences(real, (), ()))
            moved = {**moved, path: lengths.ndim + later} if later else moved
            groups[real.tobytes()] = Sequences(real, (*paths, path), (*markers, path + _LENGTH), moved)
    if edited and len(groups) == 1:
        (group,) = groups.values()
        alike = dict.fromkeys([*shaped_like(fields, group.real.shape), *group.moved])
        return [group._replace(fields=tuple(alike))]
    return list(groups.values())


def shaped_like(fields: FieldArrays, shape: tuple[int, ...]) -> tuple[str, ...]:
    """Return the paths of the fields whose shape starts with `shape`.

    The number of tokens may differ by one, since shifting inputs against targets drops a token.
    """
    axis = len(shape) - 1
    return tuple(
        path
        for path, leaf in fields.items()
        if leaf.ndim > axis and leaf.shape[:axis] == shape[:axis] and abs(leaf.shape[axis] - shape[axis]) <= 1
    )


class TokenUse:
    """Decides whether a function keeps padded tokens out of one result.

    Args:
        flow: What has gone into the result.
        fields: The batch's arrays.
        groups: Its padded sequences.
        padding: How they were padded.
        edited: Whether a function has changed the batch since. If not, every sequence is in a group.
    """

    def __init__(
        self, flow: Flow, fields: FieldArrays, groups: list[Sequences], padding: TokenPadding, edited: bool
    ) -> None:
        self._flow = flow
        self._padding = padding
        self._read = {path: np.asarray(fields[path]) for path in flow.reads & fields.keys()}
        self._groups: list[Sequences | None] = [*groups] or [None]
        self._arrays = {path for path, leaf in self._read.items() if leaf.ndim > 1}
        grouped = {path for group in groups for path in group.fields}
        self._others = self._arrays - grouped if edited else set()
        self.settled = True
        """False if `fault` could not decide from this batch, so that later ones must be checked too."""

    def fault(self, name: str) -> str | None:
        """Return a message with a remedy if the function `name` counts padded tokens, and else None."""
        unmasked = []
        for group in self._groups:
            sequences = self._arrays & {*group.fields} - {*group.markers} if group else self._arrays
            if self._masked(group, sequences):
                continue
            if group.real.all() if group else self._padding.last_row_only:
                if self._padding.segments or self._affected(group, sequences, alone=True):
                    self.settled = False
            elif not self._masked_by_values(group, sequences):
                unmasked.append((group, sequences))
        for group, sequences in unmasked:
            if affected := self._affected(group, sequences, alone=len(unmasked) == len(self._groups)):
                return self._describe(name, min(affected), group)
        return None

    def _masked(self, group: Sequences | None, sequences: set[str]) -> bool:
        """Whether the jaxpr alone shows that `sequences` are masked."""
        flow = self._flow
        masks = (
            flow.masks | flow.weights | {p for p in flow.placed & self._arrays if self._read[p].dtype == bool}
        )
        masks |= {test.field for test in flow.tests if not group or test.field not in sequences}
        return bool(masks & (sequences | self._others) or (group and flow.placed.intersection(group.markers)))

    def _masked_by_values(self, group: Sequences | None, sequences: set[str]) -> bool:
        """Whether this batch's values mask `sequences`: negative labels, a pad value, or lengths."""
        flow = self._flow
        read = self._read
        # Labels such as -100 match no class, but as an index they count from the end.
        labels = (read[path] for path in (sequences | self._others) - flow.indices)
        if any(leaf.dtype.kind == "i" and leaf.min(initial=0) < 0 for leaf in labels):
            return True
        if group is None:
            return False
        if any(
            t.field in sequences and t.singles_out(group.last_tokens(t.field, read[t.field]))
            for t in flow.tests
        ):
            return True
        lengths = group.real.sum(axis=-1)
        return any(np.array_equal(read[path], lengths) for path in flow.placed & read.keys())

    def _affected(self, group: Sequences | None, sequences: set[str], *, alone: bool) -> set[str]:
        """Return those of the unmasked `sequences` whose padding changes the result.

        Means are considered only if `alone` is true, since otherwise they may be over another group's tokens.
        """
        flow = self._flow
        scored = sequences & flow.targets
        if not scored and group and alone and not flow.paired:
            rows = group.real[..., 0].size
            length = group.real.shape[-1]
            over_tokens = {each for n in (length, length - 1) if n > 1 for each in ((0, rows * n), (1, n))}
            scored = sequences & {path for path, axes, count in flow.means if (axes, count) in over_tokens}
        # Without packing, a padded row is still one example, so only a per-token score counts its padding.
        if scored or self._padding.segments is None or flow.paired:
            return scored
        filled = [path for path in sequences if group and group.last_tokens(path, self._read[path]).any()]
        return sequences & flow.counted.union(filled)

    def _describe(self, name: str, path: str, group: Sequences | None) -> str:
        marker = marker_name(self._padding)
        if group:
            marker = f'"{min(group.markers, key=lambda each: not each.startswith(path))}"'
        fault = f"{name} does not use {marker}" if group else f"the batches have lost {marker}"
        if self._flow.paired:
            fault += " in the loss, and a mask for attention is not enough"
        real = (
            f"batch[{marker}] > 0"
            if self._padding.segments
            else f"jnp.arange(length) < batch[{marker}][:, None]"
        )
        return f"{trees.field_name(path)} is padded, but {fault}. Weight each token's loss by {real}"
