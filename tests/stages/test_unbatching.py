import json

import numpy as np
import pyarrow as pa
import pytest

from pipeline import DataError, Pipeline, sinks

ROWS = [{"id": i} for i in range(10)]


def written(pipe, tmp_path):
    stats = pipe.write(sinks.jsonl(tmp_path / "out.jsonl")).run_sync()
    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert stats.written == len(rows)
    return rows


def frame(batch):
    return pytest.importorskip("pandas").DataFrame({"id": batch["id"], "v": "a"})


FORMS = {
    "text constant": (lambda b: {"id": b["id"], "v": "a"}, lambda i: "a"),
    "None constant": (lambda b: {"v": None, "id": b["id"]}, lambda i: None),
    "NumPy constant": (lambda b: {"id": b["id"], "v": np.float32(0.5)}, lambda i: 0.5),
    "nested constant": (lambda b: {"id": b["id"], "v": {"version": 2}}, lambda i: {"version": 2}),
    "list of dicts": (lambda b: [{"id": i, "v": [i] * i} for i in b["id"]], lambda i: [i] * i),
    "column of dicts": (lambda b: {"id": b["id"], "v": [{"n": i} for i in b["id"]]}, lambda i: {"n": i}),
    "ragged arrays": (lambda b: {"id": b["id"], "v": [np.arange(i) for i in b["id"]]}, lambda i: [*range(i)]),
    "equal arrays": (lambda b: {"id": b["id"], "v": [np.full(3, i) for i in b["id"]]}, lambda i: [i] * 3),
    "large numbers": (lambda b: {"id": b["id"], "v": [0.5, 2**53 + 1] * (len(b["id"]) // 2)}, None),
    "Arrow table": (lambda b: pa.table({"id": b["id"], "v": ["a"] * len(b["id"])}), lambda i: "a"),
    "Arrow column": (lambda b: {"id": b["id"], "v": pa.array(b["id"] * 2)}, lambda i: 2 * i),
    "structured": (lambda b: np.rec.fromarrays([b["id"], -b["id"]], names="id,v"), lambda i: -i),
    "pandas table": (frame, lambda i: "a"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_batched_result_is_written_and_unbatched_as_its_rows(form, tmp_path):
    function, value = FORMS[form]
    function({"id": np.arange(2)})
    value = value or (lambda i: 2**53 + 1 if i % 2 else 0.5)
    pipe = Pipeline(ROWS).batch(4).map(function)
    expected = [{"id": i, "v": value(i)} for i in range(10)]
    assert written(pipe, tmp_path) == expected
    (tmp_path / "out.jsonl").unlink()
    assert written(pipe.unbatch(), tmp_path) == expected


def test_a_batch_boiled_down_to_single_values_is_one_row(tmp_path):
    pipe = Pipeline(ROWS).batch(5).map(lambda b: {"total": b["id"].sum(), "of": "ids"})
    assert written(pipe, tmp_path) == [{"total": 10, "of": "ids"}, {"total": 35, "of": "ids"}]


def test_the_groups_of_a_pandas_result_are_kept(tmp_path):
    pd = pytest.importorskip("pandas")
    pipe = (
        Pipeline(ROWS).batch(10).map(lambda b: pd.DataFrame({**b, "odd": b["id"] % 2}).groupby("odd").sum())
    )
    assert written(pipe, tmp_path) == [{"odd": 0, "id": 20}, {"odd": 1, "id": 25}]


def test_a_table_made_of_one_item_is_written_as_its_rows(tmp_path):
    pipe = Pipeline(range(3)).map(lambda n: pa.table({"n": [n] * n}) if n else {"n": [0]})
    assert written(pipe, tmp_path) == [{"n": [0]}, {"n": 1}, {"n": 2}, {"n": 2}]


def test_a_list_of_arrays_in_each_item_comes_back_as_it_was(tmp_path):
    items = [{"v": [np.array(i), np.array(-i)]} for i in range(5)]
    assert written(Pipeline(items).batch(3), tmp_path) == [{"v": [i, -i]} for i in range(5)]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda b: {"id": b["id"], "v": b["id"][:1], "c": 1}, 'field "v" has 1 rows but field "id" has 4'),
        (lambda b: {"id": b["id"], "v": list(np.eye(4))}, "either axis could be the rows"),
        (lambda b: {"id": b["id"], "v": tuple(b["id"])}, "could be a column or a constant"),
    ],
)
def test_a_result_without_clear_rows_is_refused(function, message, tmp_path):
    with pytest.raises(DataError, match=message):
        written(Pipeline(ROWS).batch(4).map(function), tmp_path)
