"""A function after `batch` needs extra care for padding, for rows that fail, and for rows that it moves.

The first two take further calls, on some of the rows. `BatchCall` makes them from coroutines, so that plain
and async functions share its code.
"""

from __future__ import annotations

import contextlib
import itertools
import traceback
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, NamedTuple

import numpy as np

from pipeline.data import batches, trees
from pipeline.data.batches import Batching
from pipeline.data.copies import copy_item
from pipeline.data.keys import Key, Keys
from pipeline.engine.workers.messages import BadRows, StageCall
from pipeline.errors import DataError

Rows = np.ndarray[Any, Any]

_OTHER_ROWS_TRIED = 4
_COMPARED_VALUES = 64
"""To recognise a row by a large field, such as an image, only so many of its values are compared."""


class Outcome(NamedTuple):
    """What a call returned, or what it raised."""

    result: Any = None
    error: Exception | None = None

    def unwrap(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.result


def run_plainly(calls: Coroutine[Any, Any, Outcome]) -> Any:
    """Run a `BatchCall` coroutine on a plain function, and return its result or raise its error.

    No event loop is needed, since the coroutine never suspends.
    """
    try:
        calls.send(None)
    except StopIteration as end:
        outcome = end.value
    return outcome.unwrap()


def fields_of(batch: Any) -> Any:
    """A shallow copy of a batch, which survives a function that removes or replaces the fields."""
    return batch.copy() if type(batch) is dict else batch


class BatchCall:
    """One stage's work on one batch. Make it before the function is called, which may edit the batch.

    `function` calls the stage's function, with its retries, on the batch or on some of its rows.
    """

    def __init__(
        self, call: StageCall, batch: Any, key: Key, function: Callable[[Any], Any], is_async: bool = False
    ) -> None:
        assert call.batching is not None
        self._call, self._batching = call, call.batching
        self._batch, self._key = batch, key
        self._function, self._is_async = function, is_async
        self._rest: Any = None
        self._length = _length(batch, call.batching.edited)
        self._real = self._real_rows()
        self._padded = 0 < len(self._real) < self._length
        self._intact = copy_item(batch) if self.may_call_again else fields_of(batch)

    @property
    def may_call_again(self) -> bool:
        """Whether another call may replace the first one's result, so that a `flat_map` cannot stream."""
        return self._padded or self._call.tolerant

    async def run(self) -> Outcome:
        """Call the function on the batch, and again on some of its rows if that is needed."""
        outcome = await self._try(self._batch)
        if outcome.error is not None:
            return await self.explain(outcome.error)
        return await self._checked(outcome.result)

    async def _try(self, batch: Any) -> Outcome:
        try:
            return Outcome(await self._function(batch) if self._is_async else self._function(batch))
        except Exception as error:
            return Outcome(error=error)

    async def _checked(self, result: Any) -> Outcome:
        return await self._without_padding(result) if self._padded else self._all_real(result)

    async def explain(self, error: Exception) -> Outcome:
        """Search for the rows that made the function fail with `error`. If found, the error is `BadRows`."""
        members = len(self._key.members or ())
        if not members or members != len(self._real) or not _length(self._intact, self._batching.edited):
            return Outcome(error=error)
        bad: dict[int, Exception] = {}
        await self._halve(np.arange(members), error, bad)
        if not bad or await self._fails_on_any(members, bad):
            return Outcome(error=error)
        kept = np.setdiff1d(np.arange(members), list(bad))
        if not len(kept) or len(bad) > self._call.max_errors:
            return Outcome(error=BadRows(bad))
        rest = await self._call_on(kept)
        if rest.error is not None:
            return Outcome(error=BadRows(bad | dict.fromkeys(kept.tolist(), rest.error)))
        return Outcome(error=BadRows(bad, kept, rest.result, self._rest))

    def _real_rows(self) -> Rows:
        mask, everything = self._batching.mask_field, np.arange(self._length)
        if mask is None or not self._length or self._length == len(self._key.members or ()):
            # A mask on a device is not fetched for a batch that is known to be full.
            on_host = isinstance(self._batch, Mapping) and type(self._batch.get(mask)) is np.ndarray
            if not on_host or not self._length:
                return everything
        real = batches.real_rows(self._batch, self._length, self._key, self._batching)
        return everything if real is None or real.shape != everything.shape else np.flatnonzero(real)

    def _rows(self, members: Rows) -> Any:
        taken = _take(self._intact, self._real[members], self._length, self._batching.edited)
        return copy_item(taken)

    async def _halve(self, members: Rows, error: Exception, bad: dict[int, Exception]) -> None:
        """Bisect `members`, on which the function fails, and add to `bad` each that fails by itself."""
        if len(members) == 1:
            bad[int(members[0])] = error
            return
        for half in np.array_split(members, 2):
            if len(bad) > self._call.max_errors:
                return
            failure = (await self._try(self._rows(half))).error
            if failure is not None and _origin(failure) != _origin(error):
                # The function may take one size of batch only, which repeats of these rows can make up.
                failure = (await self._try(self._rows(np.resize(half, self._length)))).error
            if failure is not None:
                await self._halve(half, failure, bad)

    async def _fails_on_any(self, members: int, bad: dict[int, Exception]) -> bool:
        """Whether the function fails the same way on any row, so that the first row is not to blame."""
        if self._call.tolerant or members == 1 or 0 not in bad:
            return False
        for other in np.unique(np.linspace(1, members - 1, _OTHER_ROWS_TRIED).astype(int)):
            failure = (await self._try(self._rows(np.array([other])))).error
            if failure is None or _origin(failure) != _origin(bad[0]):
                return False
        return True

    async def _call_on(self, kept: Rows) -> Outcome:
        """Call the function on the `kept` rows only. A batch with a mask is padded back to its full size."""
        count, mask = len(kept), self._batching.mask_field
        assert self._key.members is not None
        key = Key(self._key.source, self._key.row, members=self._key.members.take(kept))
        filled = np.pad(kept, (0, self._length - count), mode="edge")
        if isinstance(self._intact, Mapping) and mask in self._intact:
            batch = {**self._rows(filled), mask: np.arange(self._length) < count}
            self._rest = self._before_call(batch)
            again = BatchCall(self._call, batch, key, self._function, self._is_async)
            outcome = await self._try(batch)
            return outcome if outcome.error is not None else await again._checked(outcome.result)
        batch = self._rows(kept)
        self._rest = self._before_call(batch)
        outcome = await self._try(batch)
        if outcome.error is not None and self._call.action == "map":
            full = await self._try(self._rows(filled))
            if full.error is None and _repeats_last(full.result, count, self._length):
                return Outcome(_take(full.result, np.arange(count), self._length, True))
        return outcome

    def _before_call(self, batch: Any) -> Any:
        """For a map, a shallow copy of `batch` to compare with the result. For a filter, `batch` itself."""
        return fields_of(batch) if self._call.action == "map" else batch

    async def _without_padding(self, padded: Any) -> Outcome:
        """Check `padded`, the result for a padded batch, against the result for its real rows alone."""
        count, length, name = len(self._real), self._length, self._batching.mask_field
        if self._call.action == "filter":
            real, error = await self._try(self._rows(np.arange(count)))
            return Outcome(real if error is None else padded)
        if self._call.action == "flat_map":
            if padded and all(np.ndim(_mask_in(child, name)) for child in padded):
                return Outcome(padded)
            return await self._try(self._rows(np.arange(count)))
        given, mask = _mask_in(self._batch, name), _mask_in(padded, name)
        moved = mask is not None and not np.array_equal(mask, np.arange(length) < count)
        carried = mask is not None or any(leaf is given is not None for _, leaf in trees.leaves(padded))
        in_place = _repeats_last(padded, count, length, but=given if mask is None else mask)
        if carried and in_place and not moved and self._computes_nothing(padded):
            return Outcome(padded)
        real, error = await self._try(self._rows(np.arange(count)))
        if error is None and moved:
            return Outcome(_padded_like(real, padded, mask, name))
        if error is None:
            # Without a mask, the padding is known only as the rows that have no record.
            traceable = mask is not None or count == len(self._key.members or ())
            joined = _with_padding(real, count, padded, length) if traceable else None
            return self._all_real(real) if joined is None else Outcome(joined)
        if carried or in_place:
            return Outcome(padded)
        return self._refusal(f"fails on the real rows alone ({type(error).__name__}: {error})")

    def _computes_nothing(self, result: Any) -> bool:
        """Whether `result` has only numbers that the batch had, so that padding cannot have affected it.

        Arrays on a device are trusted, because a second call at another size would compile again.
        """
        before, after = ([leaf for _, leaf in trees.leaves(tree)] for tree in (self._intact, result))
        if any(hasattr(leaf, "sharding") for leaf in (*before, *after)):
            return True
        arrays = [leaf for leaf in before if isinstance(leaf, np.ndarray)]
        return all(
            any(old.shape == np.shape(new) and _same(old, new) for old in arrays)
            for new in after
            if isinstance(new, int | float) or getattr(getattr(new, "dtype", None), "kind", "O") not in "OUST"
        )

    def _all_real(self, result: Any) -> Outcome:
        """Add an all-true mask to a map's result that has none, if its length makes it look padded."""
        name = self._batching.mask_field
        if name is None or self._call.action != "map" or _mask_in(result, name) is not None:
            return Outcome(result)
        length = _length(result, True)
        real = batches.real_rows(result, length, self._key, self._batching)
        if real is None or real.all():
            return Outcome(result)
        if isinstance(result, dict):
            return Outcome({**result, name: np.ones(length, bool)})
        return self._refusal(f"returns {length} rows, as many as a padded batch has")

    def _refusal(self, cause: str) -> Outcome:
        return Outcome(
            error=DataError(
                f'the function leaves out the mask "{self._batching.mask_field}" and {cause}, so padding '
                'cannot be told from data; return a dict with the mask, or batch with last="keep"'
            )
        )


def _mask_in(batch: Any, name: str | None) -> Any:
    return batch.get(name) if isinstance(batch, Mapping) else None


def _origin(error: Exception) -> tuple[Any, ...]:
    """Return an error's type and the line that raised it, to tell whether two have the same cause."""
    frames = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return type(error), frames[-1:]


def _is_column(node: Any, edited: bool) -> bool:
    """Whether `node` is a list with an entry for each row.

    Straight after `batch`, a list may instead hold a column for each place in the items' own lists.
    """
    return isinstance(node, list) and (edited or trees.children(node) is None)


def _length(node: Any, edited: bool) -> int:
    """Return a batch's number of rows, or 0 if this process cannot split it into rows."""
    if _is_column(node, edited):
        return len(node)
    if (fields := trees.children(node)) is not None:
        ordered = sorted(fields.values(), key=lambda field: isinstance(field, list))
        return next(filter(None, (_length(field, edited) for field in ordered)), 0)
    if not getattr(node, "is_fully_addressable", True) or getattr(node, "is_deleted", bool)():
        return 0
    return int(next(iter(getattr(node, "shape", ())), 0))


def _take(node: Any, rows: Rows, length: int, edited: bool) -> Any:
    """Select `rows` from a batch of `length` rows. A field of another length is passed on whole."""
    if _is_column(node, edited) and len(node) == length:
        return [node[row] for row in rows.tolist()]
    if (fields := trees.children(node)) is not None:
        return trees.rebuild(
            node, list(fields), [_take(each, rows, length, edited) for each in fields.values()]
        )
    if tuple(getattr(node, "shape", ()))[:1] != (length,):
        return node
    return node.take(rows) if hasattr(node, "iloc") or hasattr(node, "num_rows") else node[rows]


def _columns(result: Any, length: int) -> list[Any]:
    return [leaf for _, leaf in trees.leaves(result) if _length(leaf, True) == length]


def _same(one: Any, other: Any) -> bool:
    with contextlib.suppress(ValueError, TypeError):
        one, other = np.asarray(one), np.asarray(other)
        if one.dtype.kind in "fc":
            return bool(np.allclose(one, other, rtol=1e-5, atol=0, equal_nan=True))
        return bool((one == other).all())
    return False


def _repeats_last(result: Any, count: int, length: int, but: Any = None) -> bool:
    """Whether the rows after the first `count` repeat the last of those, as padding does."""
    columns = [column for column in _columns(result, length) if column is not but]
    return bool(columns) and all(_same(column[count:], column[count - 1 : count]) for column in columns)


def _with_padding(real: Any, count: int, padded: Any, length: int) -> Any:
    """Extend `real` to `length` rows with the padding of `padded`. `None` if their shapes do not match."""
    pairs = list(zip(trees.leaves(real), trees.leaves(padded), strict=False))
    rows = [(short, long) for (_, short), (_, long) in pairs if _length(long, True)]
    if not rows or not all(
        hasattr(short, "dtype") and short.shape == (count, *np.shape(long)[1:]) and len(long) == length
        for short, long in rows
    ):
        return None
    if all(_same(short, long[:count] if _length(long, True) else long) for (_, short), (_, long) in pairs):
        return padded
    joined = (_joined(short, long) if _length(long, True) else short for (_, short), (_, long) in pairs)
    return trees.map_leaves(lambda _: next(joined), real)


def _padded_like(real: Any, padded: Any, mask: Any, name: Any) -> Any:
    """Choose the result for a padded batch whose mask the function has changed.

    `padded` is its result for the whole batch, and `real` for the real rows alone. Returns `padded` if the
    two have the same valid rows, and otherwise `real`, padded to the same length.
    """
    own = _mask_in(real, name)
    if np.ndim(mask) != 1 or np.ndim(own) != 1:
        return padded
    pair = [_take(each, np.flatnonzero(m), len(m), True) for each, m in ((real, own), (padded, mask))]
    one, other = ([leaf for _, leaf in trees.leaves(each)] for each in pair)
    if np.count_nonzero(own) == np.count_nonzero(mask) and all(map(_same, one, other)):
        return padded
    if not 0 < len(own) < len(mask):
        return real
    rows = np.arange(len(mask))
    filled = _take(real, np.minimum(rows, len(own) - 1), len(own), True)
    return {**filled, name: np.where(rows < len(own), filled[name], False)}


def _joined(real: Any, padded: Any) -> Any:
    real, padded = np.asarray(real), np.asarray(padded)
    tail = padded[len(real) :]
    if real.dtype.kind in "biuf" and (real == 1).all() and np.count_nonzero(padded) == real.size:
        tail = np.zeros_like(tail)  # The mask under another name, perhaps sorted along with the rows.
    return np.concatenate([real, tail])


def row_origins(batch: Any, result: Any, batching: Batching, keys: Keys, i: int) -> list[int] | None:
    """For each real row of `result`, return the number of the row of `batch` that it came from.

    This keeps keys right through a function that sorts, drops or repeats rows. `keys[i]` is the batch's key.
    A row is recognised by the fields that the function passed on under their own names. Returns `None` if the
    rows have not moved, or cannot be recognised.
    """
    before, after = _named_columns(batch), _named_columns(result)
    mask = batching.mask_field
    pairs = [(before[name], after[name]) for name in after if name in before and name != mask]
    if any(old is new and getattr(old, "ndim", 0) for old, new in pairs):
        return None
    passed_on = []
    for old, new in pairs:
        if _comparable(old, new) and _may_come_from(old, new):
            old_rows, new_rows = _summaries(old, before.get(mask)), _summaries(new, after.get(mask))
            if old_rows == new_rows and len(set(old_rows)) == len(old_rows):
                return None
            if set(new_rows) <= set(old_rows):
                passed_on.append((old_rows, new_rows))
    if not passed_on:
        return None
    old_columns, new_columns = zip(*passed_on, strict=True)
    if len(set(map(len, old_columns))) > 1 or len(set(map(len, new_columns))) > 1:
        return None
    places = {row: place for place, row in enumerate(zip(*old_columns, strict=True))}
    origins = [places.get(row, -1) for row in zip(*new_columns, strict=True)]
    if not origins or -1 in origins or not len(places) == len(old_columns[0]) == len(keys[i].members or ()):
        return None
    # Once the mask is gone, only the number of keys tells the padding from the real rows.
    if mask in before and mask not in after and len(origins) == len(before[mask]) > len(places):
        origins = origins[: len(places)]
    return origins


def _named_columns(batch: Any) -> Mapping[Any, Any]:
    if isinstance(batch, Mapping):
        return batch
    if hasattr(batch, "iloc") and hasattr(batch, "columns"):
        return {name: column.to_numpy() for name, column in batch.items()}
    return dict(enumerate(batch)) if type(batch) is tuple else {0: batch}


def _comparable(old: Any, new: Any) -> bool:
    if not (isinstance(old, np.ndarray) and isinstance(new, np.ndarray) and old.ndim and new.ndim):
        return False
    return bool(old.dtype == new.dtype and old.shape[1:] == new.shape[1:] and old.size and new.size)


def _may_come_from(old: Any, new: Any) -> bool:
    """Whether the first row of `new` is in `old`. This quickly rules out most fields that were computed."""
    if old.dtype.kind not in "iuf":
        return True
    first = _sample(new[:1])
    return bool(((_sample(old) == first) | (first != first)).all(axis=1).any())


def _sample(column: Any) -> Any:
    rows = column.reshape(len(column), -1)
    return rows[:, :: -(-rows.shape[1] // _COMPARED_VALUES)]


def _summaries(column: Any, mask: Any) -> list[Any]:
    """Return a hashable value for each real row of `column`, such that equal rows have equal values."""
    if column.dtype.kind in "OT":
        rows = [cell if isinstance(cell, str | bytes | int) else id(cell) for cell in column.tolist()]
    else:
        rows = [row.tobytes() for row in _sample(column)]
    return list(itertools.compress(rows, np.asarray(mask))) if np.shape(mask) == (len(rows),) else rows
