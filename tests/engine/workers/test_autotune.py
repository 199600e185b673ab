import itertools
import time

import anyio
import pytest

from pipeline import Pipeline
from pipeline.engine.workers import autotune as tuning
from pipeline.engine.workers import dispatch


def simulate(capacity, seconds, *, is_async=True, room=10**6, demand=lambda now: float("inf")):
    """The workers at each tick, with 10 ms calls of which `capacity(now)` can make progress at a time."""
    tuner, history = tuning.Tuner(is_async, 1), []
    for tick in range(int(seconds * 100)):
        now = tick / 100
        active = min(tuner.workers, demand(now))
        tuner.observe(now, min(active, capacity(now)), active / 100, room, False)
        history.append(tuner.workers)
    return history


@pytest.mark.parametrize("capacity", [5, 50, 300, 5000])
def test_it_reaches_the_full_rate_quickly_and_stays_near_what_is_needed(capacity):
    history, needed = simulate(lambda now: capacity, 60), min(capacity, tuning.MOST_TASKS)
    assert history[20] >= needed
    assert sum(min(workers, needed) for workers in history) > 0.95 * needed * len(history)
    assert sum(history[-1000:]) / 1000 < 2 * needed


def test_it_follows_a_change():
    history = simulate(lambda now: 10 if now < 10 else 500, 60)
    assert history[990] < 50 and history[-1] >= 500
    history = simulate(lambda now: 1000, 10, demand=lambda now: 3 if now < 5 else 1000)
    assert history[490] <= 12 and history[-1] >= 1000


def test_threads_stay_within_the_cores_and_shrink_if_they_take_turns(monkeypatch):
    monkeypatch.setattr(tuning, "cores", lambda: 24)
    assert max(simulate(lambda now: 100, 5, is_async=False)) == 24
    assert min(simulate(lambda now: 1, 10, is_async=False)) == 1


@pytest.mark.anyio
async def test_tasks_grow_and_keep_the_order():
    running = most = 0

    async def call(x):
        nonlocal running, most
        running += 1
        most = max(most, running)
        await anyio.sleep(0.04)
        running -= 1
        return x

    async with Pipeline(range(1500)).map(call, workers="auto").open() as run:
        assert [x async for x in run] == list(range(1500))
    assert most > 64


def test_large_items_hold_the_workers_down(monkeypatch):
    monkeypatch.setattr(dispatch, "WINDOW_BYTES", 1 << 20)

    async def call(x):
        await anyio.sleep(0.002)
        return bytes(200_000)

    assert Pipeline(range(150)).map(call, workers="auto").run_sync().stages["call"].workers <= 5


def noisy(x, rng):
    time.sleep(0.001)
    return x, rng.integers(1 << 30)


async def noisy_async(x, rng):
    await anyio.sleep(0.001)
    return x, rng.integers(1 << 30)


@pytest.mark.parametrize(
    ("function", "runner"), [(noisy, "thread"), (noisy, "process"), (noisy_async, "thread")]
)
def test_the_output_does_not_depend_on_the_changes(function, runner, monkeypatch, items):
    def pipe(**options):
        return Pipeline(range(200)).map(function, name="noisy", **options)

    expected, counts = items(pipe(workers=8)), itertools.cycle([1] * 3 + [3] * 3 + [2])
    monkeypatch.setattr(tuning, "cores", lambda: 3)
    monkeypatch.setattr(tuning.Tuner, "observe", lambda self, *given: setattr(self, "workers", next(counts)))
    assert items(pipe(workers="auto", runner=runner)) == expected
