"""Several sets of held-out data, and weighted means, against NumPy."""

import jax.numpy as jnp
import numpy as np
import pytest

from pipeline import DefinitionError, Pipeline, StageError
from pipeline.events import read_events

pytestmark = pytest.mark.device
RNG = np.random.default_rng(0)
DOCUMENTS = [RNG.integers(1, 10, length).astype(np.int32) for length in RNG.integers(1, 9, 23)]
TOKENS = np.concatenate(DOCUMENTS)
TEXTS = Pipeline([{"tokens": tokens} for tokens in DOCUMENTS])


def training(evaluate, **options):
    return (
        Pipeline(np.ones(24))
        .batch(4)
        .train(lambda w, batch, key: (w + 1, {}), state=0.0, evaluate=evaluate, **options)
    )


def means(fn, source, weight="weight"):
    return training({"fn": fn, "source": source, "weight": weight}, steps=1).run_sync().metrics


def test_each_set_has_its_own_tags_and_period_across_a_resume(tmp_path):
    def score(w, batch):
        return {"loss": batch + w}

    sets = {
        "wiki": {"source": Pipeline(np.zeros(6)).batch(4), "fn": score, "every": 2},
        "code": {"fn": score, "source": Pipeline(np.full(3, 10.0)).batch(4), "every": 3},
    }
    for steps in (4, 6):
        training(sets, steps=steps).run_sync(run_dir=tmp_path)
    curves = {
        name: [(event.step, event.value) for event in read_events(tmp_path, tags=[f"eval/{name}/loss"])]
        for name in sets
    }
    assert curves == {"wiki": [(2, 2), (4, 4), (6, 6)], "code": [(3, 13), (4, 14), (6, 16)]}


@pytest.mark.parametrize("padded", ["bucket", "pack"])
def test_a_mean_of_rows_weighted_by_tokens_is_the_mean_of_the_tokens(padded):
    def score(w, batch):
        tokens = batch["tokens"]
        real = (
            batch["segment_ids"] > 0
            if padded == "pack"
            else jnp.arange(tokens.shape[1])[None] < batch["tokens_length"][:, None]
        )
        counted = real & (tokens > 6)  # Some rows have none, so their mean is 0/0.
        weight = counted.sum(axis=1).astype(jnp.float32)
        return {
            "loss": jnp.where(counted, tokens**2, 0).sum(axis=1).astype(jnp.float32) / weight,
            "weight": weight,
        }

    source = TEXTS.bucket([4, 8], 4) if padded == "bucket" else TEXTS.pack(8).batch(4)
    assert means(score, source)["eval/loss"] == pytest.approx((TOKENS[TOKENS > 6] ** 2).mean(), rel=1e-6)


def test_weights_for_tokens_leave_padding_out_and_add_up_for_a_row():
    def score(w, batch):
        return {"loss": batch["tokens"] ** 2, "length": batch["tokens_length"], "weight": batch["tokens"] + 1}

    found = means(score, TEXTS.bucket([4, 8], 4))
    lengths = np.concatenate([[len(each)] * len(each) for each in DOCUMENTS])
    assert found["eval/loss"] == pytest.approx(np.average(TOKENS**2, weights=TOKENS + 1))
    assert found["eval/length"] == pytest.approx(np.average(lengths, weights=TOKENS + 1))
    assert found["eval/weight"] == pytest.approx((TOKENS + 1).mean())
    by_row = means(score, TEXTS.bucket([4, 8], 4), "length")
    assert by_row["eval/loss"] == pytest.approx(np.average(TOKENS**2, weights=lengths))


@pytest.mark.parametrize(
    ("outputs", "error", "message"),
    [
        (lambda x: {"loss": x, "weights": x}, DefinitionError, 'no such output; did you mean "weights"'),
        (
            lambda x: {"loss": x[:, :2], "weight": x},
            DefinitionError,
            r'"loss" has shape \(4, 2\), which does not go',
        ),
        (lambda x: {"loss": x, "weight": x * 0}, DefinitionError, "is 0 for all its data"),
        (lambda x: {"loss": x, "weight": -x}, StageError, "must be finite and at least 0, not -1"),
    ],
)
def test_unfit_weights_are_refused(outputs, error, message):
    with pytest.raises(error, match=message):
        means(lambda w, batch: outputs(batch), Pipeline(np.ones((4, 3))).batch(4))


def test_mistakes_in_the_sets_are_refused_at_once():
    fit = {"fn": lambda w, batch: {}, "source": [1]}
    with pytest.raises(DefinitionError, match='evaluate needs "source"'):
        training({"wiki": fit, "code": {"fn": fit["fn"]}})
    with pytest.raises(DefinitionError, match='has a set "a/b"'):
        training({"a/b": fit})
    with pytest.raises(DefinitionError, match='evaluate needs "fn"'):
        training({"source": {"x": [1]}})
