"""The sink that calls a function on each row."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from pipeline.data import trees
from pipeline.data.chunk import Stopped
from pipeline.data.columns import Data, rows_of
from pipeline.data.copies import copy_item
from pipeline.data.keys import Key, Keys
from pipeline.definition.classes import (
    call_method,
    check_class,
    leave_async_instance,
    leave_instance,
    start_async_instance,
    start_instance,
)
from pipeline.definition.context import Context
from pipeline.definition.functions import bind, check_calls, function_name, is_async, unbound
from pipeline.definition.nodes import Sink, Writer
from pipeline.definition.options import Args, Function
from pipeline.errors import StageError, describe_exception, unwrapped
from pipeline.registry import register
from runners import Queue, QueueClosed, TaskRunner

_PLAIN = frozenset({int, float, bool, str, bytes, type(None)})
_EXITS = ("__exit__", "__aexit__")
logger = logging.getLogger("pipeline")


@register
class FunctionSink(Sink, kind="function"):
    """Call `fn(row)` on each row, in order and at least once.

    No checkpoint passes a row until its call has returned. A resumed run repeats the rows since the last
    checkpoint, so let `fn` replace a row that it has stored before. A single number in a row is Python's own,
    and not NumPy's.

    Args:
        fn: A function, plain or async, or a class that defines `__call__`. A class is built once, and entered
            and left if it is a context manager. If it holds rows back, give it a method `flush()` that
            stores them, which is called before each checkpoint and at the end.
        args: Keyword arguments for the function, or for building the class.

    Example:
        Pipeline([{"x": 1}, {"x": 2}]).write(sinks.function(print)).run_sync()
    """

    at_least_once = True
    fn: Function
    _: KW_ONLY
    args: Args = None

    def validate(self) -> None:
        method = call_method(self.fn)
        if method is not None:
            check_class(self, "fn", self.fn, self.args or {})
        elif isinstance(self.fn, type):
            raise self.refuse(f"the class {self.fn.__name__} needs a method __call__(self, row)", "fn")
        flush = getattr(unbound(self.fn), "flush", None)
        if inspect.iscoroutinefunction(flush) and not is_async(method or self.fn):
            raise self.refuse("flush is an async def, so __call__ must be one too", "fn")
        check_calls(self, [("fn", method or self.fn, ["row"])], None if method else self.args)

    def open(self, state: Any, context: Context) -> Writer:
        kind = _AsyncWriter if is_async(call_method(self.fn) or self.fn) else _PlainWriter
        return context.shared(id(self), lambda: kind(self, context))


class _FunctionWriter(Writer):
    """What plain and async functions have in common. The function starts at the first row."""

    def __init__(self, sink: FunctionSink, context: Context) -> None:
        self._context = context
        self._name = function_name(sink.fn)
        self._is_class = call_method(sink.fn) is not None
        self._factory = functools.partial(sink.fn, **(sink.args or {}))
        self._call = sink.fn if self._is_class else bind(sink.fn, 1, sink.args)
        self._flush: Callable[[], Any] | None = getattr(sink.fn, "flush", None)
        # After a cancel, training still hands on its last steps, and the last checkpoint needs them taken.
        self._may_stop = not any(stage.trains for stage in context.upstream.stages)
        self._started = self._unflushed = self._failed = self._may_roll_back = False

    def _use(self, instance: Any) -> None:
        self._call, self._flush = instance, getattr(instance, "flush", None)
        self._may_roll_back = not self._flush and any(hasattr(instance, name) for name in _EXITS)

    def _allow_for_roll_back(self, failure: Exception | None) -> None:
        """Have the rows since the last checkpoint repeated, if the clean-up after `failure` may undo them.

        A live source cannot repeat them, and the other sinks would only lose theirs too.
        """
        if failure is not None and self._may_roll_back and not self._context.live:
            self.sound = False

    def _each_row(self, data: Data) -> Iterator[Any]:
        """Yield the rows, as copies that the function may keep or change. `_done` counts those taken."""
        coordinator = self._context.coordinator
        self._done = 0
        for row in rows_of(data):
            if coordinator.cancelled and self._may_stop:
                raise Stopped
            # A call that fails may lose the earlier rows that it was holding back.
            self._unflushed = self._flush is not None
            self.sound = not self._unflushed
            yield _with_python_numbers(copy_item(row))
            self.sound = True
            self._done += 1

    @contextlib.contextmanager
    def _blaming(self, what: str = "failed", key: Callable[[], Key] | None = None) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as raised:
            error = unwrapped(raised)
            failure = StageError(f"{self._name} {what}: {describe_exception(error)}", key=key and key())
            if self._failed:  # The first failure is the one to report.
                logger.error("%s", failure, exc_info=error)
                return
            self._failed = True
            raise failure from error

    @contextlib.contextmanager
    def _flushing(self) -> Iterator[None]:
        self.sound = self._unflushed = False
        with self._blaming("could not flush"):
            yield
            self.sound = True


class _PlainWriter(_FunctionWriter):
    def write(self, data: Data, keys: Keys) -> None:
        if not self._started:
            self._started, self._exits = True, contextlib.ExitStack()
            if self._is_class:
                with self._blaming("could not be started"):
                    self._use(start_instance(self._factory, self._exits))
        with self._blaming(key=lambda: keys[self._done]):
            for row in self._each_row(data):
                if (result := self._call(row)) is not None:
                    _refuse_lazy(result)

    def prepare(self, final: bool) -> None:
        if self._unflushed and self.sound and self._flush:
            with self._flushing():
                _refuse_lazy(self._flush())

    def end_writing(self, failure: Exception | None) -> None:
        if self._started:
            self._started = False
            self._allow_for_roll_back(failure)
            try:
                self.prepare(False)
            except StageError as error:
                failure = error
                raise
            finally:
                with self._blaming("could not be cleaned up"):
                    leave_instance(self._exits, failure)

    def close(self, resumable: bool) -> None:
        self.end_writing(None)


class _AsyncWriter(_FunctionWriter):
    """One task on the run's loop starts the function, calls it and cleans up. Each method waits for it."""

    def write(self, data: Data, keys: Keys) -> None:
        if not self._started:
            self._launch()
            self._started = True
            self._on_loop(self._start)
        self._on_loop(functools.partial(self._write, data, keys))

    def _launch(self) -> None:
        coordinator = self._context.coordinator
        self._exits = contextlib.AsyncExitStack()
        self._requests: Queue[Callable[[], Awaitable[None]]] = Queue()
        self._replies: Queue[BaseException | None] = Queue()
        # A task that is cancelled before its first step never runs, and would never reply.
        coordinator.attach(running := Queue[None]())
        self._runner = TaskRunner(self._serve, running, name=f"pipectl {self._context.name} {self._name}")
        coordinator.start(self._runner)
        next(running, None)
        if coordinator.cancelled:
            self._requests.close()
            raise Stopped

    def prepare(self, final: bool) -> None:
        if self._unflushed and self.sound:
            self._on_loop(self._flush_rows)

    def end_writing(self, failure: Exception | None) -> None:
        if self._started:
            self._started = False
            self._allow_for_roll_back(failure)
            with contextlib.closing(self._requests):
                self._on_loop(functools.partial(self._end, failure))

    def _on_loop(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            self._requests.put_blocking(work)
            error = self._replies.get_blocking()
        except QueueClosed:
            raise Stopped from None
        if error is not None:
            raise error

    async def _serve(self, running: Queue[None]) -> None:
        running.close()
        with contextlib.closing(self._requests), contextlib.closing(self._replies):
            async with self._exits:
                async for work in self._requests:
                    try:
                        await work()
                    except (Exception, Stopped) as error:
                        self._replies.put_nowait(error)
                    else:
                        self._replies.put_nowait(None)

    async def _start(self) -> None:
        if self._is_class:
            with self._blaming("could not be started"):
                self._use(await start_async_instance(self._factory, self._exits))
        self._runner.defer_cancellation()

    async def _write(self, data: Data, keys: Keys) -> None:
        with self._blaming(key=lambda: keys[self._done]):
            for row in self._each_row(data):
                _refuse_lazy(await self._call(row))

    async def _flush_rows(self) -> None:
        with self._flushing():
            if self._flush and inspect.isawaitable(result := self._flush()):
                await result

    async def _end(self, failure: Exception | None) -> None:
        try:
            if self._unflushed and self.sound:
                await self._flush_rows()
        except StageError as error:
            failure = error
            raise
        finally:
            with self._blaming("could not be cleaned up"):
                await leave_async_instance(self._exits, failure)


def _with_python_numbers(value: Any) -> Any:
    """Replace the NumPy scalars in a row, which a database such as SQLite would store as their bytes."""
    if isinstance(value, np.generic | np.ndarray):
        is_number = not value.ndim and value.dtype.kind not in "mMOSUT" and value.dtype.names is None
        return value.item() if is_number and not np.ma.is_masked(value) else value
    if type(value) is list:
        return [each if type(each) in _PLAIN else _with_python_numbers(each) for each in value]
    if (fields := trees.children(value)) is None or _PLAIN.issuperset(map(type, fields.values())):
        return value
    values = [_with_python_numbers(each) for each in fields.values()]
    changed = any(new is not old for new, old in zip(values, fields.values(), strict=True))
    return trees.rebuild(value, list(fields), values) if changed else value


def _refuse_lazy(result: Any) -> None:
    """A coroutine or a generator has done nothing yet, so its row would be lost."""
    if inspect.iscoroutine(result) or inspect.isgenerator(result):
        result.close()
    elif not inspect.isasyncgen(result) and not inspect.isawaitable(result):
        return
    raise TypeError(
        f"it returned a {type(result).__name__}, which nothing would run; do the work in the call, and to "
        "await something, make the function or __call__ an async def"
    )
