"""Random pipelines against a plain sequential reference, and resumed at every position."""

import collections
import itertools
import random
import time

import anyio
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline import Pipeline
from pipeline.testing import check_resume

FUNCTIONS = {
    "map": lambda x: (x * 7 + 1) % 1000,
    "filter": lambda x: x % 3 != 0,
    "flat_map": lambda x: [x + child for child in range(x % 4)],
}
REFERENCE = {
    "map": lambda items, _: list(map(FUNCTIONS["map"], items)),
    "filter": lambda items, _: list(filter(FUNCTIONS["filter"], items)),
    "flat_map": lambda items, _: list(itertools.chain.from_iterable(map(FUNCTIONS["flat_map"], items))),
    "tolerant": lambda items, n: [x for x in items if x % (n + 1)],
    "batch": lambda items, n: [sum(items[i : i + n]) for i in range(0, len(items), n)],
    "drop": lambda items, n: items[: len(items) // n * n],
    "pad": lambda items, _: items,
    "timed": lambda items, _: items,
    "take": lambda items, n: items[: n * 5],
    "skip": lambda items, n: items[n:],
    "prefetch": lambda items, _: items,
}
RANDOM = ["draw", "shuffle_buffer"]
WORKERS = ["one", "threads", "tasks"]


def source_of(kind, length):
    def plain():
        yield from range(length)

    async def asynchronous():
        for x in range(length):
            yield x

    return {
        "range": range(length),
        "list": list(range(length)),
        "array": np.arange(length),
        "plain": plain,
        "async": asynchronous,
    }[kind]


def add_function(pipe, action, function, workers, jitter=False, **options):
    def call(x, rng):
        time.sleep(random.random() * 5e-4 * jitter)
        return function(x, rng)

    async def call_async(x, rng):
        await anyio.sleep(random.random() * 5e-4 * jitter)
        return function(x, rng)

    # The same name either way, since a position remembers its functions by name.
    chosen = call_async if workers == "tasks" else call
    chosen.__name__ = "call"
    return getattr(pipe, action)(chosen, workers=1 if workers == "one" else 3, **options)


def add(pipe, kind, n, workers, ordered=True):
    if kind in FUNCTIONS:
        return add_function(
            pipe, kind, lambda x, _: FUNCTIONS[kind](x), workers, not ordered, ordered=ordered
        )
    return {
        "tolerant": lambda: add_function(
            pipe,
            "map",
            lambda x, _: x + 0 // (x % (n + 1)),
            workers,
            not ordered,
            max_errors="unlimited",
            ordered=ordered,
        ),
        "draw": lambda: add_function(pipe, "map", lambda x, rng: int(rng.integers(1000)), workers),
        "batch": lambda: pipe.batch(n).map(lambda batch: int(batch.sum())),
        "drop": lambda: pipe.batch(n, last="drop").unbatch(),
        "pad": lambda: pipe.map(lambda x: {"x": x}).batch(n, last="pad").unbatch().map(lambda row: row["x"]),
        "timed": lambda: pipe.batch(n, timeout=2e-4).unbatch(),
        "take": lambda: pipe.take(n * 5),
        "skip": lambda: pipe.skip(n),
        "prefetch": lambda: pipe.prefetch(n),
        "shuffle_buffer": lambda: pipe.shuffle_buffer(n + 1),
    }[kind]()


def stages_of(kinds, most):
    workers = st.sampled_from(WORKERS)
    return st.lists(st.tuples(st.sampled_from(kinds), st.integers(1, 5), workers, workers), max_size=most)


SOURCES = st.sampled_from(["range", "list", "array", "plain", "async"])
SHARDS = st.sampled_from([(0, 1), (0, 1), (0, 2), (2, 3)])


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@settings(max_examples=100)
@given(SOURCES, st.integers(0, 300), st.integers(1, 3), SHARDS, stages_of(list(REFERENCE), 6))
def test_a_random_pipeline_equals_the_reference(backend, source, length, epochs, shard, stages):
    pipe = Pipeline(source_of(source, length), epochs=epochs, shard=shard)
    expected = list(range(length))[shard[0] :: shard[1]] * epochs
    for kind, n, workers, _ in stages:
        pipe, expected = add(pipe, kind, n, workers), REFERENCE[kind](expected, n)

    async def main():
        async with pipe.open() as run:
            return [item async for item in run], run

    got, run = anyio.run(main, backend=backend)
    assert got == expected
    assert run.stats().items == len(expected)


@settings(max_examples=60)
@given(SOURCES, st.integers(0, 9), st.booleans(), SHARDS, stages_of([*REFERENCE, *RANDOM], 5))
def test_a_random_pipeline_resumes_at_every_position_with_other_workers(
    source, length, shuffle, shard, stages
):
    pipe = other = Pipeline(source_of(source, length), epochs=2, shuffle=shuffle, shard=shard)
    for kind, n, workers, other_workers in stages:
        pipe, other = add(pipe, kind, n, workers), add(other, kind, n, other_workers)
    check_resume(pipe, resume_with=other)


@settings(max_examples=15)
@given(stages_of([*FUNCTIONS, "tolerant", "pad", "timed", "prefetch", "shuffle_buffer"], 4))
def test_unordered_stages_lose_and_repeat_nothing_at_any_position(stages):
    pipe = other = add(Pipeline(range(12)), "map", 0, "threads", ordered=False)
    expected = REFERENCE["map"](range(12), 0)
    for kind, n, workers, other_workers in stages:
        pipe, other = (
            add(pipe, kind, n, workers, ordered=False),
            add(other, kind, n, other_workers, ordered=False),
        )
        expected = REFERENCE.get(kind, lambda items, _: items)(expected, n)
    assert collections.Counter(check_resume(pipe, resume_with=other, ordered=False)) == collections.Counter(
        expected
    )
