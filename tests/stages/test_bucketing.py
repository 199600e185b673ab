import itertools

import numpy as np
import pytest

from pipeline import Pipeline
from pipeline.errors import DataError, DefinitionError, PipelineWarning, StageError
from pipeline.testing import check_resume


def items(*lengths):
    return [{"id": i, "tokens": [i + 1] * length} for i, length in enumerate(lengths)]


MIXED = items(*np.random.default_rng(0).integers(0, 17, 45))


def read(pipe, position=None):
    with pipe.open(position=position) as run:
        return list(run)


def ids(batches):
    return [batch["id"][batch.get("valid", slice(None))].tolist() for batch in batches]


def test_batches_are_padded_to_their_bucket_and_say_the_real_lengths():
    first, second = read(Pipeline(items(1, 4, 2)).bucket([2, 4], 2, pad_value=-1))
    assert {name: value.tolist() for name, value in first.items()} == {
        "id": [0, 2],
        "tokens": [[1, -1], [3, 3]],
        "tokens_length": [1, 2],
        "valid": [True, True],
    }
    assert second["tokens"].tolist() == [[2] * 4] * 2
    assert second["valid"].tolist() == [True, False]


def test_there_is_one_shape_for_each_length_and_unbatch_gives_every_item_back():
    pipe = Pipeline(MIXED).bucket([4, 8, 16], [8, 4, 2])
    assert {(b["tokens"].shape, b["tokens"].dtype.name) for b in read(pipe)} == {
        (shape, "int64") for shape in [(8, 4), (4, 8), (2, 16)]
    }
    rows = sorted(read(pipe.unbatch()), key=lambda row: row["id"])
    assert [row["tokens"][: row["tokens_length"]].tolist() for row in rows] == [i["tokens"] for i in MIXED]


@pytest.mark.parametrize(("last", "expected"), [("keep", [[0, 2], [1], [3]]), ("drop", [[0, 2]])])
def test_part_filled_batches(last, expected):
    batches = read(Pipeline(items(1, 4, 2, 1)).bucket([2, 4], 2, last=last))
    assert [batch["id"].tolist() for batch in batches] == expected
    assert "valid" not in batches[0]


def test_a_rare_length_does_not_wait_for_ever():
    pipe = Pipeline(items(4, *[1] * 8))
    assert ids(read(pipe.bucket([2, 4], 2, window=5))) == [[1, 2], [3, 4], [0], [5, 6], [7, 8]]
    with pytest.warns(PipelineWarning, match="length 4 are too rare"):
        assert len(read(pipe.bucket([2, 4], 2, window=5, last="drop"))) == 4


def test_several_sequences_share_the_bucket_of_the_longest_and_others_are_stacked():
    item = {"audio": np.ones((3, 2), np.float32), "text": np.array([7], np.uint8), "speaker": np.zeros(9)}
    (batch,) = read(Pipeline([item]).bucket([2, 4], 1, fields=["audio", "text"], pad_value={"text": 255}))
    assert (batch["audio"].shape, batch["audio"].dtype, batch["audio"].sum()) == ((1, 4, 2), np.float32, 6)
    assert batch["text"].tolist() == [[7, 255, 255, 255]]
    assert (batch["audio_length"][0], batch["text_length"][0], batch["speaker"].shape) == (3, 1, (1, 9))


def test_bare_sequences_are_called_tokens_and_empty_ones_keep_the_dtype():
    (batch,) = read(Pipeline([[], np.array([5], np.int16)]).bucket([2], 2))
    assert (batch["tokens"].tolist(), batch["tokens"].dtype) == ([[0, 0], [5, 0]], np.int16)


