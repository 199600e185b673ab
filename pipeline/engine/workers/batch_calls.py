"""Calling a function on a batch: keeping padding out of its result, and finding the rows that it fails on.

Both need further calls, on some of the rows. They are planned here as generators, which yield each batch to
call the function on and are sent the outcome, so that plain and async workers share them.
"""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Awaitable, Callable, Generator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pipeline.data import batches, trees
from pipeline.data.copies import copy_item
from pipeline.data.keys import Key
from pipeline.engine.workers.results import BadRows, StageCall
from pipeline.errors import DataError

Rows = np.ndarray[Any, Any]
T = TypeVar("T")

_OTHER_ROWS_TRIED = 4


class Outcome(NamedTuple):
    result: Any = None
    error: Exception | None = None


Calls = Generator[Any, Outcome, T]


def make_calls(plan: Calls[Outcome], attempt: Callable[[Any], Any]) -> Any:
    """Carry out `plan`, and return its result or raise its error."""
    outcome: Any = None
    while True:
        try:
            batch = plan.send(outcome)
        except StopIteration as end:
            outcome = end.value
            break
        try:
            outcome = Outcome(attempt(batch))
        except Exception as error:
            outcome = Outcome(error=error)
    if outcome.error is not None:
        raise outcome.error
    return outcome.result


async def await_calls(plan: Calls[Outcome], attempt: Callable[[Any], Awaitable[Any]]) -> Any:
    """`make_calls` for an async function."""
    outcome: Any = None
    while True:
        try:
            batch = plan.send(outcome)
        except StopIteration as end:
            outcome = end.value
            break
        try:
            outcome = Outcome(await attempt(batch))
        except Exception as error:
            outcome = Outcome(error=error)
    if outcome.error is not None:
        raise outcome.error
    return outcome.result


def is_plain(call: StageCall) -> bool:
    """Whether a batch needs a `BatchCall` only once the function has failed, given its `fields_of`."""
    return call.batching is not None and call.batching.mask_field is None and not call.tolerant


def fields_of(batch: Any) -> Any:
    """What is kept of a batch only to name a bad record: a function may remove or replace its fields."""
    return batch.copy() if type(batch) is dict else batch


