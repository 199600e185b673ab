"""The train workload with `timeline=True`, against the same without. Writing the file is part of the time."""

import tempfile

from benchmarks import train
from benchmarks.harness import rates


def measure() -> dict[str, float]:
    pipe = train.training(train.data())

    def run(timeline: bool) -> None:
        with tempfile.TemporaryDirectory() as folder:
            pipe.run_sync(run_dir=folder, timeline=timeline)

    return rates({"baseline": lambda: run(False), "pipectl": lambda: run(True)}, train.WARM + train.STEPS)
