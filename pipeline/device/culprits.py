"""From the rows of a batch that turn the state non-finite to the records that they came from."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from pipeline.data.batches import Batching
from pipeline.data.keys import Key, Keys
from pipeline.definition.context import Context
from pipeline.device.sequences import Sequences, arrays_of, find_sequences, token_padding
from pipeline.device.state import dotted
from pipeline.tracing.rows import batch_size


def records_at_fault(
    rows: Sequence[int], *, batch: Any, key: Key, context: Context, fails: Callable[[Any], bool]
) -> list[str]:
    """Words for the records in `rows` of `batch`. `fails` tries the step on another batch."""
    size, batching, members = batch_size(jax.tree.leaves(batch)), context.batching, key.members
    if members is None or batching is None:
        return [f"row {row} of the item at {key}" for row in rows]
    # A stage after the batching may have added or dropped rows, and then they cannot be matched.
    if size not in (len(members), *_padded_sizes(batching)) or any(row >= len(members) for row in rows):
        return [f"one of {key}"] if rows else []
    padding = token_padding(context.upstream.nodes())
    if padding is None or padding.segments is None:
        records = [str(members[row]) for row in rows]
    else:
        groups = find_sequences(arrays_of(batch), padding, batching.edited)
        records = []
        # A single row has no healthy one to be compared with, but its documents have each other.
        for row in (suspects := rows or [0] * (size == 1)):
            documents = members[row].members or members.take(range(row, row + 1))
            guilty = _guilty(documents, batch, groups[0], row, suspects, fails) if groups else []
            if guilty and (rows or len(guilty) < len(documents)):
                records += [str(documents[i]) for i in guilty]
            elif rows:
                records.append("one of " * (len(documents) > 1) + ", ".join(map(str, documents)))
    doubt = "unless a function has reordered the batch, " if batching.edited else ""
    return [doubt + record for record in records]


def _padded_sizes(batching: Batching) -> tuple[int | None, ...]:
    return (batching.size, *batching.padded_to) if batching.mask_field is not None else ()


def _guilty(
    documents: Keys,
    batch: Any,
    packed: Sequences,
    row: int,
    rows: Sequence[int],
    fails: Callable[[Any], bool],
) -> list[int]:
    """The documents of a packed row that fail the step when each alone, repeated, fills all of `rows`."""
    if packed.axis != 1:
        return []
    segments = np.asarray(arrays_of(batch)[packed.markers[0]])[row]

    def filled_with(places: Any, path: Any, leaf: Any) -> Any:
        if dotted(path) not in packed.fields:
            return leaf
        values = np.array(leaf)
        length = values.shape[1]
        values[list(rows)] = values[row][np.resize(places, length).clip(max=length - 1)]
        return jax.device_put(values, leaf.sharding)

    return [
        i
        for i in range(len(documents))
        if (places := np.flatnonzero(segments == i + 1)).size
        and fails(jax.tree.map_with_path(functools.partial(filled_with, places), batch))
    ]