class BatchCall:
    """One stage's work on one batch. Make it before the function is called, which may edit the batch."""

    def __init__(self, call: StageCall, batch: Any, key: Key) -> None:
        assert call.batching is not None
        self._call, self._batching = call, call.batching
        self._batch, self._key = batch, key
        self._rest: Any = None
        self._length = _length(batch, call.batching.edited)
        self._real = self._real_rows()
        self._padded = 0 < len(self._real) < self._length
        self._intact = copy_item(batch) if self.may_call_again else fields_of(batch)

    @property
    def may_call_again(self) -> bool:
        """Whether another call may replace the first one's result, so that a `flat_map` cannot stream."""
        return self._padded or self._call.tolerant

    def run(self) -> Calls[Outcome]:
        outcome = yield self._batch
        if outcome.error is not None:
            return (yield from self.explain(outcome.error))
        return (yield from self._checked(outcome.result))

    def _checked(self, result: Any) -> Calls[Outcome]:
        return (yield from self._without_padding(result)) if self._padded else self._all_real(result)

    def explain(self, error: Exception) -> Calls[Outcome]:
        """The function has failed on the batch. The outcome's error is `BadRows` if rows are to blame."""
        members = len(self._key.members or ())
        if not members or members != len(self._real) or not _length(self._intact, self._batching.edited):
            return Outcome(error=error)
        bad: dict[int, Exception] = {}
        yield from self._halve(np.arange(members), error, bad)
        if not bad or (yield from self._fails_on_any(members, bad)):
            return Outcome(error=error)
        kept = np.setdiff1d(np.arange(members), list(bad))
        if not len(kept) or len(bad) > self._call.most_errors:
            return Outcome(error=BadRows(bad))
        rest = yield from self._call_on(kept)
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

    def _halve(self, members: Rows, error: Exception, bad: dict[int, Exception]) -> Calls[None]:
        """The function fails on `members` with `error`. Add those to `bad` that it fails on by themselves."""
        if len(members) == 1:
            bad[int(members[0])] = error
            return
        for half in np.array_split(members, 2):
            if len(bad) > self._call.most_errors:
                return
            failure = (yield self._rows(half)).error
            if failure is not None and _origin(failure) != _origin(error):
                # The function may take one size of batch only, which repeats of these rows can make up.
                failure = (yield self._rows(np.resize(half, self._length))).error
            if failure is not None:
                yield from self._halve(half, failure, bad)

    def _fails_on_any(self, members: int, bad: dict[int, Exception]) -> Calls[bool]:
        """Whether a search that ended at the first row found a fault that is not that row's own."""
        if self._call.tolerant or members == 1 or 0 not in bad:
            return False
        for other in np.unique(np.linspace(1, members - 1, _OTHER_ROWS_TRIED).astype(int)):
            failure = (yield self._rows(np.array([other]))).error
            if failure is None or _origin(failure) != _origin(bad[0]):
                return False
        return True

    def _call_on(self, kept: Rows) -> Calls[Outcome]:
        """The result for a batch of the `kept` members, which stays at its size if it has a mask."""
        count, mask = len(kept), self._batching.mask_field
        assert self._key.members is not None
        key = Key(self._key.source, self._key.row, members=self._key.members.take(kept))
        filled = np.pad(kept, (0, self._length - count), mode="edge")
        if isinstance(self._intact, Mapping) and mask in self._intact:
            batch = {**self._rows(filled), mask: np.arange(self._length) < count}
            self._rest = self._before_call(batch)
            again = BatchCall(self._call, batch, key)
            outcome = yield batch
            return outcome if outcome.error is not None else (yield from again._checked(outcome.result))
        batch = self._rows(kept)
        self._rest = self._before_call(batch)
        outcome = yield batch
        if outcome.error is not None and self._call.action == "map":
            full = yield self._rows(filled)
            if full.error is None and _repeats_last(full.result, count, self._length):
                return Outcome(_take(full.result, np.arange(count), self._length, True))
        return outcome

    def _before_call(self, batch: Any) -> Any:
        """A filter passes on the batch itself, with any edits. A map's result is compared with its input."""
        return fields_of(batch) if self._call.action == "map" else batch

    def _without_padding(self, padded: Any) -> Calls[Outcome]:
        """`padded` is the result for the whole batch. It stands if the real rows alone give the same."""
        count, length, name = len(self._real), self._length, self._batching.mask_field
        if self._call.action == "filter":
            real, error = yield self._rows(np.arange(count))
            return Outcome(real if error is None else padded)
        if self._call.action == "flat_map":
            if padded and all(np.ndim(_mask_in(child, name)) for child in padded):
                return Outcome(padded)
            return (yield self._rows(np.arange(count)))
        given, mask = _mask_in(self._batch, name), _mask_in(padded, name)
        moved = mask is not None and not np.array_equal(mask, np.arange(length) < count)
        carried = mask is not None or any(leaf is given is not None for _, leaf in trees.leaves(padded))
        in_place = _repeats_last(padded, count, length, but=given if mask is None else mask)
        if carried and in_place and not moved and self._computes_nothing(padded):
            return Outcome(padded)
        real, error = yield self._rows(np.arange(count))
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
        """Whether `result` has only numbers that the batch had. What is on a device would compile again."""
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
        """A result without a mask must not pass for a padded batch, just because it is as long as one."""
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
    """What two failures have in common if they have the same cause."""
    frames = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return type(error), frames[-1:]


def _is_column(node: Any, edited: bool) -> bool:
    """`batch` gives a list of arrays for a list in each item, but a function's list has an entry a row."""
    return isinstance(node, list) and (edited or trees.children(node) is None)


def _length(node: Any, edited: bool) -> int:
    """A batch's rows, or 0 if it has none that this process can take apart."""
    if _is_column(node, edited):
        return len(node)
    if (fields := trees.children(node)) is not None:
        ordered = sorted(fields.values(), key=lambda field: isinstance(field, list))
        return next(filter(None, (_length(field, edited) for field in ordered)), 0)
    if not getattr(node, "is_fully_addressable", True) or getattr(node, "is_deleted", bool)():
        return 0
    return int(next(iter(getattr(node, "shape", ())), 0))


def _take(node: Any, rows: Rows, length: int, edited: bool) -> Any:
    """Those `rows` of a batch of `length`. A field of another length is the same for all of them."""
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
    """The result for `count` rows filled up from the one for `length`, or `None` if their forms differ."""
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
    """The result for the real rows, as long as `padded`, in which the function has changed `mask`."""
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
