"""60,000 rows of 784 bytes, shuffled into batches, against a loop over `numpy.take`."""

import numpy as np

from benchmarks.harness import on_each_loop, rates
from pipeline import Pipeline

ROWS = 60_000
EPOCHS = 40


def measure() -> dict[str, float]:
    rng = np.random.default_rng(0)
    data = rng.integers(0, 256, (ROWS, 784), np.uint8)

    def by_hand():
        for _ in range(EPOCHS):
            order = rng.permutation(ROWS)
            for start in range(0, ROWS, 256):
                yield np.take(data, order[start : start + 256], axis=0)

    pipe = Pipeline(data, shuffle=True, epochs=EPOCHS).batch(256)
    return rates(
        {"baseline": lambda: sum(map(len, by_hand())), **on_each_loop(pipe, ROWS * EPOCHS)}, ROWS * EPOCHS
    )
