"""Whole numbers keep their values through every stage that puts items into arrays."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline import DataError, Pipeline, sources

EDGES = [0, -1, 2**24 + 1, 2**53, 2**53 + 1, -(2**53) - 1, 2**63 - 1, 2**63 + 1, -(2**63), 2**64 - 1]
CELLS = st.sampled_from(
    [*EDGES, None, 0.5, np.int32(7), np.uint64(2**63 + 3), np.uint64(3), np.int64(-(2**62) - 1)]
)


def plain(value):
    if isinstance(value, np.ndarray | list):
        return [plain(cell) for cell in (value.tolist() if isinstance(value, np.ndarray) else value)]
    value = value.item() if isinstance(value, np.generic) else value
    return None if value != value else value


@settings(max_examples=80)
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5), st.integers(1, 4))
def test_batches_and_their_rows_hold_the_values_that_went_in(items, pairs, size):
    pipe = Pipeline([{"one": pair[0], "both": list(pair)} for pair in pairs]).batch(size, last="pad")
    rows = items(pipe.unbatch().batch(3).unbatch())
    assert [(plain(row["one"]), plain(row["both"])) for row in rows] == [
        (plain(pair[0]), plain(list(pair))) for pair in pairs
    ]


COLUMNS = [
    np.uint64([2**63 + 1, 5]),
    np.int64([-(2**60) - 1, 6]),
    np.float32([0.5, 7]),
    np.ma.array([8, 9], mask=[1, 0]),
]


@pytest.mark.parametrize("other", COLUMNS[1:], ids=lambda column: column.dtype.name)
@pytest.mark.parametrize("axis", [False, True])
@pytest.mark.parametrize("combine", [sources.concat, lambda pipes: sources.mix(pipes, until="all")])
def test_sources_of_different_dtypes_are_combined_exactly(items, combine, axis, other):
    pipes = [Pipeline({"x": column[:, None] if axis else column}) for column in (COLUMNS[0], other)]
    (batch,) = items(Pipeline(combine(pipes)).shuffle_buffer(3).cache().batch(4))
    assert set(batch["x"].ravel().tolist()) == {*COLUMNS[0].tolist(), *other.tolist()}


def test_whole_numbers_with_gaps_come_out_of_a_batch_as_they_went_in(items, tmp_path):
    rows = [{"n": np.int16(1), "flag": True, "text": None}, {"n": None, "flag": None, "text": None}]
    batched = Pipeline(rows).batch(2)
    for pipe in (batched, batched.map(dict, runner="process"), batched.cache(tmp_path), batched.cache()):
        found = items(pipe.unbatch())
        assert found == rows
        assert (type(found[0]["n"]), type(found[0]["flag"])) == (np.int16, bool)


def test_a_batch_with_gaps_is_used_like_any_floats(items):
    (batch,) = items(Pipeline([4, None]).batch(2))
    assert (batch.dtype, repr(batch), type(np.nansum(batch))) == ("f8", "array([ 4., nan])", np.float64)
    assert type(batch / 2) is type(np.isnan(batch)) is np.ndarray
    assert pickle.loads(pickle.dumps(batch)).flags.writeable

    def divide(batch):
        batch /= 8
        return batch

    assert plain(items(Pipeline([4, None]).batch(2).map(divide).unbatch())) == [0.5, None]


def test_times_have_one_dtype_with_gaps_and_do_not_wrap(items):
    near, far = np.datetime64("2020-01-01", "ns"), np.datetime64("9999-01-01", "us")
    (gaps,), (both,) = items(Pipeline([near, None]).batch(2)), items(Pipeline([near, far]).batch(2))
    assert (gaps.dtype, np.isnat(gaps).tolist()) == ("M8[ns]", [False, True])
    assert [str(time)[:4] for time in both] == ["2020", "9999"]


def test_fields_that_some_items_lack_are_missing(items):
    rows = [{"x": 1}, {"x": 2, "text": "t", "vector": np.ones(2, "f4"), "box": {"w": 3}}, {"box": None}]
    (batch,) = items(Pipeline(rows).batch(3))
    assert (plain(batch["x"]), plain(batch["text"])) == ([1, 2, None], [None, "t", None])
    assert (plain(batch["vector"]), batch["vector"].dtype) == ([[None] * 2, [1, 1], [None] * 2], "f4")
    assert plain(batch["box"]["w"]) == [None, 3, None]
    with pytest.raises(DataError, match="the item is None in source row 1"):
        items(Pipeline([{"x": 1}, None]).batch(2))


@pytest.mark.parametrize("gather", [lambda pipe: pipe.bucket([3], 2), lambda pipe: pipe.pack(3)])
def test_sequences_are_gathered_exactly_or_refused(items, gather):
    def tokens(*sequences):
        (found,) = items(gather(Pipeline([{"x": sequence} for sequence in sequences])))
        return [cell for cell in plain(found["x"].ravel()) if cell != 0]

    assert tokens([2**63 + 1, 1], np.int64([2**60 + 1])) == [2**63 + 1, 1, 2**60 + 1]
    assert tokens([2**24 + 1, None], [5]) == [2**24 + 1, None, 5]
    with pytest.raises(DataError, match=r"row 1: .* no dtype holds its values exactly"):
        tokens([0.5], [2**53 + 1])


def test_text_has_one_dtype_after_a_mix(items):
    pipes = [Pipeline({"text": np.array([text] * 40)}) for text in ("a", "bb")]
    assert {batch["text"].dtype.kind for batch in items(Pipeline(sources.concat(pipes)).batch(7))} == {"O"}
