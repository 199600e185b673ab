"""Kill a job that drops repeats and routes its rows, on a disk and in a bucket.

`PIPECTL_KILLS` is the number of kills in each place, for `make soak`.
"""

import json
import os
import random
import signal
import subprocess
import sys

import pytest

KILLS = int(os.environ.get("PIPECTL_KILLS", "2"))
JOB = """
import os, signal, sys, threading, time
from pipeline import Pipeline, sinks

class Notes:
    def __init__(self):
        self.rows = []

    def __call__(self, row):
        self.rows.append(row)
        if row == int(sys.argv[2]):
            threading.Timer(float(sys.argv[3]), os.kill, [os.getpid(), signal.SIGKILL]).start()
        time.sleep(0.0005)

    def flush(self):
        with open("notes", "a") as file:
            file.write("".join(f"\\n{row} " for row in self.rows))
        self.rows = []

root = sys.argv[1]
pipe = Pipeline([n // 2 if n % 2 else n // 5 for n in range(1200)]).unique().batch(7).write(
    sinks.jsonl(f"{root}/even", where=lambda n: n % 2 == 0, part_rows=70),
    sinks.jsonl(f"{root}/fifths", where=lambda n: n % 5 == 0, part_every=0.2),
    sinks.function(Notes, where=lambda n: n % 3 == 0),
)
stats = pipe.checkpoint(every=15).run_sync(run_dir=f"{root}/run", accept_changes=True)
print(stats.written, stats.unrouted, stats.stages["unique"].filtered)
"""


@pytest.mark.parametrize("remote", [False, True])
def test_each_file_gets_its_rows_once_and_the_function_at_least_once(remote, tmp_path, request):
    bucket = request.getfixturevalue("bucket") if remote else None
    rng, kills, rounds = random.Random(0), 0, 0
    while kills < KILLS:
        (folder := tmp_path / str(rounds := rounds + 1)).mkdir()
        (folder / "job.py").write_text(JOB)
        root = f"{bucket.url}/{rounds}" if remote else folder
        for row in [*sorted(rng.sample(range(0, 540, 3), min(KILLS, 4))), -1]:
            command = [sys.executable, "job.py", f"{root}", str(row), str(rng.choice([0, rng.random() / 30]))]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
            assert done.returncode in (0, -signal.SIGKILL), done.stderr
            kills += bool(done.returncode)
        for name, step in (("even", 2), ("fifths", 5)):
            if remote:
                parts = bucket.contents(f"{rounds}/{name}")
            else:
                parts = {file.name: file.read_bytes() for file in (folder / name).iterdir()}
            lines = b"".join(parts[part] for part in sorted(parts) if part.startswith("part-")).split()
            assert [*map(json.loads, lines)] == [*range(0, 600, step)]
        assert {*map(int, (folder / "notes").read_text().split())} >= {*range(0, 600, 3)}
        assert done.stdout.split() == ["440", "160", "600"]
