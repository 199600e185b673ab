"""The `zip` source reads pipelines in step, as the columns of one table."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Generator, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any, Literal

import numpy as np

from pipeline.checkpoint.facts import fixed
from pipeline.data import randomness
from pipeline.data.chunk import Block, Chunk, Marks
from pipeline.data.columns import Columns, Data
from pipeline.data.keys import Keys, RowKeys, as_array
from pipeline.data.schema import Schema
from pipeline.definition.context import Context
from pipeline.definition.item_stage import ItemStage
from pipeline.definition.nodes import Definition, Reader
from pipeline.errors import DataError
from pipeline.registry import register
from pipeline.sources.combining.branches import (
    BranchCursor,
    BranchReader,
    Combination,
)
from pipeline.sources.file_source import PathSource
from pipeline.sources.filesystem.file_set import doubtful_order, unpaired_namesakes


@register
class Zip(Combination, kind="zip"):
    """Read several pipelines in step, joining the first item of each, then the second, and so on.

    An item has the key of the first pipeline's record. `shuffle` and `shard` around a zip keep its rows
    together, and where they cannot, the run fails. Anything inside it that would shift one pipeline's rows,
    such as `max_errors` or `ordered=False`, is refused.

    Args:
        fields: A name for each pipeline, which makes an item a dict; or `"merged"`, for one dict of all the
            pipelines' fields. By default an item is a tuple.
        strict: Whether pipelines of unequal lengths are an error. If not, the shortest ends the epoch.

    Example:
        Pipeline(sources.zip([np.eye(3), ["a", "b", "c"]], fields=["x", "label"]))
    """

    _: KW_ONLY
    fields: Sequence[str] | Literal["merged"] | None = None
    strict: bool = True

    def validate(self) -> None:
        super().validate()
        count = len(self.pipelines)
        if isinstance(self.fields, tuple) and not len(self.fields) == len(set(self.fields)) == count:
            raise self.refuse(f"fields must give {count} different names, one for each pipeline", "fields")
        for node in [self, *(node for pipeline in self.pipelines for node in pipeline.nodes())]:
            if getattr(node, "max_errors", 0):
                raise node.refuse(
                    "a record set aside in one pipeline of a zip would shift its rows against the others; "
                    "use max_errors only in stages after the zip",
                    "max_errors",
                )
            if node.follows_timing():
                raise node.refuse("its order depends on timing, so its items cannot be zipped with others")

    def seed_for(self, pipeline: Definition, label: str, context: Context) -> int:
        if pipeline.shuffle or not context.shuffle:
            return super().seed_for(pipeline, "", context)
        return int(randomness.stable(context.seed, self.pipelines[0].seed).randint(2**31))

    def share_at(self, pipeline: Definition) -> int:
        # Sources may shard their records differently, so every shard reads them all and keeps its share.
        # That can come before the last maps, which then run only on the shard's own items.
        at = len(pipeline.stages)
        while at and isinstance(stage := pipeline.stages[at - 1], ItemStage) and stage.action == "map":
            at -= 1
        return at

    def open(self, context: Context) -> Reader:
        return _ZipReader(self, context)


class _ZipReader(BranchReader):
    def __init__(self, source: Zip, context: Context) -> None:
        super().__init__(source, context)
        self._source = source
        if self.batching is not None and self.batching.mask_field is not None:
            raise source.refuse("cannot join padded batches; put batch after the zip")
        if context.order_version > 1:
            self._refuse_doubtful_order()
        self._lengths = [branch.length() for branch in self.branches]
        known = {label: n for label, n in zip(self.labels, self._lengths, strict=True) if n is not None}
        # A pipeline that shuffles itself is not meant to line up with the others.
        self._aligned = [
            i for i, pipeline in enumerate(self.pipelines) if context.shuffle and not pipeline.shuffle
        ]
        if source.strict and len(set(known.values())) > 1:
            lengths = ", ".join(f'"{label}" has {n}' for label, n in known.items())
            where = " in this shard" if context.shard[1] > 1 else ""
            raise source.refuse(
                f"its pipelines differ in length{where}: {lengths}; set strict=False to stop at the shortest"
            )

    def identity(self) -> dict[str, Any]:
        # Another batch size in one pipeline would join its rows with other rows of the rest.
        return fixed(super().identity())

    def _refuse_doubtful_order(self) -> None:
        identities = [
            branch.identity() if any(isinstance(node, PathSource) for node in pipeline.nodes()) else {}
            for pipeline, branch in zip(self.pipelines, self.branches, strict=True)
            if not pipeline.shuffle
        ]
        if pair := doubtful_order(identities):
            raise self._source.refuse(
                f'files are sorted by name, so "{pair[0]}" comes before "{pair[1]}", and may be joined with '
                'the wrong item; give their source sort="number", or sort="name" if that order is meant'
            )
        # Check only the pipelines whose stages are all maps. Another stage may drop the unpaired files.
        whole = [not self._source.share_at(pipeline) for pipeline in self.pipelines if not pipeline.shuffle]
        if pair := unpaired_namesakes(list(itertools.compress(identities, whole))):
            raise self._source.refuse(
                f'"{pair[0]}" would not be joined with "{pair[1]}", because a file is missing or the names '
                'sort differently; give two lists of files in step, or sort="name" if this order is meant'
            )

    def length(self) -> int | None:
        return None if None in self._lengths else min(length or 0 for length in self._lengths)

    def schema(self) -> Schema:
        fields = self._source.fields
        if fields == "merged":
            return super().schema()
        names = range(len(self.branches)) if fields is None else fields
        return Schema.of_fields(dict(zip(names, [branch.schema() for branch in self.branches], strict=True)))

    def blocks(self, epoch: int, state: Any) -> Generator[Block]:
        with contextlib.ExitStack() as cleanup:
            cursors = []
            for index, place in enumerate(state or [None] * len(self.branches)):
                cursors.append(BranchCursor(functools.partial(self.open_branch, index, epoch), place))
                cleanup.callback(cursors[-1].close)
            while all(cursor.pull() for cursor in cursors):
                count = min(len(cursor.ready) for cursor in cursors)
                at = functools.partial(_state, [cursor.ready.marks for cursor in cursors])
                parts = [cursor.take(count) for cursor in cursors]
                self._check_alignment(parts)
                data, error = self._join(parts)
                yield Block(data, parts[0].keys.take(range(len(data))), at)
                if error is not None:
                    raise error
            if self._source.strict:
                self._check_all_ended(cursors)

    def _check_all_ended(self, cursors: Sequence[BranchCursor]) -> None:
        short = next(label for label, cursor in zip(self.labels, cursors, strict=True) if cursor.ended)
        for label, cursor in zip(self.labels, cursors, strict=True):
            if cursor.pull():
                raise DataError(
                    f'pipeline "{short}" has ended, but "{label}" has more items; set strict=False to stop '
                    "at the shortest",
                    key=cursor.ready.keys[0],
                )

    def _check_alignment(self, parts: Sequence[Chunk]) -> None:
        """Check by their keys that shuffled branches chose the same order, since each shuffles by itself."""
        if len(self._aligned) < 2:
            return
        first, *others = (parts[i].keys for i in self._aligned)
        places = _places(first)
        for keys in others:
            for i in np.flatnonzero((_places(keys) != places).any(axis=0))[:1]:
                raise DataError(
                    f"shuffle cannot keep these pipelines' rows together: it would pair {first[i]} with "
                    f"{keys[i]}. They must have as many records, in files split alike, and keep them all; "
                    "otherwise add cache after the zip, or use shuffle_buffer in place of shuffle",
                    key=first[i],
                )

    def _join(self, parts: Sequence[Chunk]) -> tuple[Data, DataError | None]:
        """Join the items up to the first that cannot be joined.

        Returns them, and that item's error or `None`.
        """
        tables = [part.data.tree for part in parts if isinstance(part.data, Columns)]
        rows: list[Any] = []
        try:
            if len(tables) == len(parts):
                return Columns(self._combine(tables), len(parts[0])), None
            items = zip(*[part.rows() for part in parts], strict=True)
            rows.extend(items if self._source.fields is None else map(self._combine, items))
        except DataError as error:
            error.key = parts[0].keys[len(rows)]
            return rows, error
        return rows, None

    def _combine(self, items: Sequence[Any]) -> Any:
        fields = self._source.fields
        if fields is None:
            return tuple(items)
        if fields != "merged":
            return dict(zip(fields, items, strict=True))
        merged: dict[str, Any] = {}
        for label, item in zip(self.labels, items, strict=True):
            if not isinstance(item, Mapping):
                raise DataError(
                    f'the items of pipeline "{label}" are not dicts, so give each a name in fields'
                )
            for name in merged.keys() & item.keys():
                raise DataError(
                    f'pipeline "{label}" repeats the field "{name}"; drop or rename it with select'
                )
            merged.update(item)
        return merged


def _places(keys: Keys) -> np.ndarray[Any, Any]:
    """Return each key's file number and row number, with the smaller of the two first.

    This makes record `n` compare equal whether it is the only row of file `n` or row `n` of the only file.
    """
    if isinstance(keys, RowKeys):
        pairs = np.array([np.full(len(keys), keys.part), as_array(keys.rows)])
    else:
        pairs = np.array([(key.part, key.row) for key in keys]).T
    return np.array([pairs.min(axis=0), pairs.max(axis=0)])


def _state(marks: Sequence[Marks], i: int) -> list[Any]:
    return [mark(i) for mark in marks]
