"""How late a 1 ms timer fires on the caller's loop (p99, in ms) while a function holds the GIL: in a plain
thread, which is the baseline, and in a pipeline's map. Lower is better.
"""

import statistics
import threading
import time

import anyio

from benchmarks.python import calibrate
from pipeline import Pipeline

TICK, SETTLE, SECONDS, ROUNDS = 0.001, 0.2, 1.5, 3


def work(item: int, loops: int) -> int:
    """About 200 µs. It makes no array, since NumPy lets go of the GIL as it fills one."""
    for i in range(loops):
        item += i * i
    return item


async def lateness() -> list[float]:
    """In milliseconds."""
    await anyio.sleep(SETTLE)
    late, end = [], time.perf_counter() + SECONDS
    while (asleep := time.perf_counter()) < end:
        await anyio.sleep(TICK)
        late.append(1000 * (time.perf_counter() - asleep - TICK))
    return late


async def idle(loops: int) -> tuple[list[float], int]:
    return await lateness(), 0


async def beside_thread(loops: int) -> tuple[list[float], int]:
    stop, items = threading.Event(), 0

    def spin() -> None:
        nonlocal items
        while not stop.is_set():
            work(items, loops)
            items += 1

    (thread := threading.Thread(target=spin)).start()
    try:
        return await lateness(), items
    finally:
        stop.set()
        thread.join()


async def beside_map(loops: int) -> tuple[list[float], int]:
    items = 0

    async def consume(run) -> None:
        nonlocal items
        async for _ in run:
            items += 1

    pipe = Pipeline(range(10**9)).map(work, args={"loops": loops})
    async with pipe.open() as run, anyio.create_task_group() as tasks:
        tasks.start_soon(consume, run)
        late = await lateness()
        tasks.cancel_scope.cancel()
    return late, items


def measure() -> dict[str, float]:
    """The map's items are counted too, since a timer is easily kept on time by doing less work."""
    figures, loops = {}, calibrate()
    cases = {"idle": idle, "baseline": beside_thread, "pipectl": beside_map}
    for prefix, backend in (("", "asyncio"), ("trio ", "trio")):
        late, items = {name: [] for name in cases}, dict.fromkeys(cases, 0)
        for _ in range(ROUNDS):
            for name, case in cases.items():
                found, done = anyio.run(case, loops, backend=backend)
                late[name] += found
                items[name] += done
        figures |= {prefix + name: statistics.quantiles(late[name], n=100)[-1] for name in cases}
        figures[f"{prefix}map's items over the thread's"] = items["pipectl"] / items["baseline"]
    return figures
