"""`TokenMasker`: leaves padded tokens out of what `evaluate` averages."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from pipeline.data import trees
from pipeline.data.batches import Batching, TokenPadding
from pipeline.device.padding.dataflow import Flow
from pipeline.device.padding.tokens import (
    Array,
    Sequences,
    TokenUse,
    arrays_of,
    find_sequences,
    marker_name,
    shaped_like,
)
from pipeline.device.state import dotted
from pipeline.device.transfer import DeviceBatch, Shapes
from pipeline.errors import DefinitionError

_OutputShapes = Mapping[str, tuple[int, ...]]


class TokenMasker:
    """Masks the padded tokens in a function's outputs.

    It finds which axes of an output run over tokens by tracing the function again for shorter sequences.

    Args:
        padding: How the sequences were padded, if they were.
        batching: How the batches were made.
        shapes_for: Gives the shapes of the outputs for a batch.
        flows_for: Gives the `Flow` of each output for a batch.
        refuse: Makes the error about an output whose padding cannot be left out.
    """

    def __init__(
        self,
        padding: TokenPadding | None,
        batching: Batching | None,
        shapes_for: Callable[[Any], _OutputShapes],
        flows_for: Callable[[Any], Mapping[str, Flow]],
        refuse: Callable[[str], DefinitionError],
    ) -> None:
        batching = batching or Batching()
        # The padded rows of a batch within a batch lie along the second axis, just as tokens do.
        inner = TokenPadding(batching.inner_mask) if batching.inner_mask else None
        self._paddings = [each for each in (inner, padding) if each is not None]
        self._edited = batching.edited
        self._shapes_for = shapes_for
        self._flows_for = flows_for
        self._refuse = refuse
        self._flows: dict[Shapes, Mapping[str, Flow]] = {}
        self._shorter: dict[tuple[Shapes, tuple[str, ...], int], _OutputShapes | None] = {}

    def masked(self, outputs: Any, batch: DeviceBatch, inputs: Any) -> Any:
        """Return `outputs` with their padded tokens masked. `inputs` are the matching rows of `batch`."""
        if not self._paddings:
            return outputs
        fields = arrays_of(inputs)
        found = [(padding, find_sequences(fields, padding, self._edited)) for padding in self._paddings]
        masked = []
        for path, values in trees.leaves(outputs):
            real = np.ones((1,) * values.ndim, bool)
            for padding, groups in found:
                if not groups:
                    self._refuse_if_per_token(path, values, batch, fields, padding)
                if not (axes := self._token_axes(path, values, batch, groups)):
                    if batch.shapes not in self._flows:
                        self._flows[batch.shapes] = self._flows_for(batch.arrays)
                    flow = self._flows[batch.shapes].get(path, Flow())
                    if fault := TokenUse(flow, fields, groups, padding, self._edited).fault("it"):
                        raise self._refuse(
                            f'"{path}" counts padding: {fault}, or return a value for each token'
                        )
                for group, axis in axes:
                    real = real & self._along(path, values, group.real, axis)
            padded = ~np.broadcast_to(real, values.shape)
            masked.append(np.ma.masked_array(values.astype(np.float64), padded) if padded.any() else values)
        left = iter(masked)
        return trees.map_leaves(lambda _: next(left), outputs)

    def _cannot_average(self, reason: str) -> DefinitionError:
        return self._refuse(
            f"{reason}, so its padding cannot be left out of the average. Mask the padding in the function, "
            "and return one value for each row"
        )

    def _token_axes(
        self, path: str, values: Array, batch: DeviceBatch, groups: list[Sequences]
    ) -> list[tuple[Sequences, int]]:
        """Find the axes of an output that run over tokens. Each is paired with its group of sequences."""
        found: list[tuple[Sequences, int]] = []
        unknown: list[tuple[Sequences, int]] = []
        for group in groups:
            axes = range(group.axis, values.ndim)
            if not group.axis:  # The rows are not in batches.
                found.append((group, 0))
            elif axes and (shorter := self._shortened(batch, group)) is not None:
                found += [(group, axis) for axis in axes if shorter[path][axis] != values.shape[axis]]
            else:  # The function is written for one length, so only the sizes can tell.
                alike = [axis for axis in axes if group.real.shape[-1] - values.shape[axis] in (0, 1)]
                unknown += [(group, axis) for axis in alike[:1]]
        settled = {axis for _, axis in found}
        found += [(group, axis) for group, axis in unknown if axis not in settled]
        if len({axis for _, axis in found}) < len(found):
            markers = " or ".join(dict.fromkeys(f'"{group.markers[0]}"' for group, _ in found))
            raise self._cannot_average(
                f'"{path}" has a value for each token, whose real ones may be those of {markers}'
            )
        return found

    def _shortened(self, batch: DeviceBatch, group: Sequences) -> _OutputShapes | None:
        """The outputs' shapes if the sequences of `group` were half as long, or None if that fails."""
        key = batch.shapes, group.fields, group.axis
        if key not in self._shorter:
            cut = group.real.shape[-1] // 2

            def shorten(path: Any, leaf: Any) -> Any:
                shape = list(leaf.shape)
                if dotted(path) in group.fields:
                    shape[group.axis_in(dotted(path))] -= cut
                return jax.ShapeDtypeStruct(tuple(shape), leaf.dtype, sharding=leaf.sharding)

            try:
                self._shorter[key] = self._shapes_for(jax.tree.map_with_path(shorten, batch.arrays))
            except Exception:
                self._shorter[key] = None
        return self._shorter[key]

    def _along(self, path: str, values: Array, real: Array, axis: int) -> Array:
        """Reshape the mask `real` to broadcast against `values`, with its tokens along `axis`."""
        rows = real.shape[:-1]
        length = real.shape[-1]
        size = values.shape[axis]
        if values.shape[: len(rows)] != rows or length - size not in (0, 1):
            raise self._cannot_average(
                f'"{path}" has shape {values.shape}, which does not match the tokens\' {real.shape}'
            )
        if size < length:  # Each token is predicted from the one before.
            real = real[..., 1:] & real[..., :-1]
        return real.reshape(*rows, *[1] * (axis - len(rows)), size, *[1] * (values.ndim - axis - 1))

    def _refuse_if_per_token(
        self, path: str, values: Array, batch: DeviceBatch, fields: Mapping[str, Any], padding: TokenPadding
    ) -> None:
        for shape in {leaf.shape[:2] for leaf in fields.values() if leaf.ndim > 1}:
            group = Sequences(np.ones(shape, bool), shaped_like(fields, shape), ())
            if self._token_axes(path, values, batch, [group]):
                kept = marker_name(padding) + (" and its FIELD" if padding.segments is None else "")
                raise self._cannot_average(
                    f'"{path}" has a value for each token, but the batches need {kept} to tell the real ones'
                )
