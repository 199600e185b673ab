"""Real processes on 127.0.0.1 keep the best step and the milestones of a run, and start others from them."""

import runpy
import shutil
import sys
import types
from pathlib import Path

import pytest

from pipeline import load, load_state
from pipeline.checkpoint.store import RunFolder

pytestmark = pytest.mark.device
HERE = Path(__file__).parent
job = types.SimpleNamespace(**runpy.run_path(str(HERE / "forking_job.py")))


def test_forks_on_two_hosts_and_on_one_train_on_each_record_once(launch, tmp_path):
    statuses, logs = launch(tmp_path, 2, lambda index, port: [HERE / "forking_job.py", 2, index, port])
    assert statuses == [0, 0], "\n".join(logs)
    parent = RunFolder(tmp_path / "parent")
    assert sorted({each.step for each in parent.checkpoints()}) == [4, 6, 8, 12]
    assert load_state(f"{parent.path}@best")["steps"] == 6
    job.pipeline(20).run_sync(run_dir=tmp_path / "alone", start_from=f"{parent.path}@4", accept_changes=True)

    digests = {}
    for name in ("parent", "same", "larger", "alone"):
        state = load_state(tmp_path / name)
        assert state["seen"].tolist() == [n % 40 != 5 for n in range(job.RECORDS)]
        assert RunFolder(tmp_path / name).read_summary()["rejected"] == 3
        digests[name] = state["digest"]
    assert digests["parent"] == digests["same"] != digests["larger"] == digests["alone"]


def test_a_version_1_run_of_two_hosts_is_forked_on_one(tmp_path):
    """The digest of the ids is that of the first release's unbroken run on two hosts."""
    folder = shutil.copytree(HERE / "version_1", tmp_path / "version_1")
    pipe = load(folder / "train.yaml", ["stages.2.steps=16"])
    options = {"start_from": f"{folder}/stopped@5", "accept_changes": sys.version_info[:2] != (3, 11)}
    with pipe.open(run_dir=tmp_path / "fork", **options) as run:
        assert [len(list(run)), int(run.state["digest"])] == [11, 2447348298]
