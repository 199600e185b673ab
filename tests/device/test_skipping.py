"""`skip_batches` and `on_non_finite="skip"`, against a plain loop that leaves those batches out."""

import json
import re
import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

from pipeline import CheckpointError, DefinitionError, Pipeline, load_state, sinks
from pipeline.device.state import seeded_key
from pipeline.events import read_events
from pipeline.tracing import NumericsError
from runners import Queue

pytestmark = pytest.mark.device
ROWS, BATCHES = 4, 20


def data(poisoned=()):
    x = np.random.default_rng(0).normal(size=(ROWS * BATCHES, 8)).astype(np.float32)
    x[[(step - 1) * ROWS + 1 for step in poisoned], 0] = np.nan
    return x


def init(key):
    w = jax.random.normal(key, (8, 4))
    return {"w": w, "momentum": jnp.zeros_like(w)}


def step(state, batch, key):
    kept = jax.random.bernoulli(key, 0.8, batch.shape)
    loss, gradient = jax.value_and_grad(lambda w: jnp.mean((jnp.where(kept, batch, batch / 2) @ w - 1) ** 2))(
        state["w"]
    )
    momentum = 0.9 * state["momentum"] + gradient
    return {"w": state["w"] - 0.1 * momentum, "momentum": momentum}, {"loss": loss}


def training(poisoned=(), lanes=None, **options):
    return (
        Pipeline(data(poisoned), lanes=lanes)
        .batch(ROWS)
        .train(step, init=init, **{"mesh": {"data": 1}} | options)
    )


JITTED = jax.jit(step)


def plain_loop(without, lanes=None):
    state, losses = jax.jit(init)(seeded_key(0, "init")), {}
    with Pipeline(data(), lanes=lanes).batch(ROWS).open() as run:
        batches = list(run)
    for number, batch in enumerate(batches, 1):
        if number not in without:
            state, metrics = JITTED(state, batch, jax.random.fold_in(seeded_key(0, "step"), number))
            losses[number] = float(metrics["loss"])
    return state, losses


def bits(state):
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(state)]


def ranges(summary):
    return [tuple(each.values()) for each in summary.skipped]


def listed(folder):
    lines = map(json.loads, (folder / "dropped.jsonl").read_text().splitlines())
    return [(line["key"]["row"], re.search(r"step (\d+)", line["reason"])[1]) for line in lines]


def rows_of(steps):
    return [(row, str(step)) for step in steps for row in range((step - 1) * ROWS, step * ROWS)]


def test_skipped_batches_use_up_their_numbers_and_leave_the_state_alone(tmp_path):
    without = [1, 7, 8, 9, 20]
    pipe = training(skip_batches=[20, "7-8", 1, " 8 - 9 ", "25-1000000000000"])
    summary = pipe.write(sinks.jsonl(tmp_path / "metrics.jsonl")).run_sync(run_dir=tmp_path / "run")
    state, losses = plain_loop(without)
    assert bits(load_state(tmp_path / "run")) == bits(state)
    assert {event.step: event.value for event in read_events(tmp_path / "run", tags=["train/loss"])} == losses
    assert ranges(summary) == [(1, 1, "skip_batches"), (7, 9, "skip_batches"), (20, 20, "skip_batches")]
    assert (summary.status, summary.steps, summary.written, summary.dropped) == ("finished", 20, 15, 20)
    assert (summary.stages["train"].items_in, summary.stages["train"].items_out) == (20, 15)
    assert listed(tmp_path / "run") == rows_of(without)
    stored = json.loads((tmp_path / "run/summary.json").read_text())["skipped"]
    assert stored[1] == {"first": 7, "last": 9, "reason": "skip_batches"}


