"""Works out which of a `write` stage's sinks want each row."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.data import columns
from pipeline.data.batches import Batching
from pipeline.data.chunk import Chunk
from pipeline.data.columns import Data
from pipeline.data.copies import copy_item
from pipeline.data.keys import Keys
from pipeline.data.truth import truth
from pipeline.definition.context import Context
from pipeline.definition.functions import function_name
from pipeline.definition.nodes import Sink
from pipeline.errors import StageError, describe_exception
from pipeline.stages.unbatching import batch_rows, is_one_row, is_table


class SinkRows(NamedTuple):
    """Rows on their way to the sinks. `wanted[row, sink]` says who gets each, or is `None` for everyone."""

    data: Data
    keys: Keys
    wanted: np.ndarray[Any, Any] | None = None

    def for_sink(self, number: int) -> tuple[Data, Keys]:
        if self.wanted is None:
            return self.data, self.keys
        index = np.flatnonzero(self.wanted[:, number])
        if len(index) == len(self.data):
            return self.data, self.keys
        return columns.take(self.data, index), self.keys.take(index)

    @property
    def routed(self) -> int:
        """How many rows go to at least one sink."""
        return len(self.data) if self.wanted is None else int(self.wanted.any(axis=1).sum())


def route(
    chunk: Chunk, sinks: Sequence[Sink], context: Context
) -> tuple[list[SinkRows], int, StageError | None]:
    """The rows of a chunk's first items, how many items those are, and a `where`'s failure on the next."""
    if all(sink.where is None for sink in sinks):
        return [SinkRows(data, keys) for data, keys, _ in _rows(chunk, context.batching)], len(chunk), None
    routed = []
    for data, keys, item in _rows(chunk, context.batching):
        wanted, failure = _ask(sinks, data, keys, context)
        if failure is None:
            routed.append(SinkRows(data, keys, wanted))
        elif item is None:
            before = chunk.slice(0, len(wanted))
            return [SinkRows(before.data, before.keys, wanted)], len(before), failure
        else:
            return routed, item, failure
    return routed, len(chunk), None


def _ask(
    sinks: Sequence[Sink], data: Data, keys: Keys, context: Context
) -> tuple[np.ndarray[Any, Any], StageError | None]:
    """Which sinks want each row, up to the first row for which a `where` fails, and that failure."""
    tests = [sink.where for sink in sinks]
    answers = bytearray()
    failure = None
    context.working_on(lambda: keys[min(len(answers) // len(tests), len(keys) - 1)])
    try:
        for row in columns.rows_of(data):
            for where in tests:
                answers.append(where is None or truth(where(copy_item(row)), "it"))
    except Exception as error:
        done, number = divmod(len(answers), len(tests))
        del answers[done * len(tests) :]
        message = f"where={function_name(tests[number] or bool)} raised {describe_exception(error)}"
        failure = StageError(message, stage=context.name, key=keys[done], where=sinks[number].declared_at)
        failure.__cause__ = error
    return np.frombuffer(answers, bool).reshape(-1, len(tests)), failure


def _rows(chunk: Chunk, batching: Batching | None) -> Iterator[tuple[Data, Keys, int | None]]:
    """The rows of each batch with its index in the chunk, or with `None`, a whole chunk of single rows."""
    kinds = set(map(type, chunk.data)) if isinstance(chunk.data, list) else ()
    if batching is None and not any(map(is_table, kinds)):
        yield chunk.data, chunk.keys, None
        return
    for i, item in enumerate(chunk.rows()):
        if is_one_row(item) if batching else not is_table(type(item)):
            yield [item], chunk.keys.take(range(i, i + 1)), i
            continue
        data, keys = batch_rows(item, chunk.keys[i], batching)
        if len(data):
            yield data, keys, i
