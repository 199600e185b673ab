"""Timing for the workloads: contenders take turns, so that a drifting machine slows them alike."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping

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
