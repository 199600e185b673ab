"""Lanes before a device, and with readers that workers or a cluster run."""

import dataclasses
import itertools
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from pipeline import DefinitionError, Pipeline, sinks, sources
from pipeline.sources import file_source


def rows(count=30, **options):
    return Pipeline({"id": np.arange(count)}, lanes=4, shuffle=True, **options).filter(
        lambda row: row["id"] % 5
    )


def ids(batches):
    return [np.asarray(batch["id"]).tolist() for batch in batches]


def add_up(total, batch, key):
    return total * 3 + (batch["id"] * batch["valid"] * np.arange(1, 9)).sum(), {}


@pytest.mark.device
def test_to_device_gives_the_joined_batches(items):
    pipe = rows().batch(8, last="pad")
    assert ids(items(pipe.to_device(device="cpu"))) == ids(items(pipe))
    with pytest.raises(DefinitionError, match="cannot come after to_device"):
        pipe.to_device().write(sinks.jsonl("-")).run_sync()


@pytest.mark.device
def test_training_resumes_with_lanes(tmp_path):
    def state(steps, **options):
        pipe = rows(epochs=3).batch(8, last="pad").train(add_up, state=0, steps=steps, device="cpu")
        with pipe.open(**options) as run:
            list(run)
            return int(run.state)

    state(4, run_dir=tmp_path)
    assert state(8, run_dir=tmp_path) == state(8)


@pytest.mark.device
def test_lanes_predict_with_one_model(items):
    made = []
    pipe = rows().batch(8, last="pad")
    scored = items(
        pipe.predict(lambda w, batch: {"id": w * batch["id"]}, init=lambda key: made.append(1) or 2)
    )
    assert ids(scored) == [(2 * batch["id"][batch["valid"]]).tolist() for batch in items(pipe)]
    assert len(made) <= 2


def number_in(row):
    return {"id": int(row["data"])}


@pytest.mark.parametrize("runner", ["thread", "process"])
def test_workers_read_the_files_of_every_lane(items, tmp_path, runner):
    for number in range(24):
        (tmp_path / f"{number:02}.txt").write_text(str(number))
    pipe = Pipeline(sources.files(tmp_path), lanes=4).map(number_in, workers=2, runner=runner).batch(4)
    assert ids(items(pipe)) == np.arange(24).reshape(6, 4).tolist()


def wide(number):
    return {"id": number, "x": np.full(50_000, number)}


@pytest.mark.parametrize("runner", ["thread", "process"])
def test_workers_read_the_disk_cache_for_every_lane(items, tmp_path, runner):
    pipe = Pipeline(range(24), lanes=4, epochs=2).map(wide).cache(tmp_path, version=1)
    for _ in range(2):
        batches = items(pipe.map(dict, workers=2, runner=runner).batch(4))
        in_order = np.arange(24).reshape(6, 4).tolist()
        assert ids(batches[:6]) == in_order
        # In a later epoch, the lanes get each four records in another order.
        assert [sorted(batch) for batch in ids(batches[6:])] == in_order
        assert all((batch["x"] == batch["id"][:, None]).all() for batch in batches)


@pytest.mark.parametrize("shuffle", [False, True])
def test_lanes_with_their_own_parquet_files_change_shards(items, tmp_path, monkeypatch, shuffle):
    monkeypatch.setattr(file_source, "SMALL_BYTES", 0)
    monkeypatch.setattr(file_source, "_LEAST_LANE_BYTES", 64)
    for part, numbers in enumerate(np.arange(1000, 3000).reshape(8, -1)):
        pyarrow.parquet.write_table(
            pa.table({"id": numbers}), tmp_path / f"{part}.parquet", row_group_size=100
        )
    pipe = Pipeline(sources.parquet(tmp_path, shuffle_bytes=4096), lanes=4, shuffle=shuffle).batch(40)
    unbroken = ids(items(pipe))
    assert sorted(itertools.chain(*unbroken)) == list(range(1000, 3000))
    positions = []
    for index in range(4):
        with dataclasses.replace(pipe, shard=(index, 4)).open() as run:
            assert ids(itertools.islice(run, 7)) == [batch[10 * index :][:10] for batch in unbroken[:7]]
            positions.append(run.position())
    assert ids(items(pipe, position=positions)) == unbroken[7:]


def test_the_command_runs_and_checks_a_pipeline_with_lanes(tmp_path):
    (tmp_path / "rows.csv").write_text("id\n" + "".join(f"{number}\n" for number in range(20)))
    (tmp_path / "p.yaml").write_text(
        "source: {csv: rows.csv}\nlanes: 4\nstages: [batch: 8]\nsink: {jsonl: out/}\n"
    )
    for words in (["check"], ["run", "--shard", "0/2"], ["run", "--shard", "1/2"]):
        command = [sys.executable, "-m", "pipeline", words[0], "p.yaml", *words[1:]]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    assert [len(file.read_text().splitlines()) for file in sorted(tmp_path.glob("out/*.jsonl"))] == [5] * 4
