"""Real processes on 127.0.0.1 are killed, and go on in other numbers with only a bucket between them."""

import dataclasses
import json
import runpy
import shutil
import signal
import sys
import types
from pathlib import Path

import pytest

from pipeline import CheckpointError, load, load_state
from pipeline.checkpoint.catalog import number_of
from pipeline.checkpoint.store import RunFolder
from pipeline.storage.paths import locate

pytestmark = pytest.mark.device
HERE = Path(__file__).parent
job = types.SimpleNamespace(**runpy.run_path(str(HERE / "lanes_job.py")))


@pytest.fixture
def in_turn(launch, bucket, tmp_path, monkeypatch):
    """Runs a job on each number of hosts in turn, kills all but the last, and returns the final summary."""

    def run(kind, lanes, counts, pause):
        folder = RunFolder(locate(f"{bucket.url}/run", "a run folder"))
        for turn, count in enumerate(counts, 1):
            saved = max([number_of(each.name) for each in folder.checkpoint_folders()], default=0)
            kill_after = [saved + 2] * (turn < len(counts))
            monkeypatch.setenv("PAUSE", str(pause * len(kill_after) * count))

            def words(index, port, count=count, kill_after=kill_after):
                return [HERE / "lanes_job.py", count, index, port, bucket.url, kind, lanes, *kill_after]

            statuses, logs = launch(tmp_path, count, words)
            if kill_after:
                assert -signal.SIGKILL in statuses and 0 not in statuses, "\n".join(logs)
                assert not folder.newest_record()["finished"]
            else:
                assert statuses == [0] * count, "\n".join(logs)
        monkeypatch.delenv("PAUSE")
        return folder.read_summary()

    return run


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.glob("*.jsonl")}


def published(bucket):
    return {name: data for name, data in bucket.contents("out").items() if not name.startswith(".")}


def test_training_goes_from_4_hosts_to_2_to_1_to_4_and_sees_the_batches_of_one(in_turn, bucket, tmp_path):
    summary = in_turn("train", 4, [4, 2, 1, 4], pause=0.03)
    unbroken = job.pipeline(tmp_path, "train", 4).run_sync(run_dir=tmp_path / "run")
    assert published(bucket) == files_in(tmp_path / "out")
    assert load_state(f"{bucket.url}/run") == load_state(tmp_path / "run")
    assert [summary[name] for name in ("status", "steps", "read")] == ["finished", unbroken.steps, 800]
    assert summary["rejected"] == unbroken.rejected == 5
    assert summary["mixtures"] == unbroken.as_dict()["mixtures"]
    pipe = job.pipeline(bucket.url, "train", 4)
    for step in (3, 13, 23, unbroken.steps):
        assert pipe.records(f"{bucket.url}/run", step) == pipe.records(tmp_path / "run", step) != []


def test_a_job_without_lanes_writes_the_files_of_4_hosts_on_fewer(in_turn, bucket, tmp_path):
    summary = in_turn("write", 0, [4, 2, 1], pause=0.02)
    pipe = job.pipeline(tmp_path, "write", 0)
    shards = [dataclasses.replace(pipe, shard=(index, 4)).run_sync() for index in range(4)]
    assert published(bucket) == files_in(tmp_path / "out")
    assert summary["written"] == sum(each.written for each in shards)
    lists = [data for name, data in bucket.contents("run").items() if name.endswith("rejected.jsonl")]
    listed = {json.loads(line)["key"]["row"] for data in lists for line in data.splitlines()}
    assert len(listed) == summary["rejected"] == 5
    assert [(each["items"], each["epochs"]) for each in summary["mixtures"]["mix"].values()] == [
        (600, 2),
        (200, 2),
    ]


def test_a_version_1_folder_of_two_hosts_goes_on_with_one_in_its_own_order(tmp_path):
    """The digest of the ids is that of the first release's unbroken run on two hosts."""
    folder = shutil.copytree(HERE / "version_1", tmp_path / "version_1")
    pipe = load(folder / "train.yaml", ["stages.2.steps=16"])
    with pytest.raises(CheckpointError, match="lanes was not set and is now 2"):
        dataclasses.replace(pipe, lanes=2).run_sync(run_dir=folder / "stopped")
    with pipe.open(run_dir=folder / "stopped", accept_changes=sys.version_info[:2] != (3, 11)) as run:
        assert [len(list(run)), int(run.state["digest"])] == [11, 2447348298]


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="its bytecode is not that which was stored")
def test_the_records_of_a_version_1_folder_of_two_hosts_are_found_before_and_after_it_goes_on(tmp_path):
    folder = shutil.copytree(HERE / "version_1", tmp_path / "version_1")
    pipe, run_dir = load(folder / "train.yaml", ["stages.2.steps=16"]), folder / "stopped"
    early = [pipe.records(run_dir, step) for step in range(1, 6)]
    pipe.checkpoint(keep=1).run_sync(run_dir=run_dir)
    steps = [pipe.records(run_dir, step) for step in range(1, 17)]
    digest = 0
    for keys in steps:
        digest = (digest * 31 + sum(key.row * place for place, key in enumerate(keys, 1))) % 2**32
    assert (steps[:5], digest) == (early, 2447348298)
