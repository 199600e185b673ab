"""A run that ends on a checkpoint's step saves that step once."""

import contextlib

import jax.numpy as jnp
import pytest

from pipeline import Pipeline, StageError, load_state
from pipeline.checkpoint.store import Checkpoint, RunFolder

pytestmark = pytest.mark.device


def step(state, batch, key):
    return state + 1, {"loss": jnp.sum(batch)}


@pytest.mark.parametrize(
    ("source", "steps", "finishes"),
    [
        (Pipeline(range(100)), 6, True),
        (Pipeline(range(100), lanes=2, epochs=None), 6, True),
        (Pipeline(range(24)), None, True),
        (Pipeline(range(100)).map(lambda n: n // (n != 24)), None, False),
    ],
)
def test_the_last_step_is_saved_once(source, steps, finishes, tmp_path):
    pipe = source.batch(4).train(step, state=0, steps=steps).checkpoint(every=3, keep=5)
    with contextlib.nullcontext() if finishes else pytest.raises(StageError):
        pipe.run_sync(run_dir=tmp_path)
    records = [Checkpoint.load(each).record for each in RunFolder.existing(tmp_path).checkpoint_folders()]
    assert sorted((each["step"], each["finished"]) for each in records) == [(3, False), (6, finishes)]
    assert load_state(tmp_path) == 6
