"""200 µs of pure Python an item, returning 64 KiB: two worker processes against one thread."""

import time

import numpy as np

from benchmarks.harness import rates
from pipeline import Pipeline
from runners import Queue

ITEMS = 3000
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


def measure() -> dict[str, float]:
    loops = calibrate()

    def baseline() -> None:
        for item in range(ITEMS):
            work(item, loops)

    # The workers start once, as in a real run. Each turn ends its own supply of items, so that they have
    # nothing to work ahead on while the baseline is timed.
    supply: Queue[int] = Queue(ITEMS)
    pipe = Pipeline(supply).map(work, args={"loops": loops}, workers=2, runner="process")
    with pipe.open() as run:

        def pipectl() -> None:
            for item in range(ITEMS):
                supply.put_nowait(item)
            for _ in range(ITEMS):
                next(run)

        return rates({"baseline": baseline, "pipectl": pipectl}, ITEMS)


if __name__ == "__main__":
    print(measure())
