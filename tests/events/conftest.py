import time

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray


@pytest.fixture
def board():
    """Loads a folder as TensorBoard does, into {tag: [(step, array)]}."""

    def load(folder):
        loaded = EventAccumulator(str(folder), size_guidance={"tensors": 0}).Reload()
        return {
            tag: [(event.step, make_ndarray(event.tensor_proto)) for event in loaded.Tensors(tag)]
            for tag in loaded.Tags()["tensors"]
        }

    return load


@pytest.fixture
def eventually():
    def wait(condition):
        deadline = time.monotonic() + 60
        while not (result := condition()):
            assert time.monotonic() < deadline, "still false after a minute"
            time.sleep(0.01)
        return result

    return wait
