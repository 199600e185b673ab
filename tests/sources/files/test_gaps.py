"""Whole numbers with missing cells that a source's first look at its files did not show."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline import Pipeline, sources
from pipeline.sources.tables import delimited, row_groups
from pipeline.testing import check_resume

ROWS, GAPS = 120, (70, 101)


@pytest.fixture(params=["csv", "parquet"])
def source(request, tmp_path, save, monkeypatch):
    """`early` has a gap in its first row, `late` and `flag` only in the second file."""
    monkeypatch.setattr(delimited, "_SURVEY_BYTES", 1)
    monkeypatch.setattr(delimited, "_SURVEY_FILES", 1)
    monkeypatch.setattr(row_groups, "_SURVEY_FILES", 1)
    rows = [
        {"early": n or None, "late": None if n in GAPS else n, "flag": None if n in GAPS else True}
        for n in range(ROWS)
    ]
    for name, some in (("a", rows[:60]), ("b", rows[60:])):
        if request.param == "parquet":
            pq.write_table(pa.Table.from_pylist(some), tmp_path / f"{name}.parquet", row_group_size=20)
        else:
            lines = [",".join(map(str, row.values())).replace("None", "") for row in some]
            save(f"{name}.csv", "\n".join(["early,late,flag", *lines]))
    return lambda **options: getattr(sources, request.param)(tmp_path, **options)


WAYS = {
    "in order": Pipeline,
    "streamed shuffle": lambda source: Pipeline(source, shuffle=True),
    "buffer": lambda source: Pipeline(source).shuffle_buffer(16),
    "cache": lambda source: Pipeline(source, epochs=2).cache(),
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_only_a_batch_with_a_late_gap_is_floats(source, items, way):
    batches = items(way(source(shuffle_bytes=1000)).batch(8))
    assert any(np.isnan(batch["late"]).any() for batch in batches)
    for batch in batches:
        expected = ["f8", "f8", "f8"] if np.isnan(batch["late"]).any() else ["f8", "i8", "?"]
        assert [leaf.dtype for leaf in batch.values()] == expected
        assert not any(map(np.ma.isMaskedArray, batch.values()))


@pytest.mark.parametrize("other", [{"early": np.arange(ROWS)}, [{"early": 1}] * ROWS, None])
def test_after_a_mix_only_a_batch_with_a_gap_is_floats(source, items, other):
    gapped = Pipeline(source(columns=["early"]))
    pipe = Pipeline(sources.mix([gapped, gapped if other is None else Pipeline(other)], until="all"))
    found = {(np.isnan(batch["early"]).any(), batch["early"].dtype.name) for batch in items(pipe.batch(7))}
    assert found == {(True, "float64"), (False, "int64")}


def test_a_resumed_buffer_gives_the_same_dtypes(source):
    check_resume(Pipeline(source()).shuffle_buffer(4).batch(8).map(lambda batch: batch["late"].dtype.name))


def test_a_full_shuffle_has_seen_every_gap(source, items):
    assert {batch["late"].dtype.name for batch in items(Pipeline(source(), shuffle=True).batch(8))} == {
        "float64"
    }


def test_rows_reach_other_processes(source, items):
    rows = items(Pipeline(source()).map(dict, runner="process"))
    assert [row["late"] for row in rows] == [None if n in GAPS else n for n in range(ROWS)]
