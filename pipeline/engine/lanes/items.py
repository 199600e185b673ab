"""Single items leave a host's lanes in turn: the first of each lane, then the second, and so on.

So do the items of a pipeline that writes, batches included. Each lane then writes its own parts, which makes
the files and the sinks' states independent of the number of hosts.
"""

from __future__ import annotations

import collections
import contextlib
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pipeline.data import columns
from pipeline.data.chunk import Chunk, Marks
from pipeline.data.columns import Data
from pipeline.data.keys import Keys, join_keys
from pipeline.definition.context import Context
from pipeline.definition.effects import Output
from pipeline.definition.nodes import Stage
from pipeline.engine.lanes.cursor import LaneCursor, LanePart, host_marks, rounds_to_join, standing_at
from pipeline.stages.write import writing

_SILENT_SECONDS = 0.1


class ItemsInTurn(Chunk):
    """A chunk that knows the `parts` that its items came from."""

    __slots__ = ("parts",)

    def __init__(self, data: Data, keys: Keys, marks: Marks, parts: Sequence[LanePart]) -> None:
        super().__init__(data, keys, marks)
        self.parts = parts

    def with_marks(self, marks: Marks) -> Chunk:
        return ItemsInTurn(self.data, self.keys, marks, self.parts)


def in_turn(cursors: Sequence[LaneCursor], counts: Mapping[int, int], reads_ahead: bool) -> Generator[Chunk]:
    """Yield the lanes' items. The next is always from the lane that has given the fewest.

    `counts` says how many each lane gave in earlier runs.
    """

    def given(cursor: LaneCursor) -> int:
        return counts[cursor.number] + cursor.batches

    while going := [cursor for cursor in cursors if cursor.ready or cursor.failure or not cursor.ended]:
        fewest, *more = sorted(set(map(given, going)))
        due = []
        for cursor in going:
            if given(cursor) == fewest:
                yield from _await_item(cursor, cursors)
                if cursor.ready:
                    due.append(cursor)
                elif cursor.failure is not None:
                    if not due:
                        raise cursor.failure
                    more = [fewest + 1]
                    break
        if due:
            rounds = min([rounds_to_join(due, reads_ahead), *(count - fewest for count in more[:1])])
            yield _joined(cursors, [cursor.take(rounds) for cursor in due], rounds)
    yield standing_at({cursor.number: cursor.furthest() for cursor in cursors})


def _await_item(cursor: LaneCursor, cursors: Sequence[LaneCursor]) -> Iterator[Chunk]:
    """Read until `cursor` has an item or has ended. If that takes long, yield positions to save meanwhile."""
    since = time.perf_counter()
    while not (cursor.ready or cursor.ended):
        if time.perf_counter() > since + _SILENT_SECONDS:
            cursor.place = cursor.furthest()
            yield standing_at({each.number: each.place for each in cursors})
            since = time.perf_counter()
        cursor.pull()


def _joined(cursors: Sequence[LaneCursor], parts: Sequence[LanePart], rounds: int) -> Chunk:
    lanes = len(parts)
    data, keys = interleave(parts, rounds)
    return ItemsInTurn(data, keys, host_marks(cursors, parts, lambda j, i: -(-(i - j) // lanes)), parts)


def interleave(parts: Sequence[LanePart], rounds: int) -> tuple[Data, Keys]:
    """Cut each of the equally long `parts` into `rounds` pieces, and take a piece from each in turn."""
    chunks = [chunk for part in parts for chunk in part.chunks]
    data, keys = [chunk.data for chunk in chunks], join_keys([chunk.keys for chunk in chunks])
    if rounds == 1 or len(parts) == 1:
        return columns.join(data), keys
    numbers = np.arange(len(keys))
    places = numbers.reshape(rounds, len(parts), -1).swapaxes(0, 1).ravel()
    order = numbers.reshape(len(parts), rounds, -1).swapaxes(0, 1).ravel()
    return columns.scatter(data, places), keys.take(order)


class LaneOutputs(Output):
    """The `write` stage of a run with lanes: it gives each lane's items to that lane's own writers."""

    def __init__(self, stage: Stage, context: Context, outputs: Mapping[int, Output]) -> None:
        super().__init__(stage, context)
        self._outputs = outputs

    def open(self, state: Any) -> None:
        for lane, output in self._outputs.items():
            output.open(state and state[lane])
            self.part_every = output.part_every
        self._count()

    def run(self, chunks: Iterator[Chunk], state: Any) -> Generator[Chunk]:
        with writing(self, chunks) as chunks:
            for chunk in chunks:
                if isinstance(chunk, ItemsInTurn):
                    self.sound = False
                    for part in chunk.parts:
                        for own in part.chunks:
                            collections.deque(self._outputs[part.lane].write(own), 0)
                    self._count()
                    self.sound = True
                yield chunk

    def end(self, failure: Exception | None) -> None:
        sound, self.sound = self.sound, False
        for output in self._outputs.values():
            output.end(failure)
        self.sound = sound and all(output.sound for output in self._outputs.values())

    @property
    def due(self) -> bool:
        return any(output.due for output in self._outputs.values())

    def _count(self) -> None:
        self.written = sum(output.written for output in self._outputs.values())
        self.unrouted = sum(output.unrouted for output in self._outputs.values())

    def prepare(self, final: bool) -> Any:
        self.sound = False
        states = {lane: output.prepare(final) for lane, output in self._outputs.items()}
        self.sound = True
        return states

    def commit(self) -> None:
        for output in self._outputs.values():
            output.commit()

    def close(self, resumable: bool) -> None:
        with contextlib.ExitStack() as closing:
            for output in self._outputs.values():
                closing.callback(output.close, resumable)
