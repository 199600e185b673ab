"""`mix(by=...)` picks pipelines so that the lengths of their items add up in proportion to the weights.

It is weighted fair queueing. A pipeline's next item is due at its total length so far, divided by its weight,
and the item that is due first goes next. So a pick depends only on items that were taken, and a resume needs
no others to repeat it.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.data import columns, randomness
from pipeline.data.chunk import Chunk
from pipeline.data.columns import Columns, Data
from pipeline.data.keys import hash_with
from pipeline.errors import DataError, did_you_mean
from pipeline.sources.combining.interleaving import Cursor, Picks, ReadyPicks

TOKENS = "tokens"
_MEASURED_ITEMS = 8192

Clocks = Mapping[str, Sequence[Any]]
"""By pipeline: how many items it has given, their total length, and the length at which the next is due."""


def lengths_of(data: Data, field: str) -> Picks:
    """The length of `field` in each item, up to the first that has none."""
    values: Any
    if isinstance(data, Columns):
        values = data.tree.get(field) if type(data.tree) is dict else None
        if type(values) is np.ndarray and values.ndim > 1:
            return np.full(len(data), values.shape[1])
        values = values if type(values) is np.ndarray and values.dtype.kind == "O" else None
    else:
        values = map(operator.itemgetter(field), data)
    try:
        return np.fromiter(map(len, values), np.int64, len(data))
    except (TypeError, LookupError):
        lengths = [_length(item, field) for item in columns.rows_of(data)]
        return np.array(lengths[: [*lengths, None].index(None)], np.int64)


def _length(item: Any, field: str) -> int | None:
    try:
        if isinstance(item, Mapping):
            return len(item[field])
        # As in `pack`, an item that is itself a sequence stands for its tokens.
        return len(item) if field == TOKENS and isinstance(item, list | np.ndarray) else None
    except (TypeError, LookupError):
        return None


def _without_length(chunk: Chunk, field: str) -> DataError:
    (item,) = chunk.slice(0, 1).rows()
    if not isinstance(item, Mapping):
        fault = f"the item is no dict, but {type(item).__name__}"
    elif field not in item:
        fault = f"the item has no such field; {did_you_mean(field, map(str, item))}"
    else:
        fault = f"it is {type(item[field]).__name__}, which has no length"
    return DataError(f'the weights count the length of "{field}", but {fault}', key=chunk.keys[0])


class _Clock(NamedTuple):
    """One pipeline's clock. Element `i` of each array holds once it has given `i` more items."""

    items: int
    totals: Picks
    dues: Picks

    def after(self, count: int) -> _Clock:
        return _Clock(self.items + count, self.totals[count:], self.dues[count:])

    def with_items(self, lengths: Picks, salt: np.uint64) -> _Clock:
        """This clock, which has no items left, with items of these `lengths`."""
        # If an empty item cost nothing, an endless pipeline of them would keep the others waiting for ever.
        lengths = np.maximum(lengths, 1)
        totals = np.append(self.totals, lengths).cumsum()
        # The next is due at a random point of the last. Otherwise, with items of one length, all lanes would
        # pick the same pipeline for a batch.
        points = (hash_with(salt, range(self.items, self.items + len(lengths))) >> 11) / 2.0**53
        return _Clock(self.items, totals, np.append(self.dues, totals[:-1] + points * lengths))


class LengthPicker:
    """Picks among the pipelines with these `weights`, which are above 0. `labels` names all the `cursors`.

    `pull` makes an item of a cursor ready, and returns false if there is none.
    """

    def __init__(
        self,
        field: str,
        weights: Mapping[str, float],
        labels: Sequence[str],
        cursors: Sequence[Cursor],
        pull: Callable[[int], bool],
    ) -> None:
        self._field = field
        self._labels = labels
        self._cursors = cursors
        self._pull = pull
        self._weights = {labels.index(label): weight for label, weight in weights.items()}

    def turns(self, stored: Clocks, salt: Sequence[Any], until_first: bool) -> Generator[ReadyPicks]:
        """Yield picks until the epoch is over, starting from the `stored` clocks."""
        clocks, salts = {}, {}
        for index in self._weights:
            items, total, due = stored.get(self._labels[index], (0, 0, 0.0))
            clocks[index] = _Clock(items, np.array([total]), np.array([due]))
            salts[index] = np.frombuffer(randomness.stable(*salt, self._labels[index]).bytes(8), "<u8")[0]
        while going := [index for index in clocks if not self._cursors[index].ended]:
            index = min(going, key=lambda index: clocks[index].dues[0] / self._weights[index])
            if len(clocks[index].dues) == 1:
                if not self._pull(index):
                    if until_first:
                        return
                    continue
                clocks[index] = clocks[index].with_items(self._measure(index), salts[index])
            picks = self._ready_picks({index: clocks[index] for index in going})
            yield ReadyPicks(picks, functools.partial(_state, stored, self._labels, clocks, picks))
            counts = np.bincount(picks, minlength=len(self._labels)).tolist()
            clocks = {index: clock.after(counts[index]) for index, clock in clocks.items()}

    def _measure(self, index: int) -> Picks:
        ready = self._cursors[index].ready.slice(0, _MEASURED_ITEMS)
        if not len(lengths := lengths_of(ready.data, self._field)):
            raise _without_length(ready, self._field)
        return lengths

    def _ready_picks(self, clocks: Mapping[int, _Clock]) -> Picks:
        """The picks before the first whose item has not been measured."""
        times = [clock.dues / self._weights[index] for index, clock in clocks.items()]
        first = int(np.argmin([each[-1] for each in times]))
        # Of items that are due at the same time, that of the earlier pipeline goes first.
        counts = [
            int(each[:-1].searchsorted(times[first][-1], "right" if at <= first else "left"))
            for at, each in enumerate(times)
        ]
        due = np.concatenate([each[:count] for each, count in zip(times, counts, strict=True)])
        return np.repeat(list(clocks), counts)[due.argsort(kind="stable")]


def _state(
    stored: Clocks, labels: Sequence[str], clocks: Mapping[int, _Clock], picks: Picks, i: int
) -> dict[str, Any]:
    counts = np.bincount(picks[:i], minlength=len(labels)).tolist()
    moved = {labels[index]: clock.after(counts[index]) for index, clock in clocks.items()}
    now = {label: [each.items, int(each.totals[0]), float(each.dues[0])] for label, each in moved.items()}
    return {"clocks": {**stored, **now}}


def rewound(clocks: Clocks, weights: Mapping[str, float]) -> Clocks:
    """The clocks for new weights. Each keeps only its lead over the others under the old `weights`."""
    running = {label: clocks.get(label, (0, 0, 0.0)) for label in weights}
    now = min((due / weights[label] for label, (_, _, due) in running.items()), default=0.0)
    result = dict(clocks)
    for label, (items, total, due) in running.items():
        passed = int(now * weights[label])
        result[label] = [items, total - passed, due - passed]
    return result
