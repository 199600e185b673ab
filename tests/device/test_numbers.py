"""A device gets each number as it is, rounded as floats are, or not at all."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pipeline import DataError, Pipeline, serve

pytestmark = pytest.mark.device


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([None, 2**24 + 1], "holds 16777217, which would be rounded"),
        ([[1, None], [2, -(2**24) - 1]], "holds -16777217, which would be rounded"),
        ([None, 2**60 + 1], "holds 1152921504606846977, which would wrap or be rounded"),
        ([0.5, 2**60 + 1], "holds 1152921504606846977, which would wrap or be rounded"),
        ([1, 2**63 + 1], "holds 9223372036854775809, which would wrap"),
        ([np.inf, -1e300], r"holds -1e\+300, which would become infinite"),
    ],
)
def test_a_number_that_would_change_is_refused_with_its_record(items, cells, message):
    with pytest.raises(DataError, match=f'on source row 1: field "x" {message}'):
        items(Pipeline([{"x": cell} for cell in cells]).batch(4, last="pad").to_device())


def test_floats_narrow_and_gaps_are_nan(items):
    rows = [{"real": 0.1, "whole": 2**24}, {"real": 1.7e9 + 1, "whole": None}] * 2
    (batch,) = items(Pipeline(rows).batch(4).to_device())
    np.testing.assert_array_equal(batch["real"], np.float32([0.1, 1.7e9] * 2), strict=True)
    np.testing.assert_array_equal(batch["whole"], np.float32([2**24, np.nan] * 2), strict=True)
    (host,) = items(Pipeline(rows).batch(4))
    assert jax.jit(jnp.nansum)(host["whole"]) == 2**25


def test_a_mask_that_a_function_adds_is_not_dropped(items):
    (batch,) = items(Pipeline(range(4)).batch(4).map(lambda x: np.ma.masked_equal(x, 1)).to_device())
    np.testing.assert_array_equal(batch, [0, np.nan, 2, 3])


@pytest.mark.parametrize("large", [2**24 + 1, 2**60 + 1])
def test_predict_passes_ids_with_gaps_through_exactly(items, large):
    pipe = Pipeline([{"id": large, "x": 1}, {"id": None, "x": 2}]).batch(3)
    rows = items(pipe.predict(lambda state, batch: {"y": 2 * batch["x"]}, passthrough="id").unbatch())
    assert rows == [{"id": large, "y": 2}, {"id": None, "y": 4}]


@pytest.mark.anyio
async def test_serve_refuses_a_whole_number_that_its_example_would_round():
    example = {"x": np.zeros(2, np.float32)}
    async with serve(lambda state, batch: batch, example=example, buckets=[4]) as model:
        assert (await model({"x": [2**24, 0.1]}))["x"].tolist() == [2**24, np.float32(0.1)]
        for cells in ([2**24 + 1, 1], [2**60 + 1, 0.5], [1e300, 0]):
            with pytest.raises(DataError, match="which the example's float32 cannot"):
                await model({"x": cells})
        with pytest.raises(DataError, match="must be a number"):
            await model({"x": [1, None]})
