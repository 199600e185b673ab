import datetime
import decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline import DefinitionError, Pipeline, sources


def plain(value):
    if isinstance(value, np.datetime64):
        return value.astype("datetime64[us]").item()
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, dict):
        return {name: plain(field) for name, field in value.items()}
    return list(map(plain, value)) if isinstance(value, list) else value


def damage(path, group, column):
    chunk = pq.read_metadata(path).row_group(group).column(column)
    with open(path, "r+b") as file:
        file.seek(chunk.dictionary_page_offset)
        file.write(b"\xff" * 16)


def test_the_samples_give_what_pyarrow_reads(samples, read):
    paths = sorted((samples / "parquet").glob("*.parquet"))
    assert len(paths) == 6
    for path in paths:
        assert plain(read(sources.parquet(path))) == pq.read_table(path).to_pylist(), path
    stem = str(samples / "parquet/delta_encoding_optional_column")
    rows, expected = (
        read(sources.parquet(f"{stem}.parquet")),
        read(sources.csv(f"{stem}_expect.csv", types={"c_last_review_date": "str"}, missing=[""])),
    )
    assert [list(row.values()) for row in rows] == [list(row.values()) for row in expected]


ROW = {
    "i": (pa.int64(), st.integers(-(2**63), 2**63 - 1)),
    "f": (pa.float32(), st.floats(allow_nan=False, width=32)),
    "b": (pa.bool_(), st.booleans()),
    "s": (pa.dictionary(pa.int32(), pa.string()), st.text(max_size=3)),
    "raw": (pa.binary(), st.binary(max_size=3)),
    "time": (pa.timestamp("us"), st.datetimes(datetime.datetime(1, 1, 2))),
    "money": (pa.decimal128(5, 2), st.just(decimal.Decimal("1.25"))),
    "tokens": (pa.list_(pa.int32()), st.lists(st.none() | st.integers(0, 9), max_size=2)),
    "grid": (pa.list_(pa.list_(pa.int8())), st.lists(st.lists(st.integers(0, 9), max_size=1), max_size=2)),
    "box": (pa.struct({"x": pa.int64()}), st.fixed_dictionaries({"x": st.none() | st.integers(0, 9)})),
}


@settings(max_examples=30)
@given(
    st.lists(st.fixed_dictionaries({name: st.none() | cell for name, (_, cell) in ROW.items()}), max_size=6)
)
def test_rows_round_trip(tmp_path, read, rows):
    schema = pa.schema({name: kind for name, (kind, _) in ROW.items()})
    pq.write_table(pa.Table.from_pylist(rows, schema), tmp_path / "a.parquet", row_group_size=2)
    assert plain(read(sources.parquet(tmp_path))) == rows
    shuffled = plain(read(sources.parquet(tmp_path), shuffle=True))
    assert list(map(shuffled.count, rows)) == list(map(rows.count, rows))


@pytest.mark.parametrize("shuffle", [False, True])
def test_batches_are_writable_arrays_of_one_dtype(tmp_path, read, shuffle):
    table = {
        "x": np.arange(12, dtype=np.float32),
        "gaps": [1] * 11 + [None],
        "vector": pa.array([[1, 2]] * 12, pa.list_(pa.uint8())),
        "image": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((12, 2, 3), np.float16)),
    }
    pq.write_table(pa.table(table), tmp_path / "a.parquet", row_group_size=5)
    for batch in read(sources.parquet(tmp_path), batch=4, shuffle=shuffle):
        forms = [(leaf.dtype, leaf.shape) for leaf in batch.values() if leaf.flags.writeable]
        assert forms == [("f4", (4,)), ("f8", (4,)), ("u1", (4, 2)), ("f2", (4, 2, 3))]


def test_a_shuffle_of_signed_and_unsigned_files_gives_whole_numbers(tmp_path, read):
    for n, kind in enumerate(["uint64", "int64"]):
        pq.write_table(pa.table({"n": pa.array([n], kind)}), tmp_path / f"{n}.parquet")
    assert sorted(str(row["n"]) for row in read(sources.parquet(tmp_path), shuffle=True)) == ["0", "1"]


def test_only_the_columns_asked_for_are_read(tmp_path, read):
    pq.write_table(pa.table({"a": [1], "b": [2], "c1": [3], "c2": [4]}), tmp_path / "a.parquet")
    damage(tmp_path / "a.parquet", 0, 1)
    assert plain(read(sources.parquet(tmp_path, columns=["a"], stack={"c": "c*"}))) == [{"a": 1, "c": [3, 4]}]
    with pytest.raises(DefinitionError, match='did you mean "c2"'):
        read(sources.parquet(tmp_path, columns=["cc2"]))


def test_resuming_does_not_read_earlier_row_groups(tmp_path, monkeypatch):
    # The damage that shows what is read would otherwise be refused as a change of the data.
    monkeypatch.setattr("pipeline.sources.file_source.describe_files", lambda *_: {})
    pq.write_table(pa.table({"n": range(100)}), tmp_path / "a.parquet", row_group_size=10)
    pipe = Pipeline(sources.parquet(tmp_path))
    with pipe.open() as run:
        position = next(run.position() for item in run if item["n"] == 74)
    for group in range(7):
        damage(tmp_path / "a.parquet", group, 0)
    with pipe.open(position=position) as run:
        assert [item["n"] for item in run] == list(range(75, 100))


def test_damage_costs_one_row_group_or_one_file(tmp_path, save, read, read_until_error):
    pq.write_table(pa.table({"n": range(6)}), tmp_path / "b.parquet", row_group_size=2)
    save("c.parquet", (tmp_path / "b.parquet").read_bytes()[:-20])
    damage(tmp_path / "b.parquet", 1, 0)
    items, error = read_until_error(sources.parquet(tmp_path))
    assert (len(items), error.key.row) == (2, 2)
    assert "rows 2 to 3 are lost" in error.message
    items, error = read_until_error(sources.parquet(tmp_path, max_errors=1))
    assert [item["n"] for item in items] == [0, 1, 4, 5]
    assert "not a whole Parquet file" in error.message
    assert error.key.file.endswith("c.parquet")


def test_partition_folders_give_fields(tmp_path, read):
    rows = [{"n": 1, "year": 2023, "zip": "08123"}, {"n": 2, "year": 2024, "zip": "10115"}]
    pq.write_to_dataset(pa.Table.from_pylist(rows), tmp_path, ["year", "zip"])
    assert read(sources.parquet(tmp_path)) == read(sources.parquet(tmp_path / "year=*/*/*.parquet")) == rows
    assert read(sources.parquet(tmp_path / "year=2023")) == [{"n": 1, "zip": "08123"}]