def test_an_item_that_is_too_long():
    pipe, seen = Pipeline(items(1, 9, 2)), []
    with pytest.raises(DataError, match='row 1: field "tokens" is 9 long'), pipe.bucket([4], 1).open() as run:
        seen.extend(run)
    assert ids(seen) == [[0]]
    assert ids(read(pipe.bucket([4], 1, too_long="drop"))) == [[0], [2]]
    assert read(pipe.bucket([4], 3, too_long="truncate"))[0]["tokens_length"].tolist() == [1, 4, 2]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (["some text"], {}, "turn it into tokens"),
        ([{"a": 1}], {}, "none of the fields"),
        ([{"a": None}], {}, '"a" is missing'),
        (items(1), {"fields": "token"}, 'did you mean "tokens"'),
        (items(1), {"fields": "id"}, "must be a sequence of numbers"),
        (items(1), {"pad_value": {"token": 1}}, 'did you mean "tokens"'),
        (items(1), {"pad_value": 0.5}, "does not fit"),
        ([np.ones(1, np.uint8)], {"pad_value": -100}, "does not fit"),
        ([np.ones(1, np.float16)], {"pad_value": 1e9}, "does not fit"),
        ([np.ones((1, 2)), np.ones((1, 3))], {}, r"is \(1, 3\) in .* row 1 but \(1, 2\) in .* row 0"),
        ([{"x": [1]}, {"x": None, "y": [1]}], {}, r"row 1: its sequences are \['y'\]"),
        ([{"x": [1], "y": {}}, {"x": [1], "y": 1}], {}, "row 1"),
        ([{"x": [1], "valid": 1}], {}, "set mask_field"),
        ([{"x": [1], "x_length": 1}], {}, "which bucket adds"),
    ],
)
def test_bad_items(data, options, message):
    with pytest.raises(DataError, match=message):
        read(Pipeline(data).bucket([4], 2, **options))


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda pipe: pipe.bucket([8, 4], 2), "lengths must rise"),
        (lambda pipe: pipe.bucket([4, 8], [2]), "one for each of the 2 lengths"),
        (lambda pipe: pipe.bucket([4], 8, window=2), "window must be at least 8"),
        (lambda pipe: pipe.batch(2).bucket([4], 2), "already in batches"),
    ],
)
def test_bad_definitions(declare, message):
    with pytest.raises(DefinitionError, match=message):
        read(declare(Pipeline(MIXED)))


def test_a_batch_names_its_members():
    with pytest.raises(StageError) as caught:
        read(Pipeline(items(1, 4, 2)).bucket([2, 4], 2).map(lambda batch: 1 / 0))
    assert [key.row for key in caught.value.key.members] == [0, 2]


@pytest.mark.filterwarnings("ignore:.*too rare")
@pytest.mark.parametrize("options", [{}, {"window": 4, "too_long": "drop"}, {"window": 7, "last": "drop"}])
def test_resume_at_every_position(options):
    lengths = [4, 8, 12] if "too_long" in options else [4, 8, 16]
    check_resume(Pipeline(MIXED).shuffle_buffer(6).bucket(lengths, 3, **options))


@pytest.mark.parametrize("last", ["pad", "drop"])
@pytest.mark.parametrize("stop", [1, 2, 3, 9])
def test_more_epochs_after_a_position_in_the_drain_lose_and_repeat_nothing(last, stop):
    data = items(1, 1, 3, 1, 5)
    with Pipeline(data).bucket([2, 4, 6], 2, last=last).open() as run:
        before, position = list(itertools.islice(run, stop)), run.position()
    after = read(Pipeline(data, epochs=2).bucket([2, 4, 6], 2, last=last), position)
    assert sorted(itertools.chain(*ids(before + after))) == sorted(2 * [*range(5)])


def clips(*lengths):
    return [
        {"id": i, "wave": np.ones(samples, np.float32), "text": [7] * letters, "speaker": [0.5, 0.5]}
        for i, (samples, letters) in enumerate(lengths)
    ]


