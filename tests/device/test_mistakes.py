"""What is said about the common mistakes in a model's functions and data."""

import logging
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

from pipeline import CheckpointError, DefinitionError, Pipeline, PipelineWarning, StageError, serve

pytestmark = pytest.mark.device
STATE = {"w": np.float32(1)}
X = {"x": np.float32([1, 1, 1, 1, 1, -1, 1, 1, 1, -1])}


def idle(state, batch, key):
    return state, {}


def logs(state, batch):
    return {"log": jnp.log(batch["x"]), "twice": jnp.stack([batch["x"]] * 2, 1), "sign": batch["x"] > 0}


def evaluated(fn, data, last="keep"):
    evaluate = {"fn": fn, "source": Pipeline(data).batch(4, last=last), "every": 1}
    return Pipeline(X).batch(4, last="drop").train(idle, state=STATE, evaluate=evaluate)


def only_warning(pipe):
    with pytest.warns(PipelineWarning) as caught:
        pipe.run_sync()
    [warning] = caught
    return str(warning.message)


@pytest.mark.parametrize("last", ["keep", "pad"])
def test_a_non_finite_evaluation_is_warned_of_once_without_counting_padding(last):
    message = only_warning(evaluated(logs, X, last))
    assert '"log" is not finite in 2 of the 10 rows evaluated at step 1' in message
    assert message.endswith("row 5")


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_non_finite_prediction_is_warned_of_once(dtype):
    def wide(state, batch):
        return {"log": jnp.log(jnp.stack([batch["x"]] * 3, 1)).astype(dtype)}

    message = only_warning(Pipeline(X).batch(4).predict(wide))
    assert '"log" is not finite in 1 of the 8 rows so far' in message and message.endswith("row 5")


def test_an_evaluation_that_broadcasts_is_refused():
    with pytest.raises(DefinitionError, match=r'"error" has shape \(4, 4\), a value for each pair of rows'):
        evaluated(lambda state, batch: {"error": batch["x"][:, None] - batch["x"]}, X).run_sync()


def test_a_position_without_its_state_is_refused():
    pipe = Pipeline(X).batch(4, last="drop").train(idle, init=lambda key: STATE)
    with pipe.open() as run:
        next(run)
        position = run.position()
    with pipe.open(position=position) as run, pytest.raises(CheckpointError, match="start again from init"):
        next(run)


@pytest.mark.parametrize("reshape", [lambda x: x, lambda x: x.reshape(4, 4)])
def test_a_sequence_as_long_as_the_batch_is_averaged_in_silence(reshape):
    data = {"x": np.arange(32, dtype=np.float32).reshape(8, 4)}
    summary = evaluated(lambda state, batch: {"x": reshape(batch["x"])}, data).run_sync()
    assert summary.metrics["eval/x"] == 15.5


def test_restore_says_the_step_and_whether_the_run_had_finished(tmp_path, caplog):
    pipe = Pipeline(X, epochs=2).batch(4).train(idle, state=STATE, name="fit")
    restoring = Pipeline(X).batch(4).predict(lambda state, batch: batch, restore=tmp_path)
    with pipe.open(run_dir=tmp_path) as run:
        next(run), next(run)
    with caplog.at_level(logging.INFO, "pipeline"):
        restoring.run_sync()
        pipe.run_sync(run_dir=tmp_path)
        restoring.run_sync()
    assert [message for message in caplog.messages if message.startswith("restoring")] == [
        f"restoring step 2 from {tmp_path}/checkpoints/000001, saved when that run had not finished",
        f"restoring step 5 from {tmp_path}/checkpoints/000002",
    ]


def test_an_argument_in_a_place_that_is_filled_is_refused():
    def step(state, batch, lr): ...

    def fn(batch, lr): ...

    options = {"init": lambda key, lr: STATE, "args": {"lr": 0.1}}
    with pytest.raises(DefinitionError, match=r"step\(state, batch, key\), so declare lr after key"):
        Pipeline(X).batch(4).train(step, **options)
    with pytest.raises(DefinitionError, match="declare lr after batch"):
        Pipeline(X).batch(4).predict(fn, **options)
    with pytest.raises(DefinitionError, match="declare lr after batch"):
        serve(fn, example={"x": 1.0}, **options)


def plan_of(state, batch, key=None):
    return {"y": batch["plan"]}


@pytest.mark.parametrize("kind", ["train", "predict"])
@pytest.mark.parametrize("logged", [False, True])
def test_a_text_field_is_said_to_stay_on_the_host(kind, logged, tmp_path):
    options = {"run_dir": tmp_path} if logged else {}
    pipe = getattr(Pipeline([{"x": 1.0, "plan": "pro"}] * 4).batch(4), kind)(plan_of, state=STATE)
    with pytest.raises(StageError, match=r"KeyError: 'plan'; .* stay on the host"):
        pipe.run_sync(**options)


def test_a_field_that_is_absent_gets_no_such_reason():
    with pytest.raises(StageError, match=r"KeyError: 'plan'$"):
        Pipeline([{"x": 1.0, "name": "a"}] * 4).batch(4).predict(plan_of).run_sync()


@pytest.mark.anyio
async def test_serve_explains_a_text_field_a_missing_model_and_a_folder_for_a_state():
    def scale(state, batch):
        return state["w"] * batch["x"]

    options = {"example": {"x": 1.0, "plan": "pro"}, "buckets": [4]}
    for fn, reason in [(plan_of, "stay on the host"), (scale, "no init, state or restore was given")]:
        with pytest.raises(StageError, match=reason):
            async with serve(fn, **options):
                pass
    async with serve(scale, state=STATE, **options) as model:
        for folder in ("runs/a", Path("runs/a")):
            with pytest.raises(DefinitionError, match=r'update\(restore="runs/a"\)'):
                await model.update(folder)
        assert np.isnan(await model({"x": float("nan"), "plan": None}))
        with pytest.raises(StageError, match='field "x" must be a number'):
            await model({"x": None, "plan": "pro"})
