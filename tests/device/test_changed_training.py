"""A run that goes on with another learning rate in its state, other `steps`, or without its `restore`."""

import shutil

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from pipeline import CheckpointError, DefinitionError, Pipeline, PipelineWarning, load_state
from pipeline.checkpoint.store import RunFolder
from pipeline.tracing import NumericsError

pytestmark = pytest.mark.device
BATCHES = Pipeline(np.arange(40.0)).batch(4)


def optimizer(lr):
    return optax.inject_hyperparams(optax.sgd)(lr)


def init(key, lr):
    return {"w": jnp.zeros(()), "optimizer": optimizer(lr).init(jnp.zeros(()))}


def untraceable_init(key, lr):
    return {**init(key, lr), "w": float(jnp.zeros(()))}


def step(state, batch, key, lr):
    update, moments = optimizer(lr).update(-jnp.ones(()), state["optimizer"])
    return {"w": state["w"] + update, "optimizer": moments}, {}


def count(total, batch, key):
    return total + batch.sum(), {}


@pytest.mark.parametrize("first", [init, untraceable_init, "state"])
def test_a_learning_rate_in_the_state_follows_an_accepted_change(first, tmp_path):
    def train(lr, steps, folder="a", **options):
        given = {"state": init(None, lr)} if first == "state" else {"init": first}
        pipe = BATCHES.train(step, args={"lr": lr}, steps=steps, **given).checkpoint(keep_every=2)
        with pipe.open(run_dir=tmp_path / folder, accept_changes=True, **options) as run:
            list(run)
        return float(run.state["w"])

    assert train(0.1, 2) == pytest.approx(0.2)
    assert train(0.1, 3) == pytest.approx(0.3)
    assert train(10.0, 5) == pytest.approx(20.3)
    assert train(10.0, 6) == pytest.approx(30.3)
    assert train(1.0, 7) == pytest.approx(31.3)
    assert train(3.0, 4, "b", start_from=f"{tmp_path}/a@2") == pytest.approx(6.2)


def test_a_checkpoint_without_first_values_gains_them_at_its_next_resume(tmp_path, monkeypatch):
    def train(lr, steps):
        pipe = BATCHES.train(step, init=init, args={"lr": lr}, steps=steps)
        pipe.run_sync(run_dir=tmp_path, accept_changes=True)

    with monkeypatch.context() as as_in_version_1:
        as_in_version_1.setattr(
            "pipeline.device.steering.hyperparameters.Hyperparameters.start", lambda *_: None
        )
        train(0.1, 2)
    train(0.1, 3)
    train(10.0, 4)
    assert RunFolder(tmp_path).newest().step == 4
    assert load_state(tmp_path, like=init(None, 0.1))["w"] == pytest.approx(10.3)


def test_a_scalar_that_training_has_changed_stays_with_a_warning(tmp_path, caplog):
    def start(key, first):
        return {"total": jnp.float32(first), "frozen": 0.1}

    def add(state, batch, key):
        return {**state, "total": state["total"] + 1}, {}

    for first, steps in (1.0, 2), (50.0, 3):
        pipe = BATCHES.train(add, init=start, args={"first": first}, steps=steps)
        pipe.run_sync(run_dir=tmp_path, accept_changes=True)
    assert load_state(tmp_path) == {"total": 4, "frozen": np.float32(0.1)}
    assert '"total" as 50 instead of 1, but it keeps the 3' in caplog.text
    assert "frozen" not in caplog.text


def test_a_restored_scalar_outlives_a_change_to_something_else(tmp_path):
    def scaled(state, batch, key, lr):
        return {**state, "w": state["w"] + lr * state["scale"]}, {}

    def zeros(key):
        return {"w": jnp.zeros(()), "scale": jnp.zeros(())}

    base = BATCHES.train(scaled, state={"w": 0.0, "scale": 2.0}, args={"lr": 0.0}, steps=1)
    base.run_sync(run_dir=tmp_path / "base")
    for lr, steps in (1.0, 1), (10.0, 2):
        pipe = BATCHES.train(scaled, init=zeros, restore=tmp_path / "base", args={"lr": lr}, steps=steps)
        pipe.run_sync(run_dir=tmp_path / "a", accept_changes=True)
    assert load_state(tmp_path / "a") == {"w": 22, "scale": 2}


def test_replay_has_the_learning_rate_that_caused_the_fault(tmp_path):
    BATCHES.train(step, init=init, args={"lr": 1.0}, steps=2).run_sync(run_dir=tmp_path)
    pipe = BATCHES.train(step, init=init, args={"lr": 3e38})
    with pytest.raises(NumericsError, match="at step 4"):
        pipe.run_sync(run_dir=tmp_path, accept_changes=True)
    assert "step 4" in str(pipe.replay(tmp_path))


@pytest.mark.parametrize("steps", [None, 10])
def test_a_fork_may_end_sooner_but_not_before_its_start(steps, tmp_path):
    BATCHES.train(count, state=0.0, steps=steps).checkpoint(keep_every=2).run_sync(run_dir=tmp_path / "a")
    for last in 4, 7:
        pipe = BATCHES.train(count, state=0.0, steps=last)
        summary = pipe.run_sync(run_dir=tmp_path / str(last), start_from=f"{tmp_path}/a@4")
        assert (summary.status, summary.steps) == ("finished", last)
        assert load_state(tmp_path / str(last)) == sum(range(4 * last))
    with pytest.raises(CheckpointError, match=r"steps is 3, but the run is at step 4.*a@2"):
        BATCHES.train(count, state=0.0, steps=3).run_sync(
            run_dir=tmp_path / "b", start_from=f"{tmp_path}/a@4"
        )
    assert not (tmp_path / "b").exists()


def test_a_run_that_a_callback_has_ended_goes_on_once_it_has_steps(tmp_path):
    stopping = BATCHES.train(count, state=0.0, callbacks=[lambda event: event.stop()])
    assert stopping.run_sync(run_dir=tmp_path).steps == 1
    assert BATCHES.train(count, state=0.0, steps=3).run_sync(run_dir=tmp_path).steps == 3
    assert load_state(tmp_path) == sum(range(12))


def test_a_resume_does_without_the_weights_that_the_run_began_with(tmp_path):
    def tuning(steps):
        return BATCHES.train(count, state=0.0, restore=tmp_path / "base", steps=steps)

    BATCHES.train(count, state=1000.0, steps=1).run_sync(run_dir=tmp_path / "base")
    tuning(1).run_sync(run_dir=tmp_path / "a")
    shutil.rmtree(tmp_path / "base")
    with pytest.raises(DefinitionError, match="base does not exist"):
        tuning(1).run_sync(run_dir=tmp_path / "new")
    assert not (tmp_path / "new").exists()
    shutil.copytree(tmp_path / "a", tmp_path / "damaged")
    tuning(2).run_sync(run_dir=tmp_path / "a")
    assert load_state(tmp_path / "a") == 1006 + sum(range(8))

    # This run has to start over, which it must not do from `state`.
    shutil.rmtree(RunFolder(tmp_path / "damaged").chosen().weights[0])
    with pytest.warns(PipelineWarning), pytest.raises(DefinitionError, match="base does not exist"):
        tuning(2).run_sync(run_dir=tmp_path / "damaged")


def test_a_mistyped_address_is_told_the_right_forms(tmp_path):
    with pytest.raises(CheckpointError, match="RUN@20000 or RUN@best"):
        load_state(f"{tmp_path}/a@latest")
