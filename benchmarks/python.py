"""200 µs of pure Python an item, returning 64 KiB: two worker processes against one thread."""

import itertools
import multiprocessing
import statistics
import time

import numpy as np

from benchmarks.harness import steady_rate
from pipeline import Pipeline

WARM, ITEMS = 2000, 8000
SECONDS_PER_ITEM = 200e-6


def work(item: int, loops: int) -> np.ndarray:
    total = item
    for i in range(loops):
        total += i * i
    return np.full(64 << 10, total % 251, np.uint8)


def calibrate() -> int:
    def seconds() -> float:
        started = time.thread_time()
        work(0, 20_000)
        return time.thread_time() - started

    return round(20_000 * SECONDS_PER_ITEM / min(seconds() for _ in range(20)))


def alone(loops: int) -> float:
    return steady_rate((work(item, loops) for item in itertools.count()), WARM, ITEMS)


def measure() -> dict[str, float]:
    loops, runs = calibrate(), []
    pipe = Pipeline(range(10**9)).map(work, args={"loops": loops}, workers=2, runner="process")
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        for _ in range(5):
            baseline, limit = alone(loops), sum(pool.map(alone, [loops] * 2, chunksize=1))
            with pipe.open() as run:
                runs.append((baseline, steady_rate(run, WARM, ITEMS), limit / baseline))
    names = ("baseline", "pipectl", "limit: two processes that return nothing")
    return dict(zip(names, map(statistics.median, zip(*runs, strict=True)), strict=True))
