"""An MLP 784-512-512-10 behind `serve`, with 128 callers, against one jitted call per request in a thread.

Figures are calls per second. Then calls are offered at twice the rate that was reached, without waiting for
answers: the excess must be refused, and memory must stay flat.
"""

import contextlib
import statistics
import time

import anyio
import jax
import numpy as np
import psutil

from benchmarks.train import init, logits
from pipeline import Overloaded, serve

CALLERS, SECONDS, ROUNDS, OVERLOAD_SECONDS = 128, 1.0, 3, 6
ROWS = [{"image": row} for row in np.random.default_rng(0).integers(0, 256, (CALLERS, 784), np.uint8)]


def classify(params, batch):
    return {"logits": logits(params, batch["image"])}


def served(params, example):
    return serve(classify, state=params, example=example, buckets=[1, 8, 32, 64])


async def closed_loop(model) -> float:
    """Each caller asks again as soon as it has its answer."""
    calls, started = 0, time.perf_counter()

    async def caller(row):
        nonlocal calls
        while time.perf_counter() < started + SECONDS:
            await model(row)
            calls += 1

    async with anyio.create_task_group() as group:
        for row in ROWS:
            group.start_soon(caller, row)
    return calls / (time.perf_counter() - started)


async def compare(params, compilations) -> dict[str, float]:
    jitted = jax.jit(classify)

    def alone(row):
        return np.asarray(jitted(params, {"image": row["image"][None]})["logits"])[0]

    expected = alone(ROWS[0])
    async with served(params, ROWS[0]) as model:
        np.testing.assert_allclose((await model(ROWS[0]))["logits"], expected, atol=1e-2)
        before = len(compilations)
        rounds = [
            (await closed_loop(lambda row: anyio.to_thread.run_sync(alone, row)), await closed_loop(model))
            for _ in range(ROUNDS)
        ]
    baseline, pipectl = map(statistics.median, zip(*rounds, strict=True))
    return {
        "baseline": baseline,
        "pipectl": pipectl,
        "batch fill": model.stats().fill,
        "p99 latency, ms": 1000 * model.stats().latency["p99"],
        "compilations after entry": len(compilations) - before,
    }


async def overload(params) -> dict[str, float]:
    """A request has 16 images here, or starting the callers' tasks would be the limit, not the model."""
    memory, request = [], {"image": np.stack([row["image"] for row in ROWS[:16]])}
    async with served(params, request) as model, anyio.create_task_group() as group:
        capacity = await closed_loop(lambda row: model(request))
        before, offered, started = model.stats().answered, 0, time.perf_counter()

        async def call():
            with contextlib.suppress(Overloaded):
                await model(request)

        while (elapsed := time.perf_counter() - started) < OVERLOAD_SECONDS:
            for _ in range(min(CALLERS, int(2 * capacity * elapsed) - offered)):
                group.start_soon(call)
                offered += 1
            if elapsed > len(memory) + 1:
                memory.append(psutil.Process().memory_info().rss)
            await anyio.sleep(0.001)
    stats = model.stats()
    return {
        "overload: offered over capacity": offered / elapsed / capacity,
        "overload: answered over capacity": (stats.answered - before) / elapsed / capacity,
        "overload: share refused": stats.refused / offered,
        "overload: p99 latency, ms": 1000 * stats.latency["p99"],
        "overload: growth after 1 s, MB": (memory[-1] - memory[0]) / 1e6,
    }


def measure() -> dict[str, float]:
    compilations = []

    def note(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            compilations.append(details)

    jax.monitoring.register_event_duration_secs_listener(note)
    params = jax.device_put(init(jax.random.key(0))[0])
    on_trio = anyio.run(compare, params, compilations, backend="trio")
    return {
        **anyio.run(compare, params, compilations),
        **{f"trio {name}": value for name, value in on_trio.items()},
        **anyio.run(overload, params),
    }
