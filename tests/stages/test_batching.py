import collections
import dataclasses

import numpy as np
import pytest

from pipeline import DataError, Pipeline, StageError

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Sample:
    value: float


def test_pytrees_are_stacked_leaf_by_leaf(items):
    def row(i):
        return {
            "pair": Pair(i, np.float32(i)),
            "tokens": [i, i],
            "text": f"t{i}\0",
            "more": Sample(i / 2),
            "views": [np.ones(2), np.ones(3)],
        }

    (batch,) = items(Pipeline([row(0), row(1)]).batch(2))
    assert (batch["pair"].left.tolist(), batch["pair"].right.dtype) == ([0, 1], np.float32)
    assert (batch["tokens"].tolist(), batch["text"].tolist()) == ([[0, 0], [1, 1]], ["t0\0", "t1\0"])
    assert batch["more"].value.tolist() == [0, 0.5]
    assert [view.shape for view in batch["views"]] == [(2, 2), (2, 3)]


@pytest.mark.parametrize(
    ("values", "expected", "dtype"),
    [
        ([1, None], [1, np.nan], "float64"),
        ([None, np.float32(1)], [np.nan, 1], "float32"),
        ([1, 2.5], [1, 2.5], "float64"),
        ([[1, None], [2, 3]], [[1, np.nan], [2, 3]], "float64"),
        ([1, "x"], [1, "x"], "object"),
        ([None, "x"], [None, "x"], "object"),
        ([2**63, -1], [2**63, -1], "object"),
        ([["a", "b"], ["c", "d"]], [["a", "b"], ["c", "d"]], "object"),
    ],
)
def test_mixed_and_missing_values_keep_their_meaning(values, expected, dtype, items):
    (batch,) = items(Pipeline(values).batch(2))
    assert batch.dtype == dtype
    np.testing.assert_equal(batch.tolist(), expected)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (np.ones((2, 3)), np.ones(2), r'field "a.b" is \(2,\) in source row 3 but \(2, 3\) in source row 2'),
        ([1, 2], [1], r"is \(1,\) in source row 3 but \(2,\) in source row 2"),
        (1, {"c": 1}, r"has the fields \['c'\] in source row 3 but a single int"),
        ((1, 2), (1,), "is a tuple of 1 in source row 3 but a tuple of 2 in source row 2"),
    ],
)
def test_items_that_will_not_stack_name_field_shapes_and_records(first, second, message):
    rows = [{"a": {"b": value}} for value in (first, first, first, second)]
    with pytest.raises(DataError, match=message), Pipeline(rows).batch(2).open() as run:
        assert len(next(run)["a"]) == 1
        next(run)


def test_last_keeps_drops_or_pads(items):
    pipe = Pipeline({"x": np.arange(5)})
    assert [batch["x"].tolist() for batch in items(pipe.batch(2))] == [[0, 1], [2, 3], [4]]
    assert len(items(pipe.batch(2, last="drop"))) == 2
    padded = items(pipe.batch(3, last="pad", mask_field="real"))
    assert [(batch["x"].tolist(), batch["real"].tolist()) for batch in padded] == [
        ([0, 1, 2], [True] * 3),
        ([3, 4, 4], [True, True, False]),
    ]
    with pytest.raises(DataError, match="items must be dicts"):
        items(Pipeline(range(3)).batch(2, last="pad"))
    with pytest.raises(DataError, match='already have a field "x"'):
        items(pipe.batch(2, last="pad", mask_field="x"))


def test_unbatch_drops_padding_even_without_the_mask_and_restores_keys(items):
    pipe = (
        Pipeline({"x": np.arange(5)}).batch(4, last="pad").map(lambda batch: {"y": batch["x"] * 2}).unbatch()
    )
    assert items(pipe) == [{"y": 2 * x} for x in range(5)]
    with pytest.raises(StageError, match="on source row 3:"):
        items(pipe.map(lambda row: 1 / (row["y"] - 6)))


@pytest.mark.parametrize("dtype", ["uint8", "float32", "int64", "float64", "bool"])
def test_rows_and_columns_give_the_same_batches(dtype, items):
    pipe = Pipeline(
        {"flat": np.arange(50).astype(dtype), "deep": np.ones((50, 2), dtype)}, shuffle=True, epochs=2
    )
    for direct, through_rows in zip(items(pipe.batch(7)), items(pipe.map(dict).batch(7)), strict=True):
        for name in direct:
            np.testing.assert_array_equal(direct[name], through_rows[name], strict=True)
