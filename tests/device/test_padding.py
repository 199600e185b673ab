"""Padding is never trained on, averaged over or predicted for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pipeline import DefinitionError, Pipeline, load_state

pytestmark = pytest.mark.device
ONE = {"mesh": {"data": 1}}
ROWS = Pipeline({"x": np.arange(1, 11, dtype=np.float32)})
PADDED = ROWS.batch(4, last="pad")
DOCUMENTS = [[1], [2, 3], [4, 5, 6], [7, 8, 9, 1, 2, 3, 4, 5]]
TOKENS = Pipeline([{"tokens": tokens} for tokens in DOCUMENTS])
BUCKETED = TOKENS.bucket([4, 8], size=2)
PACKED = TOKENS.pack(10).batch(2)


def floats(array):
    return array.astype(jnp.float32)


def total(pipe, add, metrics=lambda batch: {}, **options):
    def step(state, batch, key):
        return state + add(batch), metrics(batch)

    with pipe.train(step, state=np.float32(0), **ONE).open(**options) as run:
        list(run)
        return float(run.state)


def masked_sum(batch):
    return jnp.where(batch["valid"], batch["x"], 0).sum()


def scanned(add):
    return lambda batch: jax.lax.scan(lambda sum, row: (sum + add(row), None), np.float32(0), batch)[0]


@pytest.mark.parametrize(
    "add",
    [
        masked_sum,
        jax.jit(masked_sum),
        jax.checkpoint(masked_sum),
        scanned(masked_sum),
        lambda batch: jax.lax.cond(batch["x"][0] > 0, masked_sum, lambda _: np.float32(0), batch),
    ],
)
def test_a_step_that_uses_the_mask_gets_each_row_once(add):
    assert total(PADDED, add) == 55


def plain_sum(batch):
    return batch["x"].sum()


def printing(batch):
    jax.debug.callback(lambda _: None, batch["valid"])
    return plain_sum(batch)


@pytest.mark.parametrize(
    "add",
    [plain_sum, jax.jit(plain_sum), scanned(plain_sum), printing, lambda b: (masked_sum(b), plain_sum(b))[1]],
)
def test_a_step_that_does_not_is_refused_before_it_trains(add):
    pipe = PADDED.train(lambda s, b, key: (s + add(b), {"sum": masked_sum(b)}), state=np.float32(0))
    with pipe.open() as run, pytest.raises(DefinitionError, match='does not use their mask "valid"'):
        next(run)


def test_counting_the_real_rows_protects_nothing():
    def step(state, batch, key):
        return {"sum": state["sum"] + plain_sum(batch), "rows": state["rows"] + batch["valid"].sum()}, {}

    with pytest.raises(DefinitionError, match="does not use their mask"):
        PADDED.train(step, state={"sum": 0.0, "rows": 0}).run_sync()
    assert total(PADDED, lambda batch: floats(batch["valid"]).sum()) == 10


def test_the_count_of_real_rows_must_say_which_they_are():
    assert total(PADDED, lambda b: b["x"] @ floats(jnp.arange(4) < b["valid"].sum())) == 55
    with pytest.raises(DefinitionError, match="does not use their mask"):
        total(PADDED, lambda b: plain_sum(b) / floats(b["valid"].sum()))
    with pytest.raises(DefinitionError, match='does not use "segment_ids"'):
        language_model(PACKED, lambda b: 1 / floats((b["segment_ids"] > 0).sum()))


def test_an_eager_run_is_refused_too():
    assert total(PADDED, masked_sum, eager=True) == 55
    with pytest.raises(DefinitionError, match="does not use their mask"):
        total(PADDED, plain_sum, eager=True)


@pytest.mark.parametrize(
    ("pipe", "add"),
    [
        (PADDED.map(lambda b: {"x": b["x"], "w": b["valid"] * 0.5}), lambda b: 2 * b["x"] @ b["w"]),
        (PADDED.map(lambda b: {"x": b["x"], "pad": ~b["valid"]}), lambda b: b["x"] @ floats(~b["pad"])),
        (
            PADDED.map(lambda b: {**b, "y": np.where(b["valid"], 1, -100)}),
            lambda b: b["x"] @ floats(b["y"] > 0),
        ),
        (PADDED.map(lambda b: {"inputs": b}), lambda b: masked_sum(b["inputs"])),
        (PADDED.map(lambda b: {"x": b["x"][b["valid"]]}).take(2), lambda b: plain_sum(b) + 9.5),
        (PADDED.select({"x": "x", "real": "valid"}), lambda b: b["x"] @ floats(b["real"])),
    ],
)
def test_the_mask_may_be_renamed_or_put_into_another_field(pipe, add):
    assert total(pipe, add) == 55


@pytest.mark.parametrize("edit", [lambda b: {"x": b["x"]}, lambda b: {**b, "x": b["x"] + 0}])
def test_after_a_function_the_refusal_comes_with_the_padding_and_keeps_the_steps_before(edit, tmp_path):
    with pytest.raises(DefinitionError, match='their mask "valid"'):
        total(PADDED.map(edit), plain_sum, run_dir=tmp_path)
    assert load_state(tmp_path) == 36


def test_a_padded_batch_within_a_batch_needs_its_mask_too():
    nested = PADDED.batch(3)
    assert total(nested, scanned(masked_sum)) == 55
    with pytest.raises(DefinitionError, match="does not use their mask"):
        total(nested, scanned(plain_sum))


def language_model(pipe, weights, targets="tokens"):
    """Predicts each token from itself. `weights` says how much each counts."""

    def loss(table, batch):
        scores = jax.nn.log_softmax(table[batch["tokens"]])
        picked = jnp.take_along_axis(scores, batch[targets][..., None], axis=-1)[..., 0]
        return -(picked * floats(weights(batch))).sum()

    def step(table, batch, key):
        return table - jax.grad(loss)(table, batch), {}

    with pipe.train(step, state=np.zeros((10, 10), np.float32), **ONE).open() as run:
        list(run)
        return np.asarray(run.state)


def within_length(batch):
    return jnp.arange(batch["tokens"].shape[1]) < batch["tokens_length"][:, None]


def labelled(**options):
    items = TOKENS.map(lambda item: {**item, "labels": item["tokens"], "weight": [1.0] * len(item["tokens"])})
    return items.pack(10, **options).batch(2)


@pytest.mark.parametrize(
    ("pipe", "weights", "targets"),
    [
        (PACKED, lambda b: b["segment_ids"] > 0, "tokens"),
        (PACKED, lambda b: b["tokens"] != 0, "tokens"),
        (PACKED.select({"tokens": "tokens", "ids": "segment_ids"}), lambda b: b["ids"] > 0, "tokens"),
        (labelled(), lambda b: b["weight"], "tokens"),
        (labelled(pad_value={"labels": -1}), lambda b: b["labels"] >= 0, "labels"),
        (BUCKETED, lambda b: within_length(b) & b["valid"][:, None], "tokens"),
        (BUCKETED, lambda b: (b["tokens"] > 0) & b["valid"][:, None], "tokens"),
    ],
)
def test_any_field_that_tells_the_real_tokens_will_do(pipe, weights, targets):
    table = language_model(pipe, weights, targets)
    assert not table[0].any()
    assert table[1:].argmax(axis=1).tolist() == list(range(1, 10))


@pytest.mark.parametrize(
    ("pipe", "weights", "message"),
    [
        (PACKED, lambda b: jnp.ones(()), 'step does not use "segment_ids"'),
        (PACKED.select("tokens"), lambda b: jnp.ones(()), 'have lost "segment_ids"'),
        (
            TOKENS.pack(10, contiguous=True).batch(1),
            lambda b: jnp.ones(()),
            'step does not use "segment_ids"',
        ),
        (BUCKETED, lambda b: b["valid"][:, None], 'step does not use "tokens_length"'),
    ],
)
def test_a_loss_on_padded_tokens_is_refused(pipe, weights, message):
    with pytest.raises(DefinitionError, match=f'field "tokens" is padded, but .*{message}'):
        language_model(pipe, weights)


def attending(mask):
    """Scores each token after attention. The batch, the rows and the vocabulary are all of size 10."""

    def losses(table, batch):
        x = table[batch["tokens"]]
        x = jax.nn.softmax(jnp.where(mask(batch), x @ x.swapaxes(1, 2), -1e9)) @ x
        return -jnp.take_along_axis(jax.nn.log_softmax(x), batch["tokens"][..., None], axis=-1)[..., 0]

    return losses


def steps(pipe, loss):
    return (
        pipe.train(lambda s, b, key: (s - jax.grad(loss)(s, b), {}), state=np.eye(10), **ONE).run_sync().steps
    )


TEN = Pipeline([{"tokens": [1, 2, 3, 4, 5, 6], "other": [1] * (1 + i % 2)} for i in range(10)])
ONE_BUCKET = TEN.bucket([10], 10, last="drop")


@pytest.mark.parametrize(
    ("pipe", "mask"),
    [
        (
            TEN.pack(10, fields="tokens").batch(10),
            lambda b: b["segment_ids"][:, None] == b["segment_ids"][..., None],
        ),
        (TEN.select("tokens").bucket([10], 10, last="drop"), lambda b: within_length(b)[:, None]),
        (ONE_BUCKET, lambda b: (b["tokens"] > 0)[:, None] & jnp.tri(10, dtype=bool)),
    ],
)
def test_a_mask_for_attention_does_not_mask_the_loss(pipe, mask):
    losses = attending(mask)
    with pytest.raises(DefinitionError, match="a mask for attention is not enough"):
        steps(pipe, lambda s, b: losses(s, b).mean())
    assert steps(pipe, lambda s, b: (losses(s, b) * floats(b["tokens"] > 0)).mean()) == 1
    assert steps(pipe, lambda s, b: losses(s, b).mean(where=mask(b).any(axis=1))) == 1


def test_a_classifier_needs_its_mask_only_for_attention():
    def loss(table, batch):
        x = table[batch["tokens"]]
        return (jax.nn.softmax(x @ x.swapaxes(1, 2) * floats(within_length(batch))[:, None]) @ x)[
            :, 0, 0
        ].mean()

    assert steps(ONE_BUCKET, loss) == 1


def test_the_mask_must_be_that_of_the_scored_sequence():
    def losses(table, batch):
        context = (table[batch["other"]] * floats(batch["other"] > 0)[..., None]).sum(axis=1, keepdims=True)
        return ((table[batch["tokens"]] + context) * jax.nn.one_hot(batch["tokens"], 10)).sum(axis=-1)

    with pytest.raises(DefinitionError, match='does not use "tokens_length"'):
        steps(ONE_BUCKET, lambda s, b: losses(s, b).mean())
    assert steps(ONE_BUCKET, lambda s, b: (losses(s, b) * floats(within_length(b))).mean()) == 1


@pytest.mark.parametrize(
    ("pad_value", "weights"),
    [
        (0, lambda b: b["labels"] != -100),
        (0, lambda b: b["labels"] >= 0),
        ({"labels": 9}, lambda b: b["labels"] != 0),
        ({"labels": -1}, lambda b: jnp.ones(())),
    ],
)
def test_a_comparison_that_misses_the_pad_value_is_no_mask(pad_value, weights):
    with pytest.raises(DefinitionError, match='field "labels" is padded'):
        language_model(labelled(pad_value=pad_value), weights, "labels")


def test_negative_labels_need_no_mask_where_they_match_no_class():
    def loss(table, batch):
        return (table[batch["tokens"]] * jax.nn.one_hot(batch["labels"], 10)).mean()

    assert steps(labelled(pad_value={"labels": -100}), loss) == 1
    assert (
        steps(PACKED, lambda s, b: loss(s, {**b, "labels": jnp.where(b["tokens"] == 0, -1, b["tokens"])}))
        == 1
    )


def test_padding_that_changes_nothing_needs_no_mask():
    assert total(PACKED, lambda b: floats(b["tokens"]).sum()) == sum(map(sum, DOCUMENTS))
    assert language_model(TOKENS.pack(7, contiguous=True).batch(2), lambda b: jnp.ones(()))[1:].any()
    with pytest.raises(DefinitionError, match="is padded"):
        total(PACKED, lambda b: floats(b["tokens"]).mean())
    with pytest.raises(DefinitionError, match="is padded"):
        total(TOKENS.pack(10, pad_value=9).batch(2), lambda b: floats(b["tokens"]).sum())


def test_a_classifier_of_whole_sequences_needs_only_the_mask_of_rows():
    def loss(table, batch):
        errors = (table[batch["tokens"]].max(axis=1) - 1) ** 2
        return jnp.where(batch["valid"], errors, 0).sum()

    pipe = BUCKETED.train(lambda s, b, key: (s - jax.grad(loss)(s, b), {}), state=jnp.zeros(10), **ONE)
    assert pipe.run_sync().steps == 3


def evaluated(source, fn):
    evaluate = {"fn": lambda state, batch: {"mean": fn(batch)}, "source": source}
    pipe = ROWS.batch(4).train(lambda s, b, key: (s, {}), state=0.0, steps=0, evaluate=evaluate)
    return pipe.run_sync().metrics["eval/mean"]


MEAN = pytest.approx(np.concatenate(DOCUMENTS).mean())


@pytest.mark.parametrize("source", [BUCKETED, PACKED, PACKED.cache(), TOKENS.pack(8)])
def test_evaluate_averages_over_real_tokens(source):
    assert evaluated(source, lambda b: floats(b["tokens"])) == MEAN


@pytest.mark.parametrize(
    "fn",
    [
        lambda b: jnp.stack([b["tokens"]] * 8, axis=1),
        lambda b: jnp.stack([b["tokens"]] * 10, axis=2),
        lambda b: floats(b["tokens"]) + jnp.zeros((1, 10)),
        lambda b: jnp.exp(jnp.log(floats(b["tokens"])) * 2) / floats(b["tokens"]),
    ],
    ids=["heads", "features", "one length", "NaN in the padding"],
)
def test_evaluate_finds_the_axis_of_the_tokens(fn):
    assert evaluated(PACKED, fn) == MEAN


def test_evaluate_knows_a_shift_and_an_axis_that_is_as_long_by_chance():
    following = np.concatenate([tokens[1:] for tokens in DOCUMENTS]).mean()
    assert evaluated(BUCKETED, lambda b: b["tokens"][:, 1:]) == pytest.approx(following)
    assert evaluated(BUCKETED, lambda b: b["tokens"][:, :1] * 0 + jnp.arange(4)) == 1.5


@pytest.mark.parametrize("edit", [lambda pipe: pipe, lambda pipe: pipe.map(dict)])
def test_evaluate_finds_the_padding_along_a_later_axis(edit):
    spectrograms = Pipeline([{"mel": np.array([tokens] * 4)} for tokens in DOCUMENTS])
    source = edit(spectrograms.bucket([4, 8], size=2, axis=-1))
    assert evaluated(source, lambda b: floats(b["mel"])) == MEAN
    assert evaluated(source, lambda b: floats(b["mel"]).mean(axis=1)) == MEAN


def test_evaluate_tells_sequences_of_different_lengths_apart():
    pairs = Pipeline([{"source": [1, 1, 1], "target": [2]}, {"source": [1], "target": [4, 6]}]).bucket([4], 2)
    assert evaluated(pairs, lambda b: b["target"] * b["source"].max(axis=1, keepdims=True)) == 4
    with pytest.raises(DefinitionError, match='"source_length" or "target_length"'):
        evaluated(pairs, lambda b: b["target"] + b["source"])


@pytest.mark.parametrize("source", [BUCKETED, PACKED])
def test_evaluate_refuses_a_rows_mean_over_its_padding(source):
    with pytest.raises(DefinitionError, match='"mean" counts padding'):
        evaluated(source, lambda b: floats(b["tokens"]).mean(axis=1))


def test_evaluate_takes_a_rows_mean_over_its_real_tokens():
    expected = np.mean([np.mean(tokens) for tokens in DOCUMENTS])
    assert evaluated(
        BUCKETED, lambda b: floats(b["tokens"]).mean(1, where=within_length(b))
    ) == pytest.approx(expected)


@pytest.mark.parametrize("source", [ROWS.batch(4), PADDED, ROWS.batch(9)])
def test_rows_that_depend_on_one_another_do_not_see_padding(source, items):
    def others(batch):
        return batch["x"].sum() - batch["x"]

    expected = np.concatenate([others({"x": b["x"][b.get("valid", ...)]}) for b in items(source)])
    found = items(source.predict(lambda _, b: {"others": others(b), "sorted": -jnp.sort(-b["x"])}))
    assert np.concatenate([batch["others"] for batch in found]).tolist() == expected.tolist()
    assert sorted(np.concatenate([batch["sorted"] for batch in found])) == list(range(1, 11))
    assert evaluated(source, others) == pytest.approx(expected.mean())


def test_rows_that_depend_on_one_another_in_a_batch_of_one_size_need_the_mask():
    with pytest.raises(DefinitionError, match="depends on the other rows"):
        evaluated(PADDED, lambda b: jnp.full(4, b["x"].sum()))
    assert evaluated(PADDED, lambda b: jnp.full(4, masked_sum(b))) == pytest.approx(18.2)


def test_evaluate_leaves_out_the_padding_of_an_inner_batch():
    assert evaluated(PADDED.batch(2), lambda b: b["x"]) == 5.5


def test_evaluate_refuses_tokens_whose_padding_it_cannot_find():
    assert evaluated(PACKED.select("tokens"), lambda b: b["tokens"].sum(axis=1)) == 30
    with pytest.raises(DefinitionError, match='need "segment_ids"'):
        evaluated(PACKED.select("tokens"), lambda b: b["tokens"])
    with pytest.raises(DefinitionError, match=r"has shape \(2, 5\)"):
        evaluated(PACKED, lambda b: b["tokens"][:, ::2])


@pytest.mark.parametrize("edit", [dict, lambda b: {"tokens": b["tokens"]}])
def test_predict_gives_no_padded_row(edit, items):
    pipe = TOKENS.bucket([4, 8], size=[8, 4]).map(edit).predict(lambda _, b: {"sum": b["tokens"].sum(axis=1)})
    assert np.concatenate([batch["sum"] for batch in items(pipe)]).tolist() == list(map(sum, DOCUMENTS))


@pytest.mark.parametrize("axis", [0, -1])
def test_a_gradient_does_not_hide_that_padded_frames_are_scored(axis):
    clips = [np.ones((n, 3), np.float32) for n in (2, 4, 3)]
    pipe = Pipeline([{"mel": clip.T if axis else clip} for clip in clips]).bucket({"mel": 4}, 2, axis=axis)

    def steps(masked):
        def loss(weights, batch):
            mel = batch["mel"].swapaxes(1, 2) if axis else batch["mel"]
            errors = ((jnp.tanh(mel @ weights + 1) - mel) ** 2).sum(2)
            if masked:
                errors *= floats(jnp.arange(4)[None] < batch["mel_length"][:, None])
            return errors.sum(1) @ floats(batch["valid"])

        def step(weights, batch, key):
            return weights - jax.grad(loss)(weights, batch), {}

        return pipe.train(step, state=np.eye(3, dtype=np.float32), **ONE).run_sync().steps

    assert steps(masked=True) == 2
    with pytest.raises(DefinitionError, match='does not use "mel_length"'):
        steps(masked=False)