@pytest.mark.parametrize("lanes", [None, 2])
def test_both_kinds_are_the_same_however_often_the_run_is_left(tmp_path, lanes):
    pipe = training([3, 4, 12], lanes, skip_batches=["5-7"], on_non_finite="skip").checkpoint(every=3)
    for count in (3, 2, 4, 100):
        with pipe.open(run_dir=tmp_path) as run:
            yielded = len(list(zip(range(count), run, strict=False)))
    summary = run.stats()
    assert bits(run.state) == bits(plain_loop([3, 4, 5, 6, 7, 12], lanes)[0])
    assert ranges(summary) == [(3, 4, "non_finite"), (5, 7, "skip_batches"), (12, 12, "non_finite")]
    assert (yielded, summary.items, summary.dropped) == (8, 17, 24)
    assert sorted(listed(tmp_path)) == rows_of([3, 4, 5, 6, 7, 12])


KILLED = """
import os, runpy, signal, sys
from pipeline import sinks

def kill(event):
    if event.step == int(sys.argv[3]):
        os.kill(os.getpid(), signal.SIGKILL)

options = {"skip_batches": ["5-7"], "on_non_finite": "skip", "max_skipped": 3, "callbacks": [kill]}
pipe = runpy.run_path(sys.argv[1])["training"]([3, 8, 12], **options)
pipe.checkpoint(every=2).write(sinks.jsonl("metrics.jsonl")).run_sync(run_dir=sys.argv[2])
"""


def test_kills_leave_each_skipped_record_listed_once(tmp_path):
    for fatal in (9, 14, 0):
        done = subprocess.run([sys.executable, "-c", KILLED, __file__, tmp_path, str(fatal)], cwd=tmp_path)
        assert done.returncode == (-signal.SIGKILL if fatal else 0)
    assert bits(load_state(tmp_path)) == bits(plain_loop([3, 5, 6, 7, 8, 12])[0])
    assert listed(tmp_path) == rows_of([3, 5, 6, 7, 8, 12])
    assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == 17


def test_a_live_source_keeps_its_skipped_steps_across_a_resume(tmp_path):
    for part in np.split(data([2]), 2):
        queue = Queue(100)
        for row in part:
            queue.put_nowait(row)
        queue.close()
        pipe = Pipeline(queue).batch(ROWS).train(step, init=init, skip_batches=[4, 14], on_non_finite="skip")
        summary = pipe.run_sync(run_dir=tmp_path)
    assert [first for first, _, _ in ranges(summary)] == [2, 4, 14]


def test_checkpoints_and_evaluations_fall_on_skipped_steps_too(tmp_path):
    evaluate = {"fn": lambda state, batch: {"y": batch @ state["w"]}, "source": Pipeline(data()).batch(80)}
    pipe = training(skip_batches=["4-11"], evaluate=evaluate | {"every": 5}, steps=10)
    pipe.checkpoint(every=4, keep=9).run_sync(run_dir=tmp_path)
    assert [event.step for event in read_events(tmp_path, tags=["eval/y"])] == [5, 10]
    states = [bits(load_state(each)) for each in sorted((tmp_path / "checkpoints").iterdir())]
    assert states == [bits(plain_loop(range(4, 21))[0])] * 3


