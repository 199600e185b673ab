"""`unique`: drops the items whose value has been seen before."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Generator, Iterator, Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any, Literal

import numpy as np

from pipeline.checkpoint.logs import AppendLog, LogPrefix
from pipeline.data import trees
from pipeline.data.batches import Batching
from pipeline.data.borrowed import read_only_tree
from pipeline.data.chunk import Chunk
from pipeline.data.columns import Columns, Data, rows_of
from pipeline.data.position import LOG
from pipeline.definition.context import Context
from pipeline.definition.nodes import Definition, Operator, Stage
from pipeline.definition.options import Role, Size
from pipeline.errors import DataError, StageError, did_you_mean
from pipeline.registry import register
from pipeline.stages.seen import DIGEST_BYTES, MOST_VALUES, VALUE_BYTES, Digester, SeenDigests
from pipeline.stages.shuffling import ShuffleBuffer
from pipeline.stages.splitting import keeping


@register
class Unique(Stage, kind="unique"):
    """Keep the first item that has each value of `field`, and drop the repeats. Each epoch starts afresh.

    It remembers the values across resumes, the runs of a live source and those of an incremental one.
    Values are equal as in Python, so `1` repeats `1.0` but not `"1"`, and an array repeats an equal list.

    Args:
        field: The field to compare, or a list of fields that must all be equal. By default, the whole item.
        missing: What becomes of an item whose field is absent, `None` or NaN. "error" fails the run, and
            "keep" keeps every such item.
        max_bytes: The most memory to take, at 32 bytes for each value. Beyond that the run fails, and can be
            resumed with more.

    Example:
        Pipeline([{"id": 1}, {"id": 2}, {"id": 1}]).unique("id")
    """

    removes_items = True
    keeps_fields = True
    field: str | Sequence[str] | None = None
    _: KW_ONLY
    missing: Annotated[Literal["error", "keep"], Role.TUNING] = "error"
    max_bytes: Annotated[Size, Role.TUNING] = 1 << 30

    def validate(self) -> None:
        if self.field is not None and not self.field:
            raise self.refuse("field must name at least one field", "field")

    def batching(self, upstream: Batching | None) -> None:
        if upstream is not None:
            raise self.refuse("its input is in batches; put unique before the batching, or after unbatch")

    def prepare(self, context: Context) -> Operator:
        if context.shard[1] > 1:
            raise self.refuse(
                "each shard, lane or host would drop only the repeats in its own part of the data; run "
                "unique in a job without them, and read that job's output here"
            )
        self._refuse_mixed_epochs(context.upstream)
        return super().prepare(context)

    def _refuse_mixed_epochs(self, pipeline: Definition, repeats: bool = False) -> None:
        """Refuse an input in which the items of two epochs may come together."""
        inputs = pipeline.source.inputs()
        if pipeline.epochs != 1:
            for stage in pipeline.stages:
                if stage.follows_timing() or isinstance(stage, ShuffleBuffer) or stage.token_padding():
                    raise self.refuse(
                        f"each epoch starts afresh, but the {stage.kind} before it mixes the items of two "
                        "epochs; put unique before that stage, or put cache after unique"
                    )
        repeats = repeats or pipeline.epochs != 1
        if any(inner.epochs != 1 for inner in inputs) or (repeats and pipeline.source.kind == "mix"):
            raise self.refuse(
                f"each epoch starts afresh, but the pipelines of the {pipeline.source.kind} go through "
                "theirs at their own pace; put unique in each of those pipelines"
            )
        for inner in inputs:
            self._refuse_mixed_epochs(inner, repeats and pipeline.source.kind != "cache")

    def run(self, chunks: Iterator[Chunk], state: Any, context: Context) -> Generator[Chunk]:
        run_dir = None if context.run_folder is None else context.run_folder.path
        seen = SeenDigests(AppendLog.load(state[LOG], run_dir) if state else AppendLog())
        epoch = state["epoch"] if state else 0
        unseen = {*self._names()} if self.missing == "keep" and not state else set()
        had_items = False
        for whole in chunks:
            had_items = had_items or len(whole) > 0
            for item in rows_of(whole.data) if unseen else ():
                unseen.difference_update(trees.children(item) or ())
                if not unseen:
                    break
            parts = _by_epoch(whole) if context.epochs != 1 and len(whole) else [(epoch, whole)]
            for its_epoch, chunk in parts:
                if its_epoch != epoch:
                    seen, epoch = SeenDigests(AppendLog()), its_epoch
                yield from self._without_repeats(chunk, seen, epoch, context.name)
        if unseen and had_items:
            context.warn(f'no item had a field "{min(unseen)}", so none was dropped as a repeat')

    def _names(self) -> Sequence[str]:
        return [self.field] if isinstance(self.field, str) else self.field or ()

    def _without_repeats(self, chunk: Chunk, seen: SeenDigests, epoch: int, name: str) -> Iterator[Chunk]:
        limit, before = min(self.max_bytes // VALUE_BYTES, MOST_VALUES), len(seen)
        digests, failure = self._digests(chunk)
        added = are_new = np.frombuffer(seen.add(digests, limit), bool)
        done = len(are_new)
        if self.missing == "keep":
            added = are_new & np.array([digest is not None for digest in digests[:done]], bool)
        state = functools.partial(_state, epoch, seen.log, before, added)
        yield from keeping(chunk.slice(0, done).with_state(name, state), np.flatnonzero(are_new))
        if done < len(digests):
            raise StageError(
                f"there are more than {limit:,} different values, which is all that max_bytes="
                f"{self.max_bytes} holds; raise it, and the run can be resumed",
                key=chunk.keys[done],
            )
        if failure is not None:
            raise failure

    def _digests(self, chunk: Chunk) -> tuple[list[bytes | None], StageError | None]:
        """Each item's digest, or `None` if it has no value, up to the first that fails, and that failure."""
        names = self._names()
        digest = Digester()
        digests: list[bytes | None] = []
        try:
            for item in rows_of(_narrowed(chunk.data, names)):
                fields: Any = item if type(item) is dict or not names else trees.children(item)
                if names and fields is None:
                    raise DataError(f"the item must be a dict of fields, not {type(item).__name__}")
                values = list(map(fields.get, names)) if names else [item]
                if not any(map(_is_missing, values)):
                    digests.append(digest(values if len(values) > 1 else values[0]))
                elif self.missing == "keep":
                    digests.append(None)
                else:
                    raise DataError(f'{_absence(fields, names)}; to keep such items, give missing="keep"')
        except DataError as error:
            error.key = chunk.keys[len(digests)]
            return digests, error
        except (TypeError, RecursionError) as error:
            message = (
                f"{error}; give unique a field that holds text, numbers, times, or lists or dicts of them"
            )
            return digests, DataError(message, key=chunk.keys[len(digests)])
        return digests, None