def test_each_field_has_its_own_lengths_and_an_item_takes_the_first_bucket_that_holds_all():
    pipe = Pipeline(clips((90, 2), (300, 1), (10, 5), (100, 4))).bucket(
        {"wave": [100, 400], "text": [4, 8]}, 2
    )
    long, short = read(pipe)
    assert ids([long, short]) == [[1, 2], [0, 3]]
    assert {(b["id"][0], b["wave"].shape, b["text"].shape, b["speaker"].shape) for b in (short, long)} == {
        (0, (2, 100), (2, 4), (2, 2)),
        (1, (2, 400), (2, 8), (2, 2)),
    }
    assert "speaker_length" not in short
    check_resume(pipe)


def test_a_field_may_have_one_length_and_is_cut_or_refused_at_its_own():
    data, lengths = Pipeline(clips((150, 6))), {"wave": [100, 400], "text": 4}
    (batch,) = read(data.bucket(lengths, 1, too_long="truncate"))
    assert (batch["wave_length"][0], batch["text_length"][0], batch["text"].shape) == (150, 4, (1, 4))
    with pytest.raises(DataError, match='"text" is 6 long, but the longest bucket is 4'):
        read(data.bucket(lengths, 1))


@pytest.mark.parametrize("axis", [-1, {"mel": 1}])
@pytest.mark.parametrize("lengths", [[4, 8], {"mel": [4, 8], "text": 2}])
def test_a_spectrogram_is_padded_along_its_last_axis(axis, lengths):
    rows = [{"mel": np.arange(3.0 * n).reshape(3, n), "text": [n]} for n in (2, 7, 4, 5, 1, 0)]
    pipe = Pipeline(rows).bucket(lengths, 2, axis=axis, pad_value={"mel": -1})
    assert {(b["mel"].shape, b["mel"].flags.c_contiguous) for b in read(pipe)} == {
        ((2, 3, 4), True),
        ((2, 3, 8), True),
    }
    found = {row["text"][0]: row for row in read(pipe.unbatch())}
    for row in rows:
        (n,) = row["text"]
        assert found[n]["mel_length"] == n
        np.testing.assert_array_equal(found[n]["mel"][:, :n], row["mel"])
        assert (found[n]["mel"][:, n:] == -1).all()
    check_resume(pipe)


def test_columns_are_padded_along_their_axis_too():
    mel = np.arange(24).reshape(2, 4, 3)
    (batch,) = read(Pipeline({"mel": mel}).bucket([5], 2, axis=1))
    np.testing.assert_array_equal(batch["mel"], np.pad(mel, [(0, 0), (0, 0), (0, 2)]))


@pytest.mark.parametrize(
    ("axis", "second", "message"),
    [
        (1, np.ones(3), r'row 1.*"mel" has the shape \(3,\), so it has no axis 1'),
        (1, np.ones((4, 2)), r'"mel" is \(4, 2\) in .* but \(3, 2\) in .*only axis 1 may differ'),
        ({"mell": 1}, np.ones((3, 2)), 'axis names "mell".*"mel"'),
    ],
)
def test_an_axis_that_does_not_fit_names_the_record(axis, second, message):
    with pytest.raises(DataError, match=message):
        read(Pipeline([{"mel": np.ones((3, 2))}, {"mel": second}]).bucket([4], 2, axis=axis))


@pytest.mark.parametrize(
    "lengths", [{}, {"a": []}, {"a": [1, 2], "b": [1]}, {"a": [1, 2], "b": [2, 1]}, {"a": [2, 2], "b": 3}]
)
def test_lengths_by_field_must_make_rising_buckets(lengths):
    with pytest.raises(DefinitionError, match="lengths must"):
        Pipeline([]).bucket(lengths, 2)


def test_a_truncated_item_takes_the_first_bucket_that_then_holds_it():
    pipe = Pipeline(clips((50, 6))).bucket({"wave": [100, 400], "text": 4}, 1, too_long="truncate")
    assert [batch["wave"].shape for batch in read(pipe)] == [(1, 100)]
