"""Several Parquet or Arrow files are one table."""

import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline import DataError, DefinitionError, Pipeline, sinks, sources

FAR, NEAR = datetime.datetime(9999, 12, 31), datetime.datetime(2020, 1, 2, 3, 4, 5, 6)


@pytest.fixture(params=["parquet", "arrow"])
def files(request, tmp_path):
    """Writes each table as a file, and gives the source that reads them all."""

    def files(*tables, **options):
        for n, table in enumerate(map(pa.table, tables)):
            path = tmp_path / f"{n:03}.{request.param}"
            if request.param == "parquet":
                pq.write_table(table, path)
            else:
                with pa.ipc.new_file(path, table.schema) as writer:
                    writer.write_table(table)
        return getattr(sources, request.param)(tmp_path, **options)

    return files


def test_columns_match_by_name_and_may_be_lacking(files, read):
    tables = [{"a": [n], "b": [-n]} for n in range(40)]
    tables[37] = {"c": ["x"], "b": [-37], "a": [37]}
    del tables[38]["b"]
    rows = read(files(*tables))
    assert rows[36:39] == [
        {"a": 36, "b": -36, "c": None},
        {"a": 37, "b": -37, "c": "x"},
        {"a": 38, "b": None, "c": None},
    ]
    assert read(files(*tables, columns=["c"]))[36:38] == [{"c": None}, {"c": "x"}]
    batches = read(files(*tables, columns=[], stack={"x": ["b", "a"]}), batch=2)
    assert {batch["x"].dtype.name for batch in batches} == {"float64"}
    np.testing.assert_equal(batches[19]["x"].tolist(), [[np.nan, 38], [-39, 39]])
    with pytest.raises(DefinitionError, match='matches column "b", which only some of the files have'):
        read(files(*tables, stack={"x": "[ab]"}))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    ("first", "second", "dtype"),
    [
        (pa.array([-1], "int8"), pa.array([2**40], "int64"), "int64"),
        (pa.array([3], "uint64"), pa.array([-1], "int64"), "int64"),
        (pa.array([2**63 + 5], "uint64"), pa.array([3], "int64"), "uint64"),
        (pa.array([2**63 + 5], "uint64"), pa.array([-3], "int64"), "object"),
        (pa.array([7]), pa.array([0.5], "float32"), "float64"),
        (pa.array([2**53 + 1]), pa.array([0.5]), "object"),
        (pa.array([[2**63 + 5]], pa.list_(pa.uint64())), pa.array([[-3]]), "object"),
        (pa.array([[1]], pa.large_list(pa.int8())), pa.array([[300]], pa.list_(pa.int16(), 1)), "int16"),
        (pa.array(["a"]).dictionary_encode(), pa.array(["b"], pa.large_string()), "object"),
        (pa.array([None]), pa.array(["b"]), "object"),
    ],
)
def test_types_are_joined_without_loss(files, read, first, second, dtype, shuffle):
    (batch,) = read(files({"n": [0], "x": first}, {"n": [1], "x": second}), batch=2, shuffle=shuffle)
    assert batch["x"].dtype == dtype
    assert batch["x"][batch["n"].argsort()].tolist() == first.to_pylist() + second.to_pylist()


@pytest.mark.parametrize("shuffle", [False, True])
def test_times_of_different_units_keep_their_values(files, read, shuffle):
    fine = np.datetime64("2021-01-01T00:00:00.000000001")
    source = files({"t": pa.array([NEAR, FAR], pa.timestamp("us"))}, {"t": np.array([fine])})
    expected = [
        "2020-01-02T03:04:05.000006000",
        "2021-01-01T00:00:00.000000001",
        "9999-12-31T00:00:00.000000",
    ]
    assert sorted(str(row["t"]) for row in read(source, shuffle=shuffle)) == expected
    assert sorted(map(str, read(source, batch=3, shuffle=shuffle)[0]["t"])) == expected


def test_structs_match_by_name(files, read):
    source = files({"box": [{"x": 1}, None]}, {"box": [{"y": "up", "x": 2}]})
    assert read(source) == [{"box": {"x": 1, "y": None}}, {"box": None}, {"box": {"x": 2, "y": "up"}}]
    forms = [{name: leaf.dtype for name, leaf in batch["box"].items()} for batch in read(source, batch=1)]
    assert forms == [{"x": "f8", "y": "O"}] * 3


@pytest.mark.parametrize(
    "other", [pa.array(["1"]), pa.array([[1]]), pa.array([0], pa.timestamp("us", "Asia/Tokyo"))], ids=str
)
def test_types_that_mean_different_things_are_refused_with_both_files(files, read, other):
    tables = [{"n": [n], "x": pa.array([n], pa.timestamp("us"))} for n in range(40)]
    tables[37]["x"] = other
    with pytest.raises(
        DefinitionError, match=r'column "x" is timestamp\[us\] in .*000\..* but .* in .*037\.'
    ):
        read(files(*tables))
    assert len(read(files(*tables, columns=["n"]))) == 40


def test_a_column_without_values_takes_the_type_that_other_files_give_it(tmp_path, read):
    pq.write_table(pa.table({"note": pa.array([None], "float64")}), tmp_path / "a.parquet")
    pq.write_table(pa.table({"note": ["text"]}), tmp_path / "b.parquet")
    assert read(sources.parquet(tmp_path)) == [{"note": None}, {"note": "text"}]


