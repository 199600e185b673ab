import json
import os
import subprocess
import sys
import textwrap
import traceback
from pathlib import Path

import numpy as np
import pytest

import pipeline
from pipeline import DefinitionError, Pipeline, StageError
from pipeline.cli import main

JOBS = """
import os, signal

def work(row, rng):
    if row["n"] == 120 and os.path.exists(row["fuse"]):
        os.remove(row["fuse"])
        os.kill(os.getpid(), signal.SIGKILL)
    return {"n": row["n"], "draw": rng.random()}
"""

UNSHARED = """
import os, shutil

def rows():
    shutil.rmtree(os.path.dirname(__file__))
    yield from range(5)

def work(item):
    import far_sibling
    from far_tools import deep

    if item == 4:
        raise ValueError("four")
    return item * far_sibling.FACTOR + deep.OFFSET
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))


def far_modules(factor):
    return {
        "far_jobs.py": UNSHARED,
        "far_sibling.py": f"FACTOR = {factor}",
        "far_tools/__init__.py": "",
        "far_tools/deep.py": "OFFSET = 1",
    }


def test_one_yaml_gives_the_same_rows_on_every_runner_even_if_a_worker_is_killed(
    cluster, tmp_path, monkeypatch, capfd
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    fuse = tmp_path / "fuse"
    yaml = "{source: {jsonl: in.jsonl}, stages: [{map: 'same_jobs:work', runner: dask}], sink: {jsonl: '-'}}"
    data = "\n".join(json.dumps({"n": n, "fuse": str(fuse)}) for n in range(300))
    write(tmp_path, {"same_jobs.py": JOBS, "job.yaml": yaml, "in.jsonl": data})
    outputs = []
    for runner in ("thread", "process", "dask"):
        if runner == "dask":
            fuse.touch()
        words = ["run", "job.yaml", f"stages.work.runner={runner}", "--cluster", cluster.scheduler.address]
        assert main(words) == 0
        outputs.append(capfd.readouterr())
    assert len(outputs[0].out.splitlines()) == 300
    assert outputs[0].out == outputs[1].out == outputs[2].out
    assert "was lost; its work is being redone" in outputs[2].err and not fuse.exists()
    assert (main(["check", "job.yaml"]), main(["peek", "job.yaml"]), main(["run", "job.yaml"])) == (0, 0, 2)
    del sys.modules["same_jobs"]


def test_a_yamls_modules_reach_workers_that_lack_them_and_edits_take_effect(cluster, tmp_path):
    yaml = "{source: {python: 'far_jobs:rows'}, stages: [{map: 'far_jobs:work', runner: dask}]}"
    folder = tmp_path / "project"
    for factor in (10, 20):
        write(folder, {**far_modules(factor), "job.yaml": yaml})
        seen = []
        with (
            pytest.raises(StageError) as caught,
            pipeline.load(folder / "job.yaml").open(cluster=cluster) as run,
        ):
            seen.extend(run)
        assert seen == [1 + factor * n for n in range(4)]
        assert traceback.extract_tb(caught.value.__cause__.__traceback__)[-1].filename == str(
            folder / "far_jobs.py"
        )
    assert not any(cluster.run(lambda: [name for name in sys.modules if "far_" in name]).values())


def test_a_scripts_modules_reach_workers_and_a_killed_script_leaves_nothing_there(cluster, tmp_path):
    script = """
        import os, sys
        import far_jobs
        from pipeline import Pipeline

        pipe = Pipeline(far_jobs.rows).map(lambda item: far_jobs.work(item), runner="dask", max_errors=1)
        with pipe.open(cluster=sys.argv[1]) as run:
            print(list(run), flush=True)
            os._exit(0)
    """
    write(tmp_path / "project", {**far_modules(3), "main.py": script})
    command = [sys.executable, tmp_path / "project/main.py", cluster.scheduler.address]
    environment = {**os.environ, "PYTHONPATH": str(Path(pipeline.__file__).parents[1])}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert done.stdout == "[1, 4, 7, 10]\n", done.stderr

    def forgotten():
        sessions = sys.modules.get("runners.dask.tasks") and list(
            sys.modules["runners.dask.tasks"]._sessions.values()
        )
        return all(session.over.wait(10) for session in sessions or ())

    assert all(cluster.submit(forgotten, workers=[each], pure=False).result() for each in cluster.nthreads())


@pytest.mark.device
def test_predict_loads_the_model_once_on_each_worker(cluster, items, tmp_path):
    def init(key, width):
        import jax

        return {"w": jax.random.normal(key, (3, width))}

    def forward(state, batch):
        with open(tmp_path / "traced", "a") as log:
            print(os.getpid(), file=log)
        return {"y": batch["x"] @ state["w"]}

    def predicting(runner, passthrough="id"):
        data = {"x": np.random.default_rng(0).random((203, 3), np.float32), "id": np.arange(203)}
        pipe = Pipeline(data).batch(8, last="pad").map(lambda b: {"x": b["x"], "id": b["id"]}, runner=runner)
        return pipe.predict(forward, init=init, args={"width": 2}, passthrough=passthrough, runner=runner)

    batches = items(predicting("dask"), cluster=cluster)
    assert sorted(map(int, (tmp_path / "traced").read_text().split())) == sorted(
        cluster.run(os.getpid).values()
    )
    with predicting("thread").open() as run:
        expected, position = [next(run) for _ in range(10)], run.position()
        expected += run
    assert np.concatenate([batch["id"] for batch in batches]).tolist() == list(range(203))
    np.testing.assert_equal(batches, expected)
    np.testing.assert_equal(items(predicting("dask"), cluster=cluster, position=position), expected[10:])
    with pytest.raises(DefinitionError, match='passthrough names "name"'):
        items(predicting("dask", "name"), cluster=cluster)
