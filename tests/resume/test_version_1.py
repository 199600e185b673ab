"""What format 1 stored must resume in every later release. Never regenerate or edit `version_1/`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest

from pipeline import Pipeline, load_state, sources

STORED = Path(__file__).with_name("version_1")
OTHER_PYTHON = sys.version_info[:2] != (3, 11)  # Its bytecode is not that which was stored.


def numbers():
    yield from range(30)


def words(n):
    return {"tokens": [n] * (n % 5 + 1)}


def twice(n):
    return [n, -n]


PIPELINES = {
    "generator": Pipeline(numbers, shuffle=True, epochs=2)
    .flat_map(twice)
    .batch(3)
    .unbatch()
    .skip(2)
    .take(70),
    "unordered": Pipeline(range(30)).map(abs, workers=2, ordered=False).shuffle_buffer(5),
    "mix": Pipeline(sources.mix([range(20), range(100, 120)], weights=[1, 2]), shuffle=True),
    "concat and zip": Pipeline(sources.zip([sources.concat([range(9), range(9)]), range(18)])),
    "bucket": Pipeline(range(60)).map(words).bucket([2, 5], 3),
    "pack": Pipeline(range(60)).map(words).pack(8),
    "streamed csv": Pipeline(sources.csv(STORED / "rows.csv", shuffle_bytes=100), shuffle=True).take(30),
}


def as_json(items):
    return json.loads(json.dumps(items, default=lambda array: array.tolist()))


@pytest.mark.parametrize("name", PIPELINES)
def test_a_position_of_version_1_resumes(name, items):
    stored = json.loads((STORED / "positions.json").read_text())[name]
    position = bytes.fromhex(stored["position"])
    found = as_json(items(PIPELINES[name], position=position, accept_changes=OTHER_PYTHON))
    assert (sorted(found) == sorted(stored["rest"])) if name == "unordered" else found == stored["rest"]


@pytest.mark.parametrize("job", ["data", pytest.param("train", marks=pytest.mark.device)])
def test_a_run_folder_of_version_1_resumes(job, tmp_path):
    def finish(name, stopped):
        folder = shutil.copytree(STORED, tmp_path / name, ignore=shutil.ignore_patterns("stopped-*"))
        if stopped:
            shutil.copytree(STORED / f"stopped-{job}", folder, dirs_exist_ok=True)
        command = [sys.executable, "-m", "pipeline", "run", f"{job}.yaml", "--run-dir", "run"]
        command += ["--accept-changes"] * OTHER_PYTHON
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert ("resuming after" in done.stderr) == stopped
        summary = json.loads((folder / "run/summary.json").read_text())
        return folder, [summary[name] for name in ("status", "read", "written", "steps", "rejected")]

    (resumed, counts), (unbroken, expected) = finish("resumed", True), finish("unbroken", False)
    assert counts == expected
    if job == "train":
        np.testing.assert_allclose(
            load_state(resumed / "run")["w"], load_state(unbroken / "run")["w"], atol=1e-4
        )
    else:
        assert (resumed / "out/rows.jsonl").read_bytes() == (unbroken / "out/rows.jsonl").read_bytes()
        tables = [pyarrow.parquet.read_table(folder / "out/parts") for folder in (resumed, unbroken)]
        assert tables[0].equals(tables[1])
