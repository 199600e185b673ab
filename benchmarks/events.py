"""Scalars written and flushed, against TensorBoard's own `EventFileWriter`."""

import statistics
import tempfile
import time

from pipeline.events import EventLog

TAGS = ("train/loss", "train/accuracy", "train/learning_rate", "train/gradient_norm")


def baseline(steps: int) -> float:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    with tempfile.TemporaryDirectory() as folder:
        # Its default queue of 10 would make the caller wait for the writer at every few events.
        writer = EventFileWriter(folder, max_queue_size=steps * len(TAGS))
        start = time.perf_counter()
        for step in range(steps):
            for tag in TAGS:
                summary = Summary(value=[Summary.Value(tag=tag, simple_value=step * 0.5)])
                writer.add_event(Event(wall_time=time.time(), step=step, summary=summary))
        writer.flush()
        elapsed = time.perf_counter() - start
        writer.close()
    return steps * len(TAGS) / elapsed


def pipectl(steps: int) -> tuple[float, float]:
    """Scalars a second, and the microseconds of the calling thread's processor time that each took."""
    with tempfile.TemporaryDirectory() as folder, EventLog(folder) as log:
        start, used = time.perf_counter(), time.thread_time()
        for step in range(steps):
            for tag in TAGS:
                log.scalar(tag, step * 0.5, step=step)
        used = time.thread_time() - used
        log.flush()
        elapsed = time.perf_counter() - start
        if log.dropped:
            raise RuntimeError(f"{log.dropped} events were dropped, so the rate means nothing")
    return steps * len(TAGS) / elapsed, used / (steps * len(TAGS)) * 1e6


def measure() -> dict[str, float]:
    runs = [(baseline(5_000), *pipectl(50_000)) for _ in range(5)]
    medians = map(statistics.median, zip(*runs, strict=True))
    return dict(zip(("baseline", "pipectl", "caller_microseconds"), medians, strict=True))
