import dataclasses
import itertools
import json
import resource
import signal
import subprocess
import sys

import pytest

from pipeline import CheckpointError, Pipeline, PipelineWarning, StageError, sinks


def numbers(path):
    return [json.loads(line)["n"] for line in path.read_text().splitlines()]


def checkpoints(run_dir):
    return sorted(path.name for path in (run_dir / "checkpoints").iterdir())


def job(tmp_path, function=int, count=100, **options):
    pipe = Pipeline(range(count)).map(function, name="work", **options).map(lambda n: {"n": n}).prefetch(4)
    return pipe.write(sinks.jsonl(tmp_path / "out.jsonl")).checkpoint(every=10, keep=2)


def test_the_summary_has_the_documented_fields(tmp_path):
    pipe = (
        Pipeline(range(100), name="demo")
        .filter(lambda n: n % 2, name="odd")
        .map(lambda n: {"n": 1 // (n % 25)}, max_errors=2)
    )
    summary = pipe.batch(8).write(sinks.jsonl(tmp_path / "out.jsonl")).run_sync(run_dir=tmp_path / "run")
    stored = json.loads((tmp_path / "run/summary.json").read_text())
    assert stored == summary.as_dict()
    expected = {
        "format": 1,
        "status": "finished",
        "read": 100,
        "written": 48,
        "steps": 0,
        "rejected": 2,
        "metrics": {},
    }
    assert {name: stored[name] for name in expected} == expected
    counts = {
        name: [stage[each] for each in ("items_in", "items_out", "filtered", "rejected")]
        for name, stage in stored["stages"].items()
    }
    assert (counts["odd"], counts["lambda"], counts["batch"]) == (
        [100, 50, 50, 0],
        [50, 48, 0, 2],
        [48, 6, 0, 0],
    )
    assert stored["bottleneck"] in counts
    with pytest.raises(dataclasses.FrozenInstanceError):
        summary.read = 0


def test_a_finished_run_does_nothing_and_keep_prunes(tmp_path):
    calls = []
    pipe = job(tmp_path, lambda n: calls.append(n) or n)
    pipe.run_sync(run_dir=tmp_path / "run")
    kept, stored = checkpoints(tmp_path / "run"), (tmp_path / "run/summary.json").read_text()
    again = pipe.run_sync(run_dir=tmp_path / "run")
    assert (again.status, again.read, again.written, len(calls)) == ("finished", 100, 100, 100)
    assert (checkpoints(tmp_path / "run"), (tmp_path / "run/summary.json").read_text()) == (kept, stored)
    assert len(kept) == 2
    assert numbers(tmp_path / "out.jsonl") == list(range(100))


def test_a_failed_run_resumes_at_the_bad_record_and_lists_each_once(tmp_path):
    calls = []

    def work(n):
        calls.append(n)
        return n + 0 // (n % 40 - 15)

    with pytest.raises(StageError, match="row 55"):
        job(tmp_path, work, max_errors=1).run_sync(run_dir=tmp_path / "run")
    failed = json.loads((tmp_path / "run/summary.json").read_text())
    assert (failed["status"], failed["written"]) == ("failed", 54)
    assert "row 55" in failed["error"]
    assert not (tmp_path / "out.jsonl").exists()
    with (tmp_path / "run/rejected.jsonl").open("a") as file:
        file.write('{"cut by a cra')
    calls.clear()
    summary = job(tmp_path, work, max_errors=3).run_sync(run_dir=tmp_path / "run")
    assert (calls[0], summary.read, summary.written, summary.rejected) == (55, 100, 97, 3)
    rejected = [json.loads(line) for line in (tmp_path / "run/rejected.jsonl").read_text().splitlines()]
    assert [(entry["stage"], entry["key"]["row"]) for entry in rejected] == [
        ("work", row) for row in (15, 55, 95)
    ]
    assert rejected[0]["error"].startswith("ZeroDivisionError")


@pytest.mark.parametrize("damage", ["cut", "flipped", "missing"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(tmp_path, damage):
    job(tmp_path).run_sync(run_dir=tmp_path / "run")
    older, newest = checkpoints(tmp_path / "run")
    file = tmp_path / "run/checkpoints" / newest / "checkpoint.msgpack"
    data = file.read_bytes()
    file.unlink()
    if damage != "missing":
        file.write_bytes(data[:40] if damage == "cut" else data[:40] + bytes([data[40] ^ 1]) + data[41:])
    with pytest.warns(PipelineWarning, match=f"going back to checkpoint {older}"):
        assert job(tmp_path).run_sync(run_dir=tmp_path / "run").written == 100
    assert numbers(tmp_path / "out.jsonl") == list(range(100))


def test_with_no_intact_checkpoint_the_run_does_not_start_over(tmp_path):
    job(tmp_path).run_sync(run_dir=tmp_path / "run")
    for file in (tmp_path / "run").rglob("checkpoint.msgpack"):
        file.write_bytes(b"")
    with pytest.raises(CheckpointError, match=r"no checkpoint in .* is intact"):
        job(tmp_path).run_sync(run_dir=tmp_path / "run")


def test_a_full_disk_never_harms_the_last_checkpoint(tmp_path, items):
    pipe = Pipeline(range(100))
    with pipe.open(run_dir=tmp_path) as run:
        list(itertools.islice(run, 10))
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    try:
        with pytest.raises(CheckpointError, match="could not be saved"), pipe.open(run_dir=tmp_path) as run:
            list(itertools.islice(run, 10))
            run.log.close()
            resource.setrlimit(resource.RLIMIT_FSIZE, (20, limits[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert checkpoints(tmp_path) == ["000001"]
    assert items(pipe, run_dir=tmp_path) == list(range(10, 100))


@pytest.mark.anyio
async def test_an_iterated_run_resumes_after_a_break_and_at_the_item_that_raised(tmp_path):
    pipe, got = Pipeline(range(10)).map(int, workers=2).checkpoint(every=2), []
    async with pipe.open(run_dir=tmp_path) as run:
        got += [await anext(run) for _ in range(3)]
    with pytest.raises(KeyError):
        async with pipe.open(run_dir=tmp_path) as run:
            got += [await anext(run) for _ in range(3)]
            raise KeyError
    async with pipe.open(run_dir=tmp_path) as run:
        got += [item async for item in run]
    assert got == [0, 1, 2, 3, 4, 5, 5, 6, 7, 8, 9]
    assert run.stats().status == "finished"


def test_the_folder_is_locked_and_refuses_another_pipeline(tmp_path):
    with Pipeline(range(9)).open(run_dir=tmp_path) as run:
        next(run)
        with pytest.raises(CheckpointError, match="in use by another run"):
            Pipeline(range(9)).run_sync(run_dir=tmp_path)
    with pytest.raises(CheckpointError, match="shuffle was False and is now True"):
        Pipeline(range(9), shuffle=True).run_sync(run_dir=tmp_path)


def test_without_a_folder_a_failure_leaves_no_output(tmp_path):
    with pytest.raises(StageError):
        job(tmp_path, lambda n: 1 // (n - 50)).run_sync()
    assert list(tmp_path.iterdir()) == []


def test_a_run_without_a_model_imports_neither_jax_nor_pyarrow(tmp_path):
    program = (
        "import sys; from pipeline import Pipeline, sinks\n"
        "Pipeline([{'n': 1}]).batch(1).write(sinks.jsonl('out.jsonl')).run_sync(run_dir='run')\n"
        "print({'jax', 'orbax', 'pyarrow', 'fsspec', 'PIL', 'rich', 'ruamel'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True) == "set()\n"


def test_a_run_says_that_it_starts_over_when_the_last_left_no_checkpoint(tmp_path, caplog):
    caplog.set_level("INFO", "pipeline")
    Pipeline(range(3)).run_sync(run_dir=tmp_path)
    assert "starts over" not in caplog.text
    (tmp_path / "checkpoints/000001").rename(tmp_path / "gone")
    assert Pipeline(range(3)).run_sync(run_dir=tmp_path).read == 3
    assert "left no checkpoint, so this one starts over" in caplog.text
