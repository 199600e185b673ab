"""`start_from`, and checkpoints addressed as `RUN@STEP` and `RUN@best`."""

import json
import shutil

import numpy as np
import pytest

from pipeline import (
    CheckpointError,
    DefinitionError,
    Pipeline,
    PipelineWarning,
    StageError,
    load_state,
    sinks,
)
from pipeline.checkpoint.store import RunFolder
from pipeline.events import read_events


def files_of(folder):
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()
    }


def steps_in(folder):
    return [each.step for each in RunFolder(folder).checkpoints()]


def curve(folder):
    events = read_events(RunFolder(folder).events, kinds="scalar")
    return [(each.step, each.value) for each in events if each.tag == "train/loss"]


def row(n, rng):
    if n % 25 == 7:
        raise ValueError("a bad record")
    return {"x": np.float32(n / 100 + rng.normal())}


def step(state, batch, key, lr):
    import jax

    error = state["w"] - batch["x"].mean() + jax.random.normal(key)
    return {"w": state["w"] - lr * error}, {"loss": error**2}


def init(key):
    return {"w": np.float32(0)}


def training(steps=20, lr=0.1, size=4, lanes=None, **options):
    pipe = Pipeline(range(100), shuffle=True, epochs=None, lanes=lanes).map(row, max_errors="unlimited")
    pipe = pipe.shuffle_buffer(10).batch(size).train(step, init=init, steps=steps, args={"lr": lr}, **options)
    return pipe.checkpoint(keep=1, keep_every=5)


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parent")
    training().run_sync(run_dir=folder)
    return folder


@pytest.mark.device
@pytest.mark.anyio
async def test_a_fork_without_a_change_equals_the_unbroken_run(parent, tmp_path):
    before = files_of(parent)
    summary = await training().run(run_dir=tmp_path, start_from=f"{parent}@10")
    assert load_state(tmp_path)["w"].tobytes() == load_state(parent)["w"].tobytes()
    assert curve(tmp_path) == curve(parent) and len(curve(parent)) == 20
    assert (tmp_path / "rejected.jsonl").read_text() == (parent / "rejected.jsonl").read_text()
    assert summary.read == json.loads((parent / "summary.json").read_text())["read"]
    assert summary.changes == (
        {"step": 10, "change": f"started from {parent}@10", "start_from": str(parent)},
    )
    assert files_of(parent) == before


@pytest.mark.device
def test_a_fork_with_lanes_goes_into_a_bucket_and_out_again(bucket, tmp_path):
    unbroken = training(lanes=2).run_sync(run_dir=tmp_path / "a")
    training(15, lanes=2).run_sync(run_dir=tmp_path / "short")
    training(20, lanes=2).run_sync(run_dir=f"{bucket.url}/b", start_from=f"{tmp_path}/short@5")
    summary = training(lanes=2).run_sync(run_dir=tmp_path / "c", start_from=f"{bucket.url}/b@15")
    assert load_state(tmp_path / "c") == load_state(f"{bucket.url}/b@20") == load_state(tmp_path / "a")
    assert steps_in(f"{bucket.url}/b") == [5, 10, 15, 20]
    assert curve(tmp_path / "c") == curve(tmp_path / "a")
    assert (
        summary.rejected == unbroken.rejected == len((tmp_path / "c/rejected.jsonl").read_text().splitlines())
    )
    assert [each["step"] for each in summary.changes] == [5, 15]


@pytest.mark.device
def test_the_same_call_resumes_a_fork_although_its_parent_is_gone(parent, tmp_path):
    source = shutil.copytree(parent, tmp_path / "a")
    options = {"run_dir": tmp_path / "b", "start_from": f"{source}@5", "accept_changes": True}
    training(lr=0.5, size=8).run_sync(**options | {"run_dir": tmp_path / "unbroken"})
    with training(lr=0.5, size=8).open(**options):
        shutil.rmtree(source)
    with training(lr=0.5, size=8).open(**options) as run:
        next(run)
    summary = training(lr=0.5, size=8).run_sync(**options)
    assert load_state(tmp_path / "b") == load_state(tmp_path / "unbroken") != load_state(parent)
    assert [(each["step"], each["change"].split()[0]) for each in summary.changes] == [
        (5, "started"),
        (5, "batch.size"),
        (5, "train.args.lr"),
    ]


