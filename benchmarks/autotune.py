"""`workers="auto"` on the async and images workloads. Each baseline is the best of several fixed settings."""

import functools
import tempfile
from pathlib import Path

import anyio

from benchmarks import async_calls, images
from benchmarks.harness import rates
from pipeline import Pipeline, sources
from runners.cores import cores


async def consume(pipe: Pipeline) -> None:
    async with pipe.open() as run:
        async for _ in run:
            pass


def compare(name: str, make, settings, items: int) -> dict[str, float]:
    contenders = {each: functools.partial(anyio.run, consume, make(each)) for each in [*settings, "auto"]}
    found = rates(contenders, items, rounds=3)
    auto = found.pop("auto")
    figures = {f"{name}with {workers} workers": rate for workers, rate in found.items()}
    return {**figures, f"{name}baseline": max(found.values()), f"{name}pipectl": auto}


def calls(workers):
    return Pipeline(range(async_calls.ITEMS)).map(async_calls.call, workers=workers)


def photos(folder, workers):
    files = Pipeline(sources.files(folder), epochs=images.EPOCHS)
    return files.decode_image("data", size=images.SIDE, workers=workers).batch(images.BATCH)


def measure() -> dict[str, float]:
    figures = compare("", calls, [256, 512, 1024, 2048], async_calls.ITEMS)
    with tempfile.TemporaryDirectory() as name:
        images.write_photos(Path(name))
        settings = sorted({max(1, cores() // 2), cores(), 2 * cores()})
        make = functools.partial(photos, name)
        return figures | compare("images ", make, settings, images.FILES * images.EPOCHS)
