"""Callbacks see each step's own metrics and state, whether or not the next step is already launched."""

import json
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pipeline import (
    DefinitionError,
    Pipeline,
    PipelineError,
    PipelineWarning,
    StageError,
    load,
    load_state,
    sinks,
)
from pipeline.device.steering import callbacks as module

pytestmark = pytest.mark.device
EVALUATE = {"fn": lambda state, batch: {"count": batch * 0 + state}, "source": Pipeline(np.ones(4)).batch(4)}


@pytest.fixture(params=["small", "large"])
def any_size(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(module, "_STATE_BYTES", 0)


def step(count, batch, key):
    return count + 1, {"first": batch[0], "nested": {"all": batch}}


def training(*callbacks, **options):
    return Pipeline(np.arange(40.0)).batch(4).train(step, state=0.0, callbacks=callbacks, **options)


def saved(folder):
    return [float(load_state(each)) for each in sorted((folder / "checkpoints").iterdir())]


def test_each_step_has_one_event_with_its_metrics_and_a_state_that_lasts(any_size):
    seen = []
    pipe = training(lambda event: seen.append((event, event.state())), evaluate=EVALUATE | {"every": 4})
    pipe.run_sync()
    assert [(event.step, event.metrics["train/first"], state) for event, state in seen] == [
        (number, 4 * number - 4, number) for number in range(1, 11)
    ]
    evaluated = {
        event.step: event.metrics["eval/count"] for event, _ in seen if "eval/count" in event.metrics
    }
    assert evaluated == {4: 4, 8: 8, 10: 10}
    assert seen[1][0].metrics["train/nested/all"].tolist() == [4, 5, 6, 7]
    for method in ("state", "save", "stop"):
        with pytest.raises(PipelineError, match=rf"event.{method}\(\) works only inside the callback"):
            getattr(seen[2][0], method)()


def test_the_devices_take_the_next_step_while_a_callback_runs():
    taken = [threading.Event() for _ in range(4)]

    def noting(count, batch, key):
        jax.debug.callback(lambda count: taken[int(count)].set(), count)
        return count + 1, {}

    found = []
    callback = lambda event: event.step < 4 and found.append((taken[event.step].wait(20), event.metrics))  # noqa: E731
    Pipeline(np.ones(16)).batch(4).train(noting, state=0, mesh={"data": 1}, callbacks=[callback]).run_sync()
    assert found == [(True, {})] * 3


def test_callbacks_change_no_bit_and_may_be_added_on_a_resume(linear, tmp_path):
    batches = Pipeline(linear.data).batch(100)
    batches.train(linear.step, init=linear.init).run_sync(run_dir=tmp_path / "plain")
    steps = []
    for last, callbacks in [(2, []), (5, [lambda event: steps.append(event.step)]), (10, [lambda event: 1])]:
        linear.traces.clear()
        pipe = batches.train(linear.step, init=linear.init, steps=last, callbacks=callbacks)
        assert not pipe.run_sync(run_dir=tmp_path / "called").changes
        assert len(linear.traces) == 1
    assert steps == [3, 4, 5]
    assert np.array_equal(load_state(tmp_path / "plain")["w"], load_state(tmp_path / "called")["w"])


@pytest.mark.parametrize("iterated", [False, True])
def test_save_and_stop_act_at_the_events_step(any_size, iterated, tmp_path):
    def steer(event):
        seen.append((event.step, event.metrics["train/first"], event.metrics.get("eval/count")))
        if event.step in (2, 3, 6):
            event.save()
        if event.step == 6:
            event.stop()

    seen = []
    pipe = training(steer, steps=9, evaluate=EVALUATE, skip_batches=[4]).checkpoint(every=100, keep=9)
    for expected in (5, 0):
        if iterated:
            with pipe.open(run_dir=tmp_path) as run:
                assert len(list(run)) == expected
            summary = run.stats()
        else:
            summary = pipe.run_sync(run_dir=tmp_path)
        assert (summary.status, summary.steps, summary.read, summary.metrics["eval/count"]) == (
            "finished",
            6,
            24,
            5,
        )
    assert saved(tmp_path) == [2, 3, 5]
    assert seen == [*((number, 4 * number - 4, None) for number in (1, 2, 3, 5, 6)), (6, 20, 5)]


def test_an_exception_fails_the_run_after_a_checkpoint_of_its_step(any_size, tmp_path):
    def report(event):
        steps.append(event.step)
        if event.step == 4:
            raise OSError("no network")

    steps = []
    pipe = (
        training(report)
        .map(lambda metrics: {"first": metrics["first"]})
        .write(sinks.jsonl(tmp_path / "out.jsonl"))
    )
    with pytest.raises(
        StageError, match="the callback report failed after step 4: OSError: no network"
    ) as failure:
        pipe.run_sync(run_dir=tmp_path)
    assert isinstance(failure.value.__cause__, OSError) and saved(tmp_path) == [4]
    assert pipe.run_sync(run_dir=tmp_path).written == 10
    assert steps == list(range(1, 11))


def test_the_step_at_which_a_run_is_left_has_its_event(any_size, tmp_path):
    seen = []
    pipe = training(lambda event: seen.append((event.step, float(event.state()))))
    for count in (3, 4, 3):
        with pipe.open(run_dir=tmp_path) as run:
            assert len(list(zip(range(count), run, strict=False))) == count
    assert seen == [(number, number) for number in range(1, 11)]


def test_the_last_of_steps_has_one_event_even_if_it_is_saved(tmp_path):
    seen = []
    pipe = training(lambda event: seen.append(event.metrics.get("eval/count")), steps=4, evaluate=EVALUATE)
    pipe.checkpoint(every=2).run_sync(run_dir=tmp_path)
    assert seen == [None, None, None, 4]


def test_a_slow_source_does_not_hold_an_event_back():
    called = threading.Event()

    def rows():
        yield np.ones(4)
        yield np.full(4, called.wait(20), float)

    pipe = Pipeline(rows).train(step, state=0.0, callbacks=[lambda event: called.set()])
    assert pipe.run_sync().metrics["train/first"] == 1


def test_a_state_that_is_not_finite_is_not_saved_on_request(tmp_path):
    pipe = Pipeline(np.float32([1, 1, np.nan, 1]).repeat(4)).batch(4)
    pipe = pipe.train(
        lambda w, batch, key: (w + jnp.mean(batch), {}), state=0.0, callbacks=[lambda event: event.save()]
    )
    with pytest.raises(StageError, match="non-finite at step 3"):
        pipe.checkpoint(keep=9).run_sync(run_dir=tmp_path)
    assert saved(tmp_path) == [1, 2]


def test_save_without_a_folder_warns():
    with pytest.warns(PipelineWarning, match="saves nothing, since the run has no run_dir"):
        training(lambda event: event.save()).run_sync()


async def waiting(event):
    pass


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (waiting, "must be a plain function"),
        (dict, "an instance"),
        (lambda: 1, r"cannot call lambda\(event\)"),
    ],
)
def test_what_cannot_be_called_back_is_refused(callback, message):
    with pytest.raises(DefinitionError, match=message):
        training(callback)