def _by_epoch(chunk: Chunk) -> Iterator[tuple[int, Chunk]]:
    start, keys = 0, chunk.keys
    while start < len(chunk):
        epoch = keys[start].epoch
        stop = bisect.bisect_right(range(len(chunk)), epoch, start + 1, key=lambda i: keys[i].epoch)
        yield epoch, chunk.slice(start, stop)
        start = stop


def _narrowed(data: Data, names: Sequence[str]) -> Data:
    """`data` without the columns that are not compared, which would only be made into rows for nothing."""
    tree = read_only_tree(data) if isinstance(data, Columns) else None
    if names and type(tree) is dict and all(name in tree for name in names):
        return Columns({name: tree[name] for name in names}, len(data))
    return data


def _is_missing(value: Any) -> bool:
    kind = type(value)
    if kind is str or kind is int:
        return False
    if isinstance(value, float | np.floating | np.datetime64 | np.timedelta64):
        return bool(value != value)
    return value is None or kind.__name__ in ("NAType", "NaTType")


def _absence(fields: Any, names: Sequence[str]) -> str:
    name = next((name for name in names if _is_missing(fields.get(name))), "")
    if names and name not in fields:
        return f'there is no field "{name}" ({did_you_mean(name, map(str, fields))})'
    return f"{trees.field_name(name)} has no value"


def _state(epoch: int, log: AppendLog, before: int, added: np.ndarray[Any, Any], i: int) -> dict[str, Any]:
    return {"epoch": epoch, LOG: LogPrefix(log, (before + int(np.count_nonzero(added[:i]))) * DIGEST_BYTES)}
