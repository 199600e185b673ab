"""Timing what happens out of the stages' sight: transfers to the devices, and computations on them."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Generator, Iterator
from typing import Any

from pipeline.data.chunk import Chunk
from pipeline.engine.run_state import RunState
from pipeline.engine.stats.activity import new_track
from pipeline.engine.stats.meters import Meter
from pipeline.engine.stats.timeline import Timeline
from runners import Coordinator, DeviceWorker, Queue, QueueClosed, ThreadRunner


def timed_transfers(chunks: Iterator[Chunk], meter: Meter, shared: RunState) -> Generator[Chunk]:
    """`chunks`, with the time that making them takes beyond the stages before charged to `meter`."""
    lane, count, upstream = shared.lanes.current(), meter.items, meter.upstream
    with contextlib.closing(chunks):  # type: ignore[type-var]
        while True:
            started, lane.spent = time.perf_counter(), 0.0
            if (chunk := next(chunks, None)) is None:
                return
            now = time.perf_counter()
            seconds = now - started - lane.spent
            meter.record_transfer(seconds)
            if shared.timeline is not None:
                # An evaluation's batches come by another thread, and have no number among the steps.
                batches = len(chunk) if upstream and upstream.thread == lane.track.number else 0
                shared.timeline.span(
                    lane.track,
                    meter.name,
                    "transfer",
                    max(now - seconds, lane.since),
                    now,
                    count,
                    count + batches,
                )
                count += batches
            yield chunk


class _Launched(Queue[tuple[int, float, Any]]):
    def cancel(self) -> None:
        """What has been launched runs whatever becomes of the run, so it is still to be shown."""
        self.close()


def follow_devices(timeline: Timeline, coordinator: Coordinator, worker: DeviceWorker, meter: Meter) -> None:
    """A computation's span runs from its launch, or the end of the one before, until its result is ready."""
    import jax

    launched = _Launched()
    tracks = [new_track(str(device), "devices") for device in worker.devices]
    count = meter.items

    def on_launch(token: Any, started: float) -> None:
        nonlocal count
        count += 1
        with contextlib.suppress(QueueClosed):
            launched.put_nowait((count, started, token), force=True)

    def follow() -> None:
        ended = 0.0
        with contextlib.suppress(QueueClosed):
            for number, started, token in launched:
                # The stage itself reports a computation that fails.
                with contextlib.suppress(RuntimeError, ValueError):
                    jax.block_until_ready(token)
                started, ended = max(started, ended), time.perf_counter()
                for track in tracks:
                    timeline.span(track, meter.name, "device", started, ended, number - 1, number)

    worker.on_launch = on_launch
    coordinator.attach(launched)
    coordinator.start(ThreadRunner(follow, name=f"pipectl {meter.name} devices"))