def test_everything_can_be_declared_in_yaml(tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"x": x + 0.0}) + "\n" for x in range(40)))
    (tmp_path / "steered.py").write_text(
        "def init(key): return 0.0\n"
        "def step(w, batch, key): return w + 1 / (batch['x'][0] - 4), {}\n"
        "def score(w, batch): return {'x': batch['x'], 'n': batch['x']}\n"
        "def stop(event): 'eval/code/x' in event.metrics and event.stop()\n"
    )
    (tmp_path / "run.yaml").write_text(
        "source: {jsonl: rows.jsonl}\n"
        "stages:\n"
        "  - batch: 4\n"
        "  - train: steered:step\n"
        "    init: steered:init\n"
        "    skip_batches: [3, 5-6]\n"
        "    on_non_finite: skip\n"
        "    callbacks: [steered:stop]\n"
        "    evaluate:\n"
        "      wiki: &set {fn: steered:score, source: {jsonl: rows.jsonl}, stages: [batch: 16]}\n"
        "      code: {<<: *set, weight: n, every: 2}\n"
    )
    summary = load(tmp_path / "run.yaml", ["stages.train.evaluate.code.every=8"]).run_sync()
    assert [(each["first"], each["last"]) for each in summary.skipped] == [(2, 2), (3, 3), (5, 6)]
    assert (summary.steps, summary.metrics["eval/wiki/x"]) == (8, 19.5)
    assert summary.metrics["eval/code/x"] == pytest.approx(79 / 3)
