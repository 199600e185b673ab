"""`write`: the stage that hands rows to sinks."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, TypeVar

from pipeline.data.chunk import Chunk, Position
from pipeline.definition.context import Context
from pipeline.definition.effects import Output
from pipeline.definition.nodes import Bottleneck, Sink, Stage, Writer
from pipeline.errors import StageError, describe_exception
from pipeline.stages.routing import SinkRows, route
from runners.thread import DedicatedThread

T = TypeVar("T")

_SLICE_SECONDS = 0.05
_LONGEST_IDLE_SECONDS = 1.0


class Write(Stage, kind="write"):
    """Write rows to the sinks that want them, and pass the items on. A batch is written as its real rows.

    Args:
        sinks: Where the rows go.
    """

    writes = True
    joins_lanes = True
    own_thread = True
    sinks: Sequence[Sink]

    def validate(self) -> None:
        if not self.sinks:
            raise self.refuse("needs at least one sink")

    @property
    def when_slowest(self) -> Bottleneck:  # type: ignore[override]
        advice = "write fewer fields, use a cheaper format or a faster disk, or run shards side by side"
        if any(sink.at_least_once for sink in self.sinks):
            advice = "a function sink takes one row at a time; do its slow work in a map with workers"
        return Bottleneck("sink", advice)

    def prepare(self, context: Context) -> Output:
        return _Writing(self, context)

    def length(self, upstream: int) -> int:
        return upstream


@contextlib.contextmanager
def writing(output: Output, chunks: Iterator[Chunk]) -> Iterator[Iterator[Chunk]]:
    """Give the chunks for `output` to write in the block, and end its writers after the block."""
    with contextlib.ExitStack() as closing:
        closing.push(lambda _, error, __: output.end(error if isinstance(error, Exception) else None))
        # After `train`, only a step can bring a checkpoint.
        if output.part_every and not any(stage.trains for stage in output.context.upstream.stages):
            idle = min(output.part_every / 10, _LONGEST_IDLE_SECONDS)
            chunks = closing.enter_context(contextlib.closing(_never_idle(output, chunks, idle)))
        yield chunks


def _never_idle(output: Output, chunks: Iterator[Chunk], seconds: float) -> Generator[Chunk]:
    """`chunks`, with an empty one after each wait of `seconds`. The engine can save only after a chunk."""
    place: Callable[[], Position] = output.start.copy
    with contextlib.closing(output.context.feed(chunks)) as feed:
        while True:
            try:
                chunk = feed.get(seconds)
            except TimeoutError:
                yield Chunk.empty(place)
                continue
            if chunk is None:
                return
            place = chunk.place(len(chunk))
            yield chunk


class _SinkThread:
    """The thread in which all the lanes' writers are called, since a connection may be tied to its thread."""

    def __init__(self, name: str) -> None:
        self.thread = DedicatedThread(f"pipectl {name} sinks")
        self.closing = contextlib.ExitStack()
        self.users = 0

    def release(self) -> None:
        self.users -= 1
        if not self.users:
            self.thread.close(self.closing.close)


class _Writing(Output):
    """One run's writers."""

    stage: Write

    def __init__(self, stage: Write, context: Context) -> None:
        super().__init__(stage, context)
        self._writers: list[tuple[Sink, Writer]] = []
        self._shared: _SinkThread | None = None
        self._repeating = [number for number, sink in enumerate(stage.sinks) if sink.at_least_once]
        self._exact = [number for number, sink in enumerate(stage.sinks) if not sink.at_least_once]
        self._slice = 1 if self._repeating else sys.maxsize

    def _in_thread(self, function: Callable[..., T], *args: Any) -> T:
        assert self._shared is not None
        return self._shared.thread.call(functools.partial(function, *args))

    def _to_each(self, call: Callable[[Writer], T]) -> list[T]:
        results = []
        for sink, writer in self._writers:
            with self._blaming(sink):
                results.append(call(writer))
        return results

    def open(self, state: Any) -> None:
        self._shared = self.context.shared("thread", lambda: _SinkThread(self.context.name))
        self._shared.users += 1
        self.written, states, *unrouted = state or (0, [None] * len(self.stage.sinks))
        self.unrouted = sum(unrouted)
        for sink, own in zip(self.stage.sinks, states, strict=True):
            with self._blaming(sink):
                self._writers.append((sink, self._in_thread(sink.open, own, self.context)))
        self.part_every = min(filter(None, (writer.part_every for _, writer in self._writers)), default=None)

    def run(self, chunks: Iterator[Chunk], state: Any) -> Generator[Chunk]:
        with writing(self, chunks) as chunks:
            for chunk in chunks:
                yield from self.write(chunk) if len(chunk) else (chunk,)

    def write(self, chunk: Chunk) -> Iterator[Chunk]:
        assert self._shared is not None
        done = 0
        while done < len(chunk):
            started = time.perf_counter()
            part = chunk.slice(done, done + self._slice)
            routed, count, failure = route(part, self.stage.sinks, self.context)
            self.context.working_on(None, self._shared.thread.stack)
            self.sound = False
            self._in_thread(self._write, routed)
            self.sound = True
            if self._repeating:
                # A function may be slow, and checkpoints wait for the slice that is being written.
                fitting = _SLICE_SECONDS * len(part) / max(time.perf_counter() - started, 1e-6)
                self._slice = max(1, min(2 * self._slice, int(fitting)))
            yield part.slice(0, count)
            if failure is not None:
                raise failure
            done += count

    def _write(self, routed: list[SinkRows]) -> None:
        try:
            self._deliver(routed, self._repeating)
        except BaseException:
            # The other sinks have none of these rows yet, so the run can be saved as it was before them.
            self.sound = all(writer.sound for _, writer in self._writers)
            raise
        self._deliver(routed, self._exact)
        for rows in routed:
            self.written += (count := rows.routed)
            self.unrouted += len(rows.data) - count

    def _deliver(self, routed: list[SinkRows], numbers: list[int]) -> None:
        for rows in routed:
            for number in numbers:
                sink, writer = self._writers[number]
                data, keys = rows.for_sink(number)
                if len(data):
                    with self._blaming(sink):
                        writer.write(data, keys)

    def end(self, failure: Exception | None) -> None:
        sound, self.sound = self.sound, False
        self._in_thread(self._end, failure)
        self.sound = sound and all(writer.sound for _, writer in self._writers)

    def _end(self, failure: Exception | None) -> None:
        with contextlib.ExitStack() as ending:
            for sink, writer in self._writers:
                ending.enter_context(self._blaming(sink))
                ending.callback(writer.end_writing, failure)

    @property
    def due(self) -> bool:
        return self.part_every is not None and any(writer.part_is_due for _, writer in self._writers)

    def prepare(self, final: bool) -> Any:
        self.sound = False
        states = self._in_thread(self._to_each, operator.methodcaller("prepare", final))
        self.sound = True
        return [self.written, states, self.unrouted] if self.unrouted else [self.written, states]

    def commit(self) -> None:
        self._in_thread(self._to_each, operator.methodcaller("commit"))

    def close(self, resumable: bool) -> None:
        if self._shared is not None:
            for _, writer in self._writers:
                self._shared.closing.callback(writer.close, resumable)
            self._shared.release()

    @contextlib.contextmanager
    def _blaming(self, sink: Sink) -> Iterator[None]:
        try:
            yield
        except StageError as error:
            if error.stage != self.context.name:
                error.stage, error.where = self.context.name, sink.declared_at
            raise
        except OSError as error:
            message = describe_exception(error)
            raise StageError(message, stage=self.context.name, where=sink.declared_at) from error
