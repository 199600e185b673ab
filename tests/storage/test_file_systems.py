"""Run folders, sinks and caches on a file system that has neither `flock` nor `fsync` of a folder."""

import errno
import json
import os
import stat
import sys

import numpy as np
import pytest

from pipeline import CheckpointError, DefinitionError, Pipeline, StageError, load_state, sinks

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot be locked")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the holder is found through /proc")


@pytest.fixture(autouse=True, params=[errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL])
def bare_file_system(request, monkeypatch):
    def unsupported(*arguments):
        raise OSError(request.param, os.strerror(request.param))

    def only_files(handle):
        if stat.S_ISDIR(os.fstat(handle).st_mode):
            unsupported()

    monkeypatch.setattr("fcntl.flock", unsupported)
    monkeypatch.setattr(os, "fsync", only_files)


def test_a_run_resumes_with_a_cache_and_writes_each_row_once(tmp_path):
    for epochs in (1, 2):
        cached = Pipeline(range(10), epochs=epochs).cache(tmp_path / "cache")
        cached.write(sinks.jsonl(tmp_path / "out.jsonl")).run_sync(run_dir=tmp_path / "run")
    assert [*map(json.loads, (tmp_path / "out.jsonl").read_text().split())] == 2 * list(range(10))
    assert [path.suffix for path in (tmp_path / "cache").iterdir()] == [".cache"]


@pytest.mark.device
def test_training_resumes(tmp_path):
    def step(state, batch, key):
        return {"sum": state["sum"] + batch.sum()}, {}

    for steps in (1, 3):
        pipe = Pipeline(np.arange(16.0)).batch(4).train(step, state={"sum": np.float32(0)}, steps=steps)
        pipe.run_sync(run_dir=tmp_path)
    assert load_state(tmp_path) == {"sum": 66}


@on_linux
def test_a_second_run_on_this_machine_is_refused_until_the_first_ends(tmp_path):
    pipe = Pipeline(range(5))
    with pipe.open(run_dir=tmp_path) as first:
        assert next(first) == 0
        with pytest.raises(CheckpointError, match=rf"in use by another run \(process {os.getpid()}\)"):
            pipe.run_sync(run_dir=tmp_path)
    with pipe.open(run_dir=tmp_path) as second:
        assert list(second) == [1, 2, 3, 4]


@on_linux
def test_a_second_writer_on_this_machine_is_refused(tmp_path):
    sink = sinks.jsonl(tmp_path / "out.jsonl")

    def intrude(item):
        with pytest.raises(DefinitionError, match="another run"):
            Pipeline([9]).write(sink).run_sync()
        return item

    Pipeline([1]).map(intrude).write(sink).run_sync()
    assert (tmp_path / "out.jsonl").read_text() == "1\n"


@pytest.mark.parametrize(
    ("lock", "error"), [("run/lock", CheckpointError), (".out.jsonl.pipectl/lock", StageError)]
)
def test_a_run_that_another_machine_took_over_commits_nothing(tmp_path, lock, error):
    pipe = Pipeline([1]).map(lambda _: (tmp_path / lock).write_text("1 999 elsewhere\n"))
    with pytest.raises(error, match="another run has taken"):
        pipe.write(sinks.jsonl(tmp_path / "out.jsonl")).run_sync(run_dir=tmp_path / "run")
    assert not (tmp_path / "out.jsonl").exists()
    assert not list((tmp_path / "run/checkpoints").iterdir())
    assert (tmp_path / lock).read_text() == "1 999 elsewhere\n"
