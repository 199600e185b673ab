"""Planted bottlenecks. Each costs many times what the rest does, so that a loaded machine cannot hide it."""

import hashlib
import json
import sys
import time

import anyio
import numpy as np
import pytest

from pipeline import Pipeline, Verdict, sinks

BLOCK = bytes(4 << 20)


def quick(x):
    return x


def sleepy(x):
    time.sleep(0.01)
    return x


def spin(x):
    until = time.thread_time() + 0.01
    while time.thread_time() < until:
        sum(range(500))
    return x


def hashing(x):
    hashlib.blake2b(BLOCK)
    return x


def found(pipe):
    stats = pipe.run_sync()
    assert stats.bottleneck == stats.verdict.stage
    return stats.verdict.stage, stats.verdict.cause


def test_a_slow_source_is_not_hidden_by_the_work_of_its_reader():
    def numbers():
        for n in range(20):
            time.sleep(0.02)
            yield n

    assert found(Pipeline(numbers).map(sleepy).batch(2)) == ("python", "source")


def test_a_slow_async_call(tmp_path):
    async def fetch(x):
        await anyio.sleep(0.03)
        return x

    stats = Pipeline(range(40)).map(quick).map(fetch, workers=4).batch(4).run_sync(run_dir=tmp_path)
    assert str(stats.verdict).startswith("bottleneck: fetch (busy ")
    assert "raise workers above 4" in stats.verdict.advice and stats.verdict.device_wait is None
    assert Verdict(**json.loads((tmp_path / "summary.json").read_text())["verdict"]) == stats.verdict


@pytest.mark.skipif(sys.platform != "linux", reason="needs the threads' CPU clocks")
@pytest.mark.parametrize(
    ("function", "workers", "cause"), [(spin, 1, "gil"), (spin, 3, "gil"), (hashing, 1, "workers")]
)
def test_computing_with_and_without_the_gil(function, workers, cause):
    with Pipeline(range(10**6)).map(function, workers=workers).batch(4).open() as run:
        while run.stats().seconds < 1:
            next(run)
    verdict = run.stats().verdict
    assert (verdict.stage, verdict.cause) == (function.__name__, cause)
    assert ("runner: process" in verdict.advice) == (cause == "gil")


@pytest.mark.parametrize("workers", [1, 2])
def test_a_slow_map_fused_with_fast_ones(workers):
    pipe = Pipeline(range(50))
    for function in (quick, sleepy, quick):
        pipe = pipe.map(function, workers=workers)
    assert found(pipe) == ("sleepy", "workers")


def test_a_slow_sink(tmp_path, monkeypatch):
    from pipeline.sinks.file_writer import FileWriter

    write = FileWriter.write
    monkeypatch.setattr(FileWriter, "write", lambda *given: write(*sleepy(given)))
    pipe = Pipeline({"n": np.arange(80)}).map(quick).batch(2).write(sinks.jsonl(tmp_path / "out.jsonl"))
    assert found(pipe) == ("write", "sink")


def test_a_slow_consumer():
    with Pipeline(range(30)).map(quick).open() as run:
        for item in run:
            sleepy(item)
    stats = run.stats()
    assert (stats.verdict.stage, stats.verdict.cause) == (None, "consumer")
    assert stats.bottleneck in stats.stages


def test_a_slow_first_call_is_not_the_bottleneck():
    def loads_a_model(x):
        time.sleep(0.6 if x == 0 else 0.001)
        return x

    assert found(Pipeline(range(40)).map(loads_a_model).map(sleepy))[0] == "sleepy"


def training(pipe, step):
    return pipe.batch(4).train(step, state=np.zeros((), np.float32))


@pytest.mark.device
def test_a_slow_step():
    import jax

    def step(state, batch, key):
        jax.debug.callback(lambda: time.sleep(0.04))
        return state + 1, {"state": state}

    verdict = training(Pipeline(np.arange(80)).map(quick), step).run_sync().verdict
    assert (verdict.stage, verdict.cause) == ("train", "device")
    assert verdict.device_wait < 0.3


@pytest.mark.device
def test_slow_data_starves_the_device_however_long_compiling_takes():
    def step(state, batch, key):
        time.sleep(1.2)
        return state + 1, {}

    verdict = training(Pipeline(np.arange(80)).map(sleepy), step).run_sync().verdict
    assert verdict.stage == "sleepy"
    assert verdict.device_wait > 0.5
