"""A 10 ms sleep for each item, 256 at a time and in order, against 256 tasks written by hand."""

import functools

import anyio

from benchmarks.harness import on_each_loop, rates
from pipeline import Pipeline

ITEMS = 40_000
WORKERS = 256


async def call(x):
    await anyio.sleep(0.01)
    return x


async def by_hand():
    numbers, results = iter(range(ITEMS)), [None] * ITEMS

    async def work():
        for x in numbers:
            results[x] = await call(x)

    async with anyio.create_task_group() as tasks:
        for _ in range(WORKERS):
            tasks.start_soon(work)


def measure() -> dict[str, float]:
    contenders = {
        "baseline": functools.partial(anyio.run, by_hand),
        "trio baseline": functools.partial(anyio.run, by_hand, backend="trio"),
        **on_each_loop(Pipeline(range(ITEMS)).map(call, workers=WORKERS), ITEMS, size=lambda item: 1),
    }
    return rates(contenders, ITEMS, rounds=3)
