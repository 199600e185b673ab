"""Timing for the workloads: contenders take turns, so that a drifting machine slows them alike."""

import collections
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping

import anyio


def rates(contenders: Mapping[str, Callable[[], object]], items: int, rounds: int = 5) -> dict[str, float]:
    """Each contender's median items per second, after one turn each to warm up."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, contender in contenders.items():
            started = time.perf_counter()
            contender()
            seconds[name].append(time.perf_counter() - started)
    return {name: items / statistics.median(times[1:]) for name, times in seconds.items()}


def steady_rate(items: Iterator, warm: int, count: int) -> float:
    """Items a second over `count` items, after `warm` that wait for workers to start."""
    collections.deque(itertools.islice(items, warm), 0)
    started = time.perf_counter()
    collections.deque(itertools.islice(items, count), 0)
    return count / (time.perf_counter() - started)


def on_each_loop(pipe, expected: int, size=len, prefix: str = "") -> dict[str, Callable[[], object]]:
    """Contenders that consume `pipe` on asyncio and on trio, and check that it gave `expected` rows."""

    async def consume() -> None:
        rows = 0
        async with pipe.open() as run:
            async for item in run:
                rows += size(item)
        if rows != expected:
            raise RuntimeError(f"{rows} rows came out, not {expected}")

    return {
        f"{prefix}pipectl": functools.partial(anyio.run, consume),
        f"{prefix}trio pipectl": functools.partial(anyio.run, consume, backend="trio"),
    }