@pytest.mark.device
def test_a_fork_that_is_refused_leaves_nothing(parent, tmp_path):
    for pipe, start_from, message in [
        (training(), f"{parent}@7", "no checkpoint at step 7; it has checkpoints at 5, 10, 15, 20$"),
        (training(), f"{parent}@best", "has no best checkpoint"),
        (training(), f"{parent}x@5", "does not exist"),
        (training(), tmp_path, "holds no checkpoint"),
        (training(lr=1), f"{parent}@5", r"@5 was saved: train\.args\.lr was 0\.1.*accept_changes=True"),
        (training(lanes=2), f"{parent}@5", "lanes was not set and is now 2"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            pipe.run_sync(run_dir=tmp_path / "b", start_from=start_from)
        assert not (tmp_path / "b").exists()


@pytest.mark.device
def test_a_used_folder_does_not_pass_for_another_fork(parent, tmp_path):
    training().run_sync(run_dir=tmp_path, start_from=f"{parent}@15")
    with pytest.raises(CheckpointError, match=r"already holds a run that was started from .*@15"):
        training().run_sync(run_dir=tmp_path, start_from=f"{parent}@10")
    with pytest.raises(CheckpointError, match="already holds a run that was not started from another"):
        training().run_sync(run_dir=parent, start_from=f"{parent}@10")
    with pytest.raises(CheckpointError, match="is a checkpoint, not a run folder"):
        training().run_sync(run_dir=f"{parent}@10")


@pytest.mark.device
def test_a_damaged_step_is_never_replaced_by_another(parent, tmp_path):
    source = shutil.copytree(parent, tmp_path / "a")
    checkpoint = RunFolder(source, 10).chosen()
    file = next(
        checkpoint.folder / name for name in checkpoint.record["files"] if "/w/" in name and "." not in name
    )
    file.write_bytes(bytes(file.size()))
    with pytest.raises(CheckpointError, match="is corrupt"):
        training().run_sync(run_dir=tmp_path / "b", start_from=f"{source}@10")
    assert steps_in(tmp_path / "b") == []
    with (
        pytest.warns(PipelineWarning, match="is corrupt"),
        pytest.raises(CheckpointError, match="intact at @10"),
    ):
        load_state(f"{source}@10")


def test_a_fork_writes_the_later_rows_and_never_where_its_parent_does(tmp_path):
    def failing_after_20(n):
        return n < 20 or 1 / 0

    def numbers(out):
        return [json.loads(line)["n"] for line in (tmp_path / out).read_text().splitlines()]

    def build(out, check=bool, **options):
        pipe = Pipeline(range(1, 50)).filter(check, name="check").map(lambda n: {"n": n})
        return pipe.write(sinks.jsonl(tmp_path / out, **options))

    with pytest.raises(StageError):
        build("a.jsonl", failing_after_20).run_sync(run_dir=tmp_path / "a")
    fork = {"run_dir": tmp_path / "b", "start_from": f"{tmp_path}/a@19", "accept_changes": True}
    with pytest.raises(DefinitionError, match=r"a\.jsonl holds the output of another run"):
        build("a.jsonl", overwrite=True).run_sync(**fork)
    assert build("b.jsonl").run_sync(**fork).written == 30
    build("a.jsonl").run_sync(run_dir=tmp_path / "a")
    assert (numbers("a.jsonl"), numbers("b.jsonl")) == ([*range(1, 50)], [*range(20, 50)])


def count_up(state, batch, key):
    return {"w": state["w"] + 1}, {}


def distance(state, batch):
    return {"loss": abs(state["w"] - 13.9) + 0 * batch["x"]}


def evaluated(steps, evaluate=None, **checkpoint):
    held_out = {"source": Pipeline({"x": np.ones(4)}).batch(4), "fn": distance, "every": 3}
    pipe = Pipeline({"x": np.zeros(8)}, epochs=None).batch(4)
    evaluate = evaluate(held_out) if evaluate else held_out
    return pipe.train(count_up, init=init, steps=steps, evaluate=evaluate).checkpoint(keep=1, **checkpoint)


@pytest.mark.device
def test_the_best_checkpoint_is_the_step_that_was_evaluated_across_resumes(tmp_path):
    for steps, best, kept in [
        (7, 7, [7]),
        (14, 14, [10, 14]),
        (19, 14, [10, 14, 19]),
        (21, 14, [10, 14, 20, 21]),
    ]:
        evaluated(steps, best="min eval/loss", keep_every=10).run_sync(run_dir=tmp_path)
        assert (load_state(f"{tmp_path}@best")["w"], steps_in(tmp_path)) == (best, kept)
    evaluated(31).run_sync(run_dir=tmp_path)
    assert steps_in(tmp_path) == [10, 14, 20, 31]
    assert load_state(f"{tmp_path}@20")["w"] == 20


@pytest.mark.device
def test_best_follows_one_of_several_sets(tmp_path):
    def sets(held_out):
        return {"often": held_out, "wiki": held_out | {"every": 4}}

    evaluated(22, sets, best="min eval/wiki/loss").run_sync(run_dir=tmp_path)
    assert (load_state(f"{tmp_path}@best")["w"], steps_in(tmp_path)) == (12, [12, 22])
    tuned = Pipeline({"x": np.zeros(4)}).batch(4).train(count_up, restore=f"{tmp_path}@best")
    tuned.run_sync(run_dir=tmp_path / "tuned")
    assert load_state(tmp_path / "tuned")["w"] == 13
    for build, message in [
        (lambda: evaluated(9, best="eval/loss"), 'best is "min" or "max"'),
        (lambda: evaluated(9, sets, best="min eval/loss"), "which train does not evaluate"),
        (lambda: evaluated(9, best="max eval/los"), 'did you mean "eval/loss"'),
        (lambda: Pipeline(range(3)).checkpoint(keep_every=2), "there is no train stage"),
    ]:
        with pytest.raises(DefinitionError, match=message):
            build().run_sync(run_dir=tmp_path / message)


@pytest.mark.device
def test_skipping_trained_batches_is_refused_with_the_checkpoint_to_start_from(parent, tmp_path):
    skipping = training(skip_batches=[10, "12-13"])
    for options in ({"run_dir": parent}, {"run_dir": tmp_path / "b", "start_from": f"{parent}@10"}):
        with pytest.raises(CheckpointError, match=f"start_from='{parent}@5' and accept_changes=True"):
            skipping.run_sync(**options, accept_changes=True)
    skipping.run_sync(run_dir=tmp_path / "b", start_from=f"{parent}@5", accept_changes=True)
    skipping.run_sync(run_dir=tmp_path / "unbroken")
    assert load_state(tmp_path / "b") == load_state(tmp_path / "unbroken") != load_state(parent)
    assert steps_in(tmp_path / "b") == [5, 10, 15, 20]
    assert curve(tmp_path / "b") == curve(tmp_path / "unbroken")


@pytest.mark.device
def test_a_step_that_is_saved_twice_does_not_push_another_out(tmp_path):
    training().checkpoint(every=10, keep=2).run_sync(run_dir=tmp_path)
    assert steps_in(tmp_path) == [10, 20]
