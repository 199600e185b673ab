import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline import Pipeline
from pipeline.errors import DataError, DefinitionError
from pipeline.testing import check_resume


def documents(*lengths):
    """Every token is different, and says which document it is in."""
    return [list(range(1000 * i + 1, 1000 * i + 1 + length)) for i, length in enumerate(lengths)]


def read(pipe, position=None):
    with pipe.open(position=position) as run:
        return list(run)


def segments(rows):
    return [
        row["tokens"][row["segment_ids"] == segment].tolist()
        for row in rows
        for segment in range(1, row["segment_ids"].max() + 1)
    ]


def test_items_go_whole_into_the_fullest_row_with_room():
    rows = read(Pipeline([[1, 2, 3], [4, 5, 6], [7, 8], [9]]).pack(5, pad_value=-1))
    assert [{name: value.tolist() for name, value in row.items()} for row in rows] == [
        {"tokens": [1, 2, 3, 7, 8], "segment_ids": [1, 1, 1, 2, 2], "positions": [0, 1, 2, 0, 1]},
        {"tokens": [4, 5, 6, 9, -1], "segment_ids": [1, 1, 1, 2, 0], "positions": [0, 1, 2, 0, 0]},
    ]


def test_contiguous_rows_are_full_and_in_order():
    rows = read(Pipeline([[1, 2, 3], [], [4, 5, 6, 7, 8, 9], [10]]).pack(4, contiguous=True))
    assert [row["tokens"].tolist() for row in rows] == [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 0, 0]]
    assert [row["segment_ids"].tolist() for row in rows] == [[1, 1, 1, 2], [1, 1, 1, 1], [1, 2, 0, 0]]
    assert rows[1]["positions"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("too_long", "expected"),
    [("split", [[1, 2], [3, 4], [5], [9]]), ("truncate", [[1, 2], [9]]), ("drop", [[9]])],
)
def test_an_item_that_is_too_long(too_long, expected):
    assert segments(read(Pipeline([[1, 2, 3, 4, 5], [9]]).pack(2, too_long=too_long))) == expected


@settings(max_examples=40)
@given(st.lists(st.integers(0, 20), max_size=30), st.integers(1, 4), st.booleans(), st.integers(1, 9))
def test_every_token_comes_out_once_in_a_run_of_its_document(lengths, open_rows, contiguous, window):
    data = documents(*lengths)
    options = {"too_long": "split", "open_rows": open_rows, "contiguous": contiguous, "window": window}
    rows = read(Pipeline(data).pack(8, **options))
    pieces = segments(rows)
    assert list(itertools.chain(*sorted(pieces))) == list(itertools.chain(*data))
    assert all(piece == list(range(piece[0], piece[-1] + 1)) for piece in pieces)
    assert contiguous or all(document in pieces for document in data if 0 < len(document) <= 8)
    assert all(value.shape == (8,) for row in rows for value in row.values())


def test_open_rows_leave_little_padding():
    data = [np.ones(n, np.int32) for n in np.random.default_rng(0).integers(1, 200, 2000)]
    assert np.mean([row["tokens"] for row in read(Pipeline(data).pack(256))]) > 0.96


def test_a_row_does_not_wait_for_ever():
    rows = read(Pipeline(documents(1, 4, 4, 4, 4)).pack(4, window=3))
    assert [row["tokens"][0] // 1000 for row in rows] == [1, 2, 0, 3, 4]


def test_fields_are_packed_alike_and_batch_with_their_dtypes():
    item = {"id": "a", "x": np.ones((2, 3), np.float32), "labels": np.array([4, 5], np.int32)}
    pipe = Pipeline([item] * 4).pack(5, fields=["x", "labels"], pad_value={"labels": -100}).batch(2)
    (batch,) = read(pipe)
    assert list(batch) == ["x", "labels", "segment_ids", "positions"]
    assert (batch["x"].shape, batch["x"].dtype, batch["labels"].dtype) == ((2, 5, 3), np.float32, np.int32)
    assert batch["labels"].tolist() == [[4, 5, 4, 5, -100]] * 2


def test_rows_cut_from_one_item_get_different_draws():
    draws = read(Pipeline(documents(12)).pack(4, contiguous=True).map(lambda row, rng: rng.random()))
    assert len(set(draws)) == 3


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (documents(1, 9), 'row 1: field "tokens" is 9 long, but a row is 4; set too_long'),
        ([{"id": 1, "x": [1]}], r"set fields=\['x'\] to leave it out"),
        ([{"x": [1], "y": [1, 2]}], '"x" is 1, "y" is 2'),
        ([{"x": [1]}, {"y": [1]}], "row 1: its fields are"),
        ([{"positions": [1]}], "which pack adds"),
    ],
)
def test_bad_items(data, message):
    with pytest.raises(DataError, match=message):
        read(Pipeline(data).pack(4))


def test_bad_definitions():
    with pytest.raises(DefinitionError, match="leave out too_long"):
        Pipeline([]).pack(4, contiguous=True, too_long="drop")
    with pytest.raises(DefinitionError, match="put pack before batch"):
        read(Pipeline([[1]]).batch(1).pack(4))


@pytest.mark.parametrize(
    "options",
    [
        {"too_long": "split", "open_rows": 3},
        {"too_long": "truncate", "window": 3},
        {"too_long": "drop", "open_rows": 1},
        {"contiguous": True},
    ],
)
def test_resume_at_every_position(options):
    data = documents(*np.random.default_rng(1).integers(0, 12, 20), 27, 3)
    check_resume(Pipeline(data, shuffle=True).pack(8, **options))


@pytest.mark.parametrize("stop", [1, 2, 9])
def test_more_epochs_after_a_position_in_the_drain_lose_and_repeat_nothing(stop):
    data = documents(3, 3, 3)
    with Pipeline(data).pack(4).open() as run:
        before, position = list(itertools.islice(run, stop)), run.position()
    after = read(Pipeline(data, epochs=2).pack(4), position)
    assert sorted(segments(before + after)) == sorted(2 * data)


@pytest.mark.parametrize("stage", ["pack", "bucket"])
def test_one_pad_value_fills_only_the_tokens(stage, items):
    item = {"input_ids": [5], "labels": [6], "loss_mask": [1], "w": [0.5], "keep": [True], "type_ids": [1]}
    pipe = Pipeline([item])
    [row] = items(pipe.pack(2, pad_value=9) if stage == "pack" else pipe.bucket([2], 1, pad_value=9))
    assert [row[name].ravel()[1] for name in item] == [9, 9, 0, 0, False, 0]


def test_one_pad_value_for_fields_that_may_be_weights_is_refused(items):
    pipe = Pipeline([{"text": [5], "counts": [1]}])
    with pytest.raises(DataError, match=r'pad_value=\{"text": 9\}'):
        items(pipe.pack(2, pad_value=9))
    assert items(pipe.pack(2, pad_value={"text": 9}))[0]["counts"].tolist() == [1, 0]
