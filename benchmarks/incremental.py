"""A day with one new file among 100,000 old ones, against listing them all, and against the first day."""

import os
import sys
import tempfile
import time
from pathlib import Path

from pipeline import Pipeline, sinks, sources

FILES = 100_000


def measure() -> dict[str, float]:
    opened: set[str] = set()
    sys.addaudithook(lambda event, args: opened.add(str(args[0])) if event == "open" else None)
    with tempfile.TemporaryDirectory() as folder:
        data, run = Path(folder, "data"), Path(folder, "run")
        data.mkdir()
        for number in range(FILES):
            (data / f"{number:06}.txt").write_text(f"{number}\n")
        pipe = Pipeline(sources.text(data, incremental=True)).write(sinks.jsonl(f"{folder}/out/"))

        def day(rows: int) -> float:
            opened.clear()
            started = time.perf_counter()
            if (written := pipe.run_sync(run_dir=run).written) != rows:
                raise RuntimeError(f"{written} rows were written in all, not {rows}")
            return time.perf_counter() - started

        first = day(FILES)
        (data / "0-new.txt").write_text("new\n")
        second = day(FILES + 1)
        read = sum(path.startswith(f"{data}/") for path in opened)
        started = time.perf_counter()
        for entry in os.scandir(data):
            entry.stat()
        listing = time.perf_counter() - started
        return {
            "first day: seconds": first,
            "one new file: seconds": second,
            "one new file: files opened": read,
            "one new file: times a bare scandir and stat": second / listing,
            "the list of files: MB": max(path.stat().st_size for path in run.glob("files/*")) / 1e6,
            "a checkpoint: bytes": max(path.stat().st_size for path in run.glob("checkpoints/*/*")),
        }
