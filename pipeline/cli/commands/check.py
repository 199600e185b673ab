"""Push a few real records through a pipeline and check its model's shapes, without training or writing."""

from __future__ import annotations

import argparse
import collections
import dataclasses
import functools
import inspect
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from typing import Any

import numpy as np

from pipeline.cli import wording
from pipeline.cli.arguments import add_pipeline, load_pipeline, positive
from pipeline.cli.messages import show
from pipeline.cli.trial import first_items, harmless
from pipeline.data import trees
from pipeline.data.chunk import Chunk
from pipeline.definition.context import Context
from pipeline.definition.functions import is_async, is_async_generator
from pipeline.definition.item_stage import ItemStage
from pipeline.definition.nodes import Node, Operator, Stage
from pipeline.definition.rewriting import rewritten
from pipeline.device.stages import Predict, Train
from pipeline.errors import StageError, describe_exception
from pipeline.stages.functions import FlatMap, Map

Note = Callable[[str], object]
_ROWS_SEEN = 32
_REMEMBERED = 8
_WATCHED_CALLS = 32
_PACING = ("rate", "retry_on", "backoff")


def configure(parser: argparse.ArgumentParser) -> None:
    add_pipeline(parser)
    parser.add_argument(
        "-n", type=positive, default=4, help="how many items to take from the end (default: 4)"
    )


def execute(arguments: argparse.Namespace) -> int:
    whole = load_pipeline(arguments)
    pipe = harmless(whole)
    # A description of each node's first output, by the node's name.
    seen: dict[str, str] = {}
    detectors: list[tuple[Stage, _ReuseDetector]] = []
    source, *stages = _nodes(rewritten(pipe, lambda stage: _watched(stage, detectors)))
    tried = [source]
    probed = [_probe(source, seen)]
    for stage in stages:
        tried.append(stage)
        if isinstance(stage, Train | Predict):
            probed.append(_ShapeCheck(stage, _noting(seen, stage), name=stage.name, where=stage.where))
            break
        probed += [stage, _probe(stage, seen)]
    nodes = zip(_nodes(whole), whole.names(), strict=True)
    trial = dataclasses.replace(pipe, source=source, stages=probed)
    try:
        list(first_items(trial, arguments.n, arguments.signals))
    except BaseException:
        wording.show_table([(name, node.kind, seen[name]) for node, name in nodes if name in seen])
        raise
    names = [node.name for node in tried]
    wording.show_table(
        [(name, node.kind, seen.get(name, "nothing" if name in names else "not run")) for node, name in nodes]
    )
    faults = [_reuse(stage, detector.found) for stage, detector in detectors if detector.found]
    faults += [_fault(node, "no item came out of it") for node in tried if node.name not in seen][:1]
    if faults:
        faults[0].others += faults[1:]
        raise faults[0]
    show("no problems found")
    return 0


def _nodes(pipe: Any) -> list[Any]:
    return [pipe.source, *pipe.stages]


def _fault(node: Node, message: str) -> StageError:
    return StageError(message, stage=node.name or node.default_name(), where=node.where)


def _reuse(stage: Stage, field: str) -> StageError:
    return _fault(
        stage,
        f"{field} is one buffer that each call fills again, so workers overwrite one another's items; "
        "return a new one",
    )


def _noting(seen: dict[str, str], node: Node) -> Note:
    return lambda text: seen.setdefault(str(node.name), text)


def _probe(node: Node, seen: dict[str, str]) -> Stage:
    return _StructureProbe(_noting(seen, node), name=f"{node.name}/check", where=node.where)


class _StructureProbe(Stage, kind="probe"):
    """Notes the structure of the first item that passes."""

    note: Note

    def run(self, chunks: Iterator[Chunk], state: Any, context: Context) -> Generator[Chunk]:
        for chunk in chunks:
            if len(chunk):
                first, *later = chunk.slice(0, _ROWS_SEEN).rows()
                self.note(wording.structure(first, later))
            yield chunk


class _ShapeCheck(Stage, kind="model"):
    """Stands in for a model: it is set up as for a run, but only the shapes of a batch go through it."""

    model: Stage
    note: Note

    def prepare(self, context: Context) -> Operator:
        return _ShapeOperator(self, context)


