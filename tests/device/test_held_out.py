"""`take` and `skip` as a split between training and evaluation."""

import jax.numpy as jnp
import numpy as np
import pytest

from pipeline import DefinitionError, Pipeline, sources

pytestmark = pytest.mark.device


def data(**options):
    return Pipeline({"i": np.arange(40)}, **options)


def even(item):
    return item["i"] % 2 == 0


def share_trained_on(training, held_out):
    def batched(pipe):
        return pipe if any(stage.kind == "batch" for stage in pipe.stages) else pipe.batch(4, last="drop")

    def step(seen, batch, key):
        return seen.at[batch["i"]].set(1), {}

    evaluate = {"fn": lambda seen, batch: {"seen": seen[batch["i"]]}, "source": batched(held_out)}
    return (
        batched(training).train(step, state=jnp.zeros(80), evaluate=evaluate).run_sync().metrics["eval/seen"]
    )


@pytest.mark.parametrize(
    ("training", "held_out", "reason"),
    [
        (data(shuffle=True, epochs=3).skip(8), data(shuffle=True).take(8), "shuffled order"),
        (data(shuffle=True).skip(8), data().take(8), "shuffled order"),
        (data(shuffle=True).take(32), data().skip(32), "shuffled order"),
        (data().shuffle_buffer(16).skip(8), data().take(8), "shuffled order"),
        (data(shuffle=True).cache().skip(8), data().take(8), "shuffled order"),
        (data(shuffle=True).take(36).cache().skip(8), data().take(36).cache().take(8), "shuffled order"),
        (Pipeline(sources.concat([data(shuffle=True).skip(8)])), data().take(8), "shuffled order"),
        (data(epochs=2).skip(8), data().take(8), "first epoch only"),
        (data().skip(8), data().take(12), "from 8 on are in both"),
        (data().skip(8), data().batch(4).take(3), "from 8 on are in both"),
        (data().skip(8), data().filter(even).take(8), "after a filter"),
        (data(shard=(1, 2)).take(16), data().skip(16), "different shards"),
        (data().split(0, 0.9), data().split(0.8, 1), "share the records from 0.8 to 0.9"),
    ],
)
def test_a_split_that_overlaps_is_refused(training, held_out, reason):
    with pytest.raises(DefinitionError, match=rf"{reason}.*split\(0, 0.8\)"):
        share_trained_on(training, held_out)


def test_the_same_file_is_the_same_data(tmp_path):
    (path := tmp_path / "rows.csv").write_text("i,j\n" + "".join(f"{i},0\n" for i in range(40)))
    training = Pipeline(sources.csv(path), shuffle=True).skip(8)
    with pytest.raises(DefinitionError, match="shuffled order"):
        share_trained_on(training, Pipeline(sources.csv(str(path), columns=["i"])).take(8))


@pytest.mark.parametrize(
    ("training", "held_out"),
    [
        (data().skip(8), data().take(8)),
        (data().batch(4).skip(2), data().take(8)),
        (data(epochs=2).take(32), data().skip(32)),
        (data().skip(8).shuffle_buffer(16).take(20), data().take(8)),
        (data(shuffle=True, epochs=3).skip(8).cache(), data().take(8)),
        (Pipeline(sources.concat([data().skip(8)]), epochs=3), data().take(8)),
        (data().filter(even).skip(4), data().filter(even).take(4)),
        (data(shuffle=True, epochs=3).split(0, 0.5).skip(4), data().split(0.5, 1).take(8)),
        (data(shuffle=True).skip(8), Pipeline({"i": np.arange(40, 80)}).take(8)),
    ],
)
def test_a_split_that_holds_runs(training, held_out):
    assert share_trained_on(training, held_out) == 0


def test_a_sample_of_the_training_data_may_be_evaluated():
    assert share_trained_on(data(shuffle=True, epochs=2), data(shuffle=True).take(8)) == 1
    assert share_trained_on(data().take(16), data().take(8)) == 1