def test_a_file_without_rows_makes_no_gaps(tmp_path, read):
    pq.write_table(pa.table({"n": []}), tmp_path / "a.parquet")
    pq.write_table(pa.table({"n": [1], "m": [2]}), tmp_path / "b.parquet")
    assert [leaf.dtype for leaf in read(sources.parquet(tmp_path), batch=1)[0].values()] == ["i8", "i8"]


def test_the_type_of_a_list_or_struct_does_not_depend_on_its_neighbours_gaps(files, read):
    kind = pa.struct({"x": pa.float32(), "at": pa.timestamp("ms", "UTC")})
    table = {
        "list": pa.array([[1], [None, 2]], pa.list_(pa.int32())),
        "box": pa.array([{"x": 1, "at": 0}, None], kind),
    }
    first, second = read(files(table))
    assert (first["list"].dtype, first["box"]["x"].dtype, first["box"]["at"].dtype) == ("i4", "f4", "M8[ms]")
    assert second == {"list": [None, 2], "box": None}


def test_an_empty_list_is_no_gap(files, read):
    assert read(files({"tokens": [[1], []]}), batch=1)[0]["tokens"].dtype == np.int64


def test_the_index_of_pandas_is_no_feature(files, read):
    frame = pytest.importorskip("pandas").DataFrame({"id": [7, 8, 9], "v": [1.0, 2.0, 3.0]}).iloc[[2, 0, 1]]
    assert read(files(frame))[0] == {"id": 9, "v": 3}
    assert read(files(frame, stack={"x": "*"}))[0]["x"].tolist() == [9, 3]
    assert read(files(frame, columns=["__index_level_0__"]))[0] == {"__index_level_0__": 2}
    assert read(files(frame.rename_axis("__null_dask_index__")))[0] == {"id": 9, "v": 3}
    named = read(files(frame.set_index("id"), stack={"x": "*"}))[0]
    assert (named["id"], named["x"].tolist()) == (9, [3])


@pytest.mark.parametrize("shuffle", [False, True])
def test_int96_times_are_right_in_any_year_and_to_the_nanosecond(tmp_path, read, shuffle):
    def write(name, times):
        options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
        pq.write_table(pa.table({"t": times}), tmp_path / name, **options)

    far = [FAR - datetime.timedelta(days=1000 * n) for n in range(300)] + [datetime.datetime(1, 1, 1)]
    write("a.parquet", pa.array(far))
    write("b.parquet", np.array(["2021-01-01T00:00:00.000000001", "NaT"], "M8[ns]"))
    rows = read(sources.parquet(tmp_path, shuffle_bytes=2000), shuffle=shuffle)
    expected = [time.isoformat(timespec="microseconds") for time in far]
    assert sorted(str(row["t"]) for row in rows) == sorted(
        [*expected, "2021-01-01T00:00:00.000000001", "None"]
    )


WAYS = {
    "as it is": lambda pipe: pipe,
    "filter": lambda pipe: pipe.filter(lambda row: True),
    "map and batch": lambda pipe: pipe.map(dict).batch(2),
    "cache": lambda pipe: pipe.cache().select(["t", "box", "local"]),
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_a_time_zone_survives_to_a_parquet_sink(files, tmp_path, way):
    zoned = pa.array([0, None, 10**15], pa.timestamp("us", "Europe/Berlin"))
    table = pa.table({"t": zoned, "box": pa.StructArray.from_arrays([zoned], ["t"]), "local": [NEAR] * 3})
    way(Pipeline(files(table))).write(sinks.parquet(tmp_path / ".out.parquet")).run_sync()
    assert pq.ParquetFile(tmp_path / ".out.parquet").read().equals(table)


def test_times_of_several_zones_are_written_in_utc(files, tmp_path):
    source = files(*[{"t": pa.array([5], pa.timestamp("us", zone))} for zone in ("Asia/Tokyo", "+01:00")])
    Pipeline(source).select({"at": "t"}).write(sinks.parquet(tmp_path / ".out.parquet")).run_sync()
    written = pq.ParquetFile(tmp_path / ".out.parquet").read()
    assert written.equals(pa.table({"at": pa.array([5, 5], pa.timestamp("us", "UTC"))}))


def test_a_stack_keeps_whole_numbers_exact(files, read, items):
    table = {"id": [2**60 + 1, 123456789, None], "n": [1, 2, 3], "f": [0.5, 1.5, 2.5]}
    assert read(files(table, stack={"x": ["id", "f"]}))[0]["x"].tolist() == [2**60 + 1, 0.5]
    pipe = Pipeline(files(table, stack={"x": ["id", "n"]})).skip(1).map(dict).batch(2)
    np.testing.assert_equal(items(pipe)[0]["x"].tolist(), [[123456789, 2], [np.nan, 3]])
    with pytest.raises(DataError, match='row 1: field "x" holds 123456789, which would be rounded'):
        items(pipe.to_device())


def test_a_shuffle_that_the_first_release_started_keeps_its_order(tmp_path, read, monkeypatch):
    boxes = pa.array([None if n % 3 else {"x": n} for n in range(400)], pa.struct({"x": pa.int32()}))
    table = pa.table({"n": range(400), "box": boxes, "__index_level_0__": range(400)})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=2)
    monkeypatch.setattr("pipeline.engine.run_state.ORDER_VERSION", 1)
    rows = read(sources.parquet(tmp_path, shuffle_bytes=20_000), shuffle=True)
    assert [row["n"] for row in rows[::50]] == [227, 140, 58, 163, 46, 262, 195, 321]
