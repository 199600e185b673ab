"""Five days of new files, with SIGKILLs between and during them, give each row once.

A job kills itself at a row, or just after a checkpoint has been committed and before its parts are published.
In a bucket it is also killed at a write that the store has not got. `PIPECTL_KILLS` asks for more of those.
"""

import itertools
import json
import os
import random
import signal
import subprocess
import sys

import fsspec
import pytest

from pipeline import Pipeline, sinks, sources

JOB = """
import os, signal, sys
from pipeline.sinks.file_writer import FileWriter
from tests.sources.incremental.test_killed_days import job

root, at = sys.argv[1], sys.argv[2]
commit, write = FileWriter.commit, FileWriter.write

def die_if(condition):
    if condition:
        os.kill(os.getpid(), signal.SIGKILL)

id_of = lambda row: str(row["id"])
FileWriter.commit = lambda self: die_if(at == "end" and self._ending) or commit(self)
FileWriter.write = lambda self, rows, keys: write(self, rows, keys) or die_if(at in map(id_of, rows))
job(root).run_sync(run_dir=f"{root}/run")
"""
SOAK_DAYS = int(os.environ.get("PIPECTL_KILLS", "0")) // 4


def check(row):
    if row["id"] % 17 == 3:
        raise ValueError("a bad row")
    return row


def job(root):
    pipe = Pipeline(sources.jsonl(f"{root}/data", incremental=True)).map(check, max_errors="unlimited")
    return pipe.write(sinks.jsonl(f"{root}/out/", part_rows=13)).checkpoint(every=15, keep=2)


class Days:
    def __init__(self, root):
        self.root = root
        self.files, self.path = fsspec.url_to_fs(root, skip_instance_cache=True, use_listings_cache=False)
        self.files.makedirs(f"{self.path}/data", exist_ok=True)
        self.rng = random.Random(os.environ.get("PIPECTL_SEED", ""))
        self.total = 0
        self.published = {}

    def arrive(self, count):
        for _ in range(count):
            rows = range(self.total, self.total + 6)
            text = "".join(json.dumps({"id": number}) + "\n" for number in rows)
            # Names rise within a day, so that a row's number says when it is read, and fall between days.
            name = f"{10**6 - self.total // 6 // count * count}-{self.total:06}.jsonl"
            self.files.pipe(f"{self.path}/data/{name}", text.encode())
            self.total += 6

    def start(self, at):
        return subprocess.Popen([sys.executable, "-c", JOB, self.root, str(at)])

    def killed(self, at):
        assert self.start(at).wait(60) == -signal.SIGKILL

    def finish(self):
        job(self.root).run_sync(run_dir=f"{self.root}/run")
        parts = self.files.cat(self.files.glob(f"{self.path}/out/part-*"))
        assert parts.items() >= self.published.items()
        self.published = parts
        written = [json.loads(line)["id"] for data in parts.values() for line in data.splitlines()]
        assert sorted(written) == [number for number in range(self.total) if number % 17 != 3]
        with Pipeline(sources.rejected(f"{self.root}/run")).open() as run:
            assert sorted(row["id"] for row in run) == list(range(3, self.total, 17))


def five_days(days):
    days.arrive(4)
    days.killed(at=22)
    days.arrive(4)  # Between a kill and its resume.
    days.killed(at="end")
    days.arrive(4)
    days.killed(at=48)  # Before this day's first checkpoint, with yesterday's last part just published.
    days.finish()
    days.arrive(4)
    days.killed(at=94)
    days.finish()
    days.arrive(4)
    days.killed(at="end")
    days.finish()
    days.finish()


def test_on_a_disk(tmp_path):
    five_days(Days(str(tmp_path)))


def test_in_a_bucket(bucket):
    five_days(Days(bucket.url))


def test_files_that_come_during_a_run_are_read_by_the_next(tmp_path):
    days = Days(str(tmp_path))
    days.arrive(2)
    with job(days.root).open(run_dir=tmp_path / "run") as run:
        next(run)
        days.arrive(2)
        assert max(row["id"] for row in run) == 11
    days.finish()


@pytest.mark.skipif(not SOAK_DAYS, reason="set PIPECTL_KILLS, as `make soak` does")
def test_kills_at_any_write_to_a_bucket(bucket):
    days = Days(bucket.url)
    for _ in range(SOAK_DAYS):
        days.arrive(days.rng.randrange(4))
        writes, fatal = itertools.count(), days.rng.randrange(45)
        process = days.start(at=None)

        def fault(request, process=process, writes=writes, fatal=fatal):
            if request.command not in ("GET", "HEAD") and next(writes) == fatal:
                process.kill()

        bucket.proxy.fault = fault
        assert process.wait(60) in (0, -signal.SIGKILL) or not days.total
        bucket.proxy.fault = lambda request: None
        if days.total and days.rng.random() < 0.3:
            days.finish()
    days.finish()
