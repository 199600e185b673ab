import time

import pytest

from pipeline import Pipeline
from pipeline.engine.workers.gil_yielder import GilYielder


@pytest.fixture
def rests(monkeypatch):
    taken, sleep = [], time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: (taken.append(seconds), sleep(seconds)))
    return taken


def test_a_worker_rests_only_when_the_loop_has_run_since_its_last_rest_began(rests):
    yielder = GilYielder(iter([1, 1, 1, 2, 3, 3]).__next__)
    counts = []
    for _ in range(6):
        yielder.offer(now := time.perf_counter())
        assert yielder.due > now
        counts.append(len(rests))
    assert counts == [1, 1, 1, 2, 3, 3]


STAGES = [
    lambda pipe: pipe.map(abs),
    lambda pipe: pipe.map(abs, workers=2),
    lambda pipe: pipe.flat_map(range),
]


@pytest.mark.anyio
@pytest.mark.parametrize("stage", STAGES)
async def test_workers_rest_for_the_callers_loop(stage, rests):
    async with stage(Pipeline(range(50))).open() as run:
        assert len([item async for item in run]) >= 50
    assert 0 in rests


@pytest.mark.parametrize("stage", STAGES)
def test_without_a_loop_they_never_do(stage, rests, items):
    assert len(items(stage(Pipeline(range(50))))) >= 50
    assert rests == []