def test_a_list_that_names_trained_batches_is_refused_and_any_other_may_be_accepted(tmp_path):
    training([2], steps=10, skip_batches=["4-5"], on_non_finite="skip").run_sync(run_dir=tmp_path)
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    for accepted in (False, True):
        with pytest.raises(CheckpointError, match=r"names batch 6, but the run is at step 10 .*To roll back"):
            training([2], skip_batches=["4-12"]).run_sync(run_dir=tmp_path, accept_changes=accepted)
    assert before == {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    pipe = training([2], skip_batches=[2, 5, "11-12"])
    with pytest.raises(CheckpointError, match=r"skip_batches was .* accept_changes=True"):
        pipe.run_sync(run_dir=tmp_path)
    summary = pipe.run_sync(run_dir=tmp_path, accept_changes=True)
    assert ranges(summary) == [(2, 2, "non_finite"), (4, 5, "skip_batches"), (11, 12, "skip_batches")]
    assert bits(load_state(tmp_path)) == bits(plain_loop([2, 4, 5, 11, 12])[0])


def test_the_step_of_the_nan_report_is_the_batch_to_skip(tmp_path):
    with pytest.raises(NumericsError) as failure:
        training([11], skip_batches=[3]).checkpoint(every=4).run_sync(run_dir=tmp_path)
    training([11], skip_batches=[3, failure.value.step]).run_sync(run_dir=tmp_path, accept_changes=True)
    assert bits(load_state(tmp_path)) == bits(plain_loop([3, 11])[0])


def test_max_skipped_counts_across_resumes_and_the_excess_can_be_replayed(tmp_path):
    def pipe(**options):
        return training([2, 9, 14], on_non_finite="skip", **options).checkpoint(every=4)

    pipe(max_skipped=2, steps=5).run_sync(run_dir=tmp_path)
    for _ in range(2):
        with pytest.raises(NumericsError, match=r'at step 14, in "momentum.*more than max_skipped=2 allows'):
            pipe(max_skipped=2).run_sync(run_dir=tmp_path)
        assert bits(load_state(tmp_path)) == bits(plain_loop([2, 9, *range(13, 21)])[0])
    assert "row 53" in str(pipe(max_skipped=2).replay(tmp_path))
    summary = pipe(max_skipped="unlimited").run_sync(run_dir=tmp_path)
    assert (summary.dropped, listed(tmp_path)) == (12, rows_of([2, 9, 14]))


def test_a_position_holds_the_steps_that_were_undone():
    options = {"on_non_finite": "skip", "max_skipped": 1}
    with training([2, 6], **options).open() as run:
        next(run), next(run)
        position, state = run.position(), run.state
    assert run.stats().dropped == ROWS
    resumed = Pipeline(data([2, 6])).batch(ROWS).train(step, state=state, **options)
    with pytest.raises(NumericsError, match="at step 6"), resumed.open(position=position) as run:
        list(run)
    assert (ranges(run.stats()), run.stats().dropped) == ([(2, 2, "non_finite")], ROWS)


@pytest.mark.parametrize("axes", [AxisType.Auto, AxisType.Explicit])
def test_undoing_keeps_a_split_state_of_any_kind_of_array(axes):
    def init(key):
        return {"w": jnp.zeros(8), "best": jnp.full(8, jnp.inf), "key": key, "sum": 0, "frozen": jnp.ones(8)}

    def step(state, batch, key):
        return state | {
            "w": jnp.full(8, batch[0]),
            "best": state["best"] * batch[1],
            "key": key,
            "sum": jnp.float32(state["sum"]) + 1,
        }, {}

    rows = np.float32([[np.inf, 1], [2, 1], [3, -1], [4, 0]]).repeat([1, 3], axis=1).ravel()
    mesh = jax.make_mesh((4,), ("data",), (axes,))
    options = {"mesh": mesh, "sharding": [None], "state_sharding": "fsdp", "on_non_finite": "skip"}
    with Pipeline(rows).batch(4).train(step, init=init, **options).open() as run:
        list(run)
    state = run.state
    assert ranges(run.stats()) == [(1, 1, "non_finite"), (3, 4, "non_finite")]
    assert (state["w"].tolist(), state["best"].tolist(), state["sum"]) == ([2] * 8, [np.inf] * 8, 1)
    assert state["key"] == jax.random.fold_in(seeded_key(0, "step"), 2)
    assert not state["w"].is_fully_replicated


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skip_batches": [0]}, "counted from 1"),
        ({"skip_batches": ["9-3"]}, "ends before it starts"),
        ({"skip_batches": ["3:9"]}, 'neither a number nor a range such as "2000-2100"'),
        ({"skip_batches": [-1]}, "neither a number"),
        ({"skip_batches": 5}, "must be a list"),
        ({"on_non_finite": "skip", "check_finite": False}, "needs check_finite"),
    ],
)
def test_mistakes_are_refused_at_once(options, message):
    with pytest.raises(DefinitionError, match=message):
        training(**options)
