"""Integers through two tiny Python functions and a batch, against a bare generator."""

import numpy as np

from benchmarks.harness import on_each_loop, rates
from pipeline import Pipeline

ITEMS = 2_000_000


def increment(x):
    return x + 1


def keep(x):
    return x % 10 != 0


def by_hand():
    batch = []
    for x in range(ITEMS):
        x = increment(x)
        if keep(x):
            batch.append(x)
            if len(batch) == 256:
                yield np.array(batch)
                batch = []
    yield np.array(batch)


def measure() -> dict[str, float]:
    def numbers():
        yield from range(ITEMS)

    def contenders(source, prefix=""):
        return on_each_loop(
            Pipeline(source).map(increment).filter(keep).batch(256), ITEMS * 9 // 10, prefix=prefix
        )

    def baseline():
        return sum(map(len, by_hand()))

    return rates(
        {"baseline": baseline, **contenders(range(ITEMS)), **contenders(numbers, "generator ")}, ITEMS
    )
