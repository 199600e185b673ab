"""The form of a field that is missing from some records does not depend on how they are read."""

import json

import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline import Pipeline, sinks, sources
from pipeline.testing import check_resume

ROWS, GAPS = 120, (70, 101)
KINDS = ["csv", "parquet", "arrow", "jsonl", "msgpack", "tfrecord"]


def write(kind, path, rows):
    names = list({name: None for row in rows for name in row})
    table = pa.table({name: [row.get(name) for row in rows] for name in names})
    if kind == "parquet":
        pq.write_table(table, path, row_group_size=20, write_statistics=list(set(names) - {"late"}))
    elif kind == "arrow":
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table, 20)
    elif kind == "csv":
        lines = [",".join(str(row.get(name, "")) for name in names) for row in rows]
        path.write_text("\n".join([",".join(names), *lines, ""]))
    elif kind == "jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    elif kind == "msgpack":
        path.write_bytes(b"".join(map(msgpack.packb, rows)))
    else:
        Pipeline(rows).write(sinks.tfrecord(path)).run_sync()


@pytest.fixture(params=KINDS)
def source(request, tmp_path):
    """`some` is absent from two records of the second file, and `name` from all of the first."""
    rows = [{"n": n, "some": n} | ({"name": f"r{n}"} if n >= 60 else {}) for n in range(ROWS)]
    for n in GAPS:
        del rows[n]["some"]
    write(request.param, tmp_path / f"a.{request.param}", rows[:60])
    write(request.param, tmp_path / f"b.{request.param}", rows[60:])
    return lambda **options: getattr(sources, request.param)(tmp_path, **options)


def others():
    return Pipeline([{"n": 1000 + n, "some": 1000 + n} for n in range(ROWS)])


WAYS = {
    "in order": lambda source: Pipeline(source()),
    "full shuffle": lambda source: Pipeline(source(), shuffle=True),
    "streamed shuffle": lambda source: Pipeline(source(shuffle_bytes=1000), shuffle=True),
    "buffer": lambda source: Pipeline(source()).skip(1).shuffle_buffer(16),
    "cache": lambda source: Pipeline(source(), epochs=2).cache(),
    "select": lambda source: Pipeline(source()).select(["name", "some", "n"]),
    "batched before": lambda source: Pipeline(source()).batch(5).unbatch(),
    "mix": lambda source: Pipeline(sources.mix([Pipeline(source()), others()], until="all")),
    "concat": lambda source: Pipeline(sources.concat([others(), Pipeline(source())])).shuffle_buffer(16),
    "zip": lambda source: Pipeline(sources.zip([Pipeline(source()), Pipeline([{}] * ROWS)], fields="merged")),
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_a_field_with_gaps_has_one_form_in_every_batch(source, items, way):
    batches = items(way(source).batch(8))
    assert sum(len(batch["n"]) for batch in batches) >= ROWS - 1
    for batch in batches:
        assert {name: leaf.dtype for name, leaf in batch.items()} == {"n": "i8", "some": "f8", "name": "O"}
        numbers = batch["n"].tolist()
        np.testing.assert_equal(batch["some"].tolist(), [np.nan if n in GAPS else n for n in numbers])
        assert batch["name"].tolist() == [f"r{n}" if 60 <= n < ROWS else None for n in numbers]


def test_a_filter_that_removes_the_gaps_leaves_whole_numbers(source, items):
    pipe = Pipeline(source()).filter(lambda row: row.get("some") is not None).batch(8)
    assert {batch["some"].dtype.name for batch in items(pipe)} == {"int64"}


def test_rows_reach_other_processes(tmp_path, items):
    write("parquet", tmp_path / "a.parquet", [{"some": 1}, {}])
    pipe = Pipeline(sources.parquet(tmp_path))
    assert items(pipe.map(dict, runner="process")) == [{"some": 1}, {"some": None}]


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_gap_that_the_source_did_not_foresee_affects_only_its_batch(tmp_path, items, shuffle):
    write("parquet", tmp_path / "a.parquet", [{"n": n} if n in GAPS else {"late": n} for n in range(ROWS)])
    table = Pipeline(sources.parquet(tmp_path, columns=["late"]), shuffle=shuffle)
    pipe = Pipeline(sources.concat([table, Pipeline([{"late": 1}] * 50)])).shuffle_buffer(30).batch(8)
    found = {(np.isnan(batch["late"]).any(), batch["late"].dtype.name) for batch in items(pipe)}
    assert found == {(True, "float64"), (False, "int64")}
    check_resume(pipe.map(lambda batch: batch["late"].dtype.name), at=[3, 12])
