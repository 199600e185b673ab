"""Timing for the workloads: contenders take turns, so that a drifting machine slows them alike."""

import statistics
import time
from collections.abc import Callable, Mapping


def rates(contenders: Mapping[str, Callable[[], object]], items: int, rounds: int = 5) -> dict[str, float]:
    """Each contender's median items per second, after one turn each to warm up."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, contender in contenders.items():
            started = time.perf_counter()
            contender()
            seconds[name].append(time.perf_counter() - started)
    return {name: items / statistics.median(times[1:]) for name, times in seconds.items()}