class _ShapeOperator(Operator):
    def __init__(self, stage: _ShapeCheck, context: Context) -> None:
        super().__init__(stage, context)
        self._note = stage.note
        self._model: Any = stage.model.prepare(context)

    def run(self, chunks: Iterator[Chunk], state: Any) -> Generator[Chunk]:
        checked = False
        for chunk in chunks:
            if len(chunk) and not checked:
                self._note(self._model.check(chunk.rows()[0]))
                checked = True
            yield chunk


def _watched(stage: Stage, detectors: list[tuple[Stage, _ReuseDetector]]) -> Stage:
    """`stage`, or if its workers could share a buffer, a stage with one worker that looks for that."""
    if not isinstance(stage, ItemStage):
        return stage
    function, factory = stage.function(), stage.factory()
    if stage.runner == "process":
        _check_sending(stage, factory or function)
    # The engine copies a result that is shared, which is too late only if calls overlap in one process.
    if stage.action == "filter" or stage.runner != "thread" or stage.workers == 1 or factory:
        return stage
    pacing = {name: getattr(stage, name) for name in _PACING} if isinstance(stage, Map | FlatMap) else {}
    detector = _ReuseDetector()
    detectors.append((stage, detector))
    watched = detector.watching(function)
    watched.__name__ = stage.default_name()
    return (Map if stage.action == "map" else FlatMap)(
        watched,
        name=stage.name,
        where=stage.where,
        retries=stage.retries,
        max_errors=stage.max_errors,
        timeout=stage.timeout if is_async(function) else None,
        **pacing,
    )


def _check_sending(stage: Stage, function: Callable[..., Any]) -> None:
    import cloudpickle

    try:
        cloudpickle.dumps(function)
    except Exception as error:
        message = f"the function cannot be sent to a worker process: {describe_exception(error)}"
        raise stage.refuse(message, "runner") from None


class _ReuseDetector:
    """Detects a function that refills the same buffer for each item, which its workers would overwrite.

    `found` names the field that a call changed in an earlier result and then returned again. Both are needed:
    a constant is shared without changing, and a later stage may change a result. Calls must not overlap.
    """

    def __init__(self) -> None:
        self.found: str | None = None
        self._earlier: collections.deque[Any] = collections.deque(maxlen=_REMEMBERED)
        self._calls = 0

    def watching(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, with its name and signature, and each of its results examined."""

        def plain(*given: Any, **named: Any) -> Any:
            before = self._before()
            result = function(*given, **named)
            return self._each(result) if inspect.isgenerator(result) else self._after(before, result)

        async def awaited(*given: Any, **named: Any) -> Any:
            before = self._before()
            return self._after(before, await function(*given, **named))

        async def yielded(*given: Any, **named: Any) -> AsyncIterator[Any]:
            before = self._before()
            async for result in function(*given, **named):
                yield self._after(before, result)
                before = self._before()

        wrapper = yielded if is_async_generator(function) else awaited if is_async(function) else plain
        return functools.wraps(function, updated=())(wrapper)

    def _each(self, results: Iterator[Any]) -> Iterator[Any]:
        before = self._before()
        for result in results:
            yield self._after(before, result)
            before = self._before()

    def _before(self) -> list[tuple[Any, Any]]:
        if self._calls >= _WATCHED_CALLS or self.found:
            return []
        return [(part, _contents(part)) for result in self._earlier for _, part in _parts(result)]

    def _after(self, before: list[tuple[Any, Any]], result: Any) -> Any:
        self._calls += 1
        for old, contents in before:
            if _changed(old, contents):
                for path, new in _parts(result):
                    arrays = isinstance(old, np.ndarray) and isinstance(new, np.ndarray)
                    if new is old or (arrays and np.may_share_memory(old, new)):
                        self.found = self.found or trees.field_name(path)
        if self._calls < _WATCHED_CALLS:
            self._earlier.append(result)
        return result


def _parts(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Everything in `value` that can change in place."""
    if isinstance(value, np.ndarray | bytearray | list | dict):
        yield path, value
    for name, child in (trees.children(value) or {}).items():
        yield from _parts(child, trees.extend(path, name))


def _contents(part: Any) -> bytes | list[Any]:
    if isinstance(part, np.ndarray | bytearray):
        return part.tobytes() if isinstance(part, np.ndarray) else bytes(part)
    return list(part.values() if isinstance(part, dict) else part)


def _changed(part: Any, contents: bytes | list[Any]) -> bool:
    now = _contents(part)
    return now != contents if isinstance(now, bytes) else [*map(id, now)] != [*map(id, contents)]
