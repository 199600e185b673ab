"""What a sink writes, its source reads back as it was."""

import itertools
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline import DataError, Pipeline, sinks, sources

KINDS = ["parquet", "jsonl", "msgpack", "tfrecord"]
WHOLE = st.integers(-(2**63), 2**63 - 1) | st.sampled_from([1, 2**24 + 1, 2**53 + 1])
TEXT = st.text(st.characters(codec="utf-8"), max_size=4)
FIELDS = {
    "id": st.none() | WHOLE,
    "count": st.none() | st.integers(-5, 2**25),
    "hash": st.integers(0, 2**64 - 1).map(np.uint64),
    "flag": st.none() | st.booleans(),
    "text": st.none() | TEXT,
    "pair": st.lists(WHOLE, min_size=2, max_size=2),
    "grid": st.lists(st.integers(0, 255), min_size=4, max_size=4).map(
        lambda cells: np.uint8(cells).reshape(2, 2)
    ),
}
NESTED = {
    "gaps": st.lists(st.none() | WHOLE, min_size=2, max_size=2),
    "box": st.fixed_dictionaries({"x": st.none() | WHOLE, "name": TEXT}),
}
WAYS = [lambda pipe: pipe, lambda pipe: pipe.batch(1), lambda pipe: pipe.batch(3, last="pad")]


def typed(value):
    """Python's values with their types, since 1, 1.0 and True are equal."""
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, dict):
        return {name: typed(field) for name, field in value.items()}
    return list(map(typed, value)) if isinstance(value, list) else (type(value), value)


@pytest.fixture
def through(tmp_path, items):
    numbers = itertools.count()

    def through(kind, pipe):
        path = tmp_path / f"{next(numbers)}.{kind}"
        pipe.write(getattr(sinks, kind)(path)).run_sync()
        return items(Pipeline(getattr(sources, kind)(path)))

    return through


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=25)
@given(data=st.data(), way=st.sampled_from(WAYS))
def test_rows_read_back_as_they_were_written(through, kind, data, way):
    reals = st.floats(allow_nan=False, allow_infinity=False, width=32 if kind == "tfrecord" else 64)
    fields = FIELDS | {"real": reals} | ({} if kind == "tfrecord" else NESTED)
    rows = data.draw(st.lists(st.fixed_dictionaries(fields), min_size=1, max_size=5))
    assert typed(through(kind, way(Pipeline(rows)))) == typed(rows)


def test_a_column_with_gaps_keeps_its_type_through_a_batch(tmp_path):
    table = pa.table({"n": pa.array([123456789, None, 3, 4], "int32"), "flag": [True, False, None, None]})
    pq.write_table(table, tmp_path / "in.parquet")
    pipe = Pipeline(sources.parquet(tmp_path / "in.parquet")).batch(2).map(lambda batch: {**batch})
    pipe.write(
        *[getattr(sinks, kind)(tmp_path / f"out.{kind}") for kind in ("parquet", "jsonl", "csv")]
    ).run_sync()
    assert pq.read_table(tmp_path / "out.parquet").equals(table)
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    assert typed(list(map(json.loads, lines))) == typed(table.to_pylist())
    assert (tmp_path / "out.csv").read_text().split() == ["n,flag", "123456789,true", ",false", "3,", "4,"]


@pytest.mark.parametrize(
    "value",
    [1.7e9 + 1, np.float64([1, 2**24 + 1]), [0.5, 2**24 + 1], [0.5, 2**60 + 1], 1e300, 2**63],
    ids=str,
)
def test_tfrecord_refuses_a_number_that_it_would_change(through, value):
    with pytest.raises(DataError, match='on source row 1: field "x" cannot be written'):
        through("tfrecord", Pipeline([{"x": 1.0}, {"x": value}]))


def test_tfrecord_rounds_ordinary_floats(through):
    values = [0.1, 123456789.5, 6.02e23, 2.0**30, np.inf]
    assert through("tfrecord", Pipeline([{"x": x} for x in values])) == [{"x": x} for x in np.float32(values)]


@pytest.mark.parametrize(
    "cells",
    [[0.5, 2**53 + 1], [-1, 2**63], [np.datetime64(1, "ns"), np.datetime64("9999-01-01", "us")]],
    ids=str,
)
@pytest.mark.parametrize("way", WAYS)
def test_parquet_refuses_values_that_no_column_holds(through, cells, way):
    with pytest.raises(DataError, match='on source row 1: field "x" cannot be written'):
        through("parquet", way(Pipeline([{"x": cell} for cell in cells])))
