import collections
import csv
import dataclasses
import datetime
import decimal
import json
import pathlib

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline import sinks
from pipeline.data.columns import Columns
from pipeline.data.exact import objects
from pipeline.errors import DataError

KINDS = ["jsonl", "csv", "parquet", "msgpack", "tfrecord"]
Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass
class Point:
    x: int
    y: int


@pytest.fixture(scope="module")
def written(tmp_path_factory, write):
    folder = tmp_path_factory.mktemp("written")

    def written(kind, *chunks, **options):
        path = folder / f"a.{kind}"
        path.unlink(missing_ok=True)
        write(getattr(sinks, kind)(path, **options), *chunks)
        return path

    return written


def table(path, **options):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file, **options))


@pytest.mark.parametrize("kind", KINDS)
def test_every_mark_for_no_value_is_written_as_none(kind, written):
    pandas = pytest.importorskip("pandas")
    expected = written(kind, [{"a": None, "b": None}, {"a": 1, "b": "x"}]).read_bytes()
    assert written(kind, [{"a": pandas.NA, "b": pandas.NaT}, {"a": 1, "b": "x"}]).read_bytes() == expected


def test_parquet_keeps_the_nanoseconds_of_pandas(written):
    pandas = pytest.importorskip("pandas")
    rows = [{"at": pandas.Timestamp(n, tz="UTC"), "for": pandas.Timedelta(n)} for n in (1000, 1)]
    gap = {"at": np.datetime64("NaT"), "for": pandas.NaT}
    found = pq.read_table(written("parquet", rows[:1], [rows[1], gap]))
    assert [column.cast("int64").to_pylist() for column in found.columns] == [[1000, 1, None]] * 2
    assert found["at"].type == pa.timestamp("ns", "UTC")


@pytest.mark.parametrize("kind", KINDS)
def test_columns_and_rows_give_the_same_file(kind, written):
    tree = {
        "100%": np.array([1, -2, 3]),
        "small": np.array([1, 2, 255], np.uint8),
        "f": np.array([0.1, 1e22, -0.0], np.float32),
        "nan": np.array([1.5, np.nan, 2]),
        "half": np.array([1, 2, 3], ml_dtypes.bfloat16),
        "flag": np.array([True, False, True]),
        "text": objects(["=1", 'a,"b"\n', None]),
        "fixed": np.array(["a", "bc", ""]),
        "gap": np.ma.masked_array([1, 2, 3], [0, 1, 0]),
        "image": np.arange(12, dtype=np.int16).reshape(3, 2, 2),
        "ragged": objects([np.arange(n) for n in range(3)]),
        "time": np.array(["2024-01-02T03", "NaT", "1999-01-01"], "M8[ms]"),
    }
    columns = Columns(tree, 3)
    expected = written(kind, columns).read_bytes()
    assert written(kind, columns.rows()).read_bytes() == expected
    assert written(kind, *([row] for row in columns.rows())).read_bytes() == expected


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_columns_are_written_without_rows(kind, written):
    class NoRows(Columns):
        def rows(self):
            assert len(self) == 1
            return super().rows()

        def take(self, index):
            return NoRows(super().take(index).tree, len(index))

    assert written(kind, NoRows({"a": np.arange(5), "b": objects(list("abcde"))}, 5)).stat().st_size


@pytest.mark.parametrize(
    ("kind", "good", "bad", "reason"),
    [
        *[(kind, 1, object(), "of type object") for kind in KINDS],
        *[(kind, 1, np.array([1j]), "complex128") for kind in KINDS if kind != "msgpack"],
        *[(kind, 1, 2**64, "64") for kind in ("parquet", "msgpack", "tfrecord")],
        *[(kind, "a", "\ud800", "surrogate") for kind in KINDS if kind != "jsonl"],
        ("jsonl", 1, float("inf"), "allow_nan"),
        ("jsonl", 1, b"\xff", "not UTF-8"),
        ("tfrecord", 1, [[1], [1, 2]], "equal length"),
        ("tfrecord", 1, [1, "a"], "only numbers"),
        ("tfrecord", 1, np.array([1e300]), "too large"),
        ("parquet", 1, "a", "string here but was int64"),
        ("parquet", 1, True, "bool here but was int64"),
        ("parquet", "a", b"a", "binary here but was string"),
        ("parquet", 2**53 + 1, 0.5, "9007199254740993"),
        ("parquet", 0.5, 2**53 + 1, "9007199254740993"),
        ("parquet", -1, 2**63, "must be uint64"),
    ],
)
def test_a_value_that_cannot_be_held_names_its_row_and_field(kind, good, bad, reason, written):
    rows = [{"id": i, "v": bad if i in (3, 5) else good} for i in range(6)]
    for chunks in ([rows], [[row] for row in rows]):
        with pytest.raises(DataError, match=f'field "v" cannot be written as .*{reason}') as caught:
            written(kind, *chunks)
        assert caught.value.key.row == 3


@pytest.mark.parametrize("kind", KINDS)
def test_a_row_that_holds_itself_is_refused(kind, written):
    row = {}
    row["again"] = row
    with pytest.raises(DataError, match="again"):
        written(kind, [row])


def test_rows_that_are_not_dicts(written):
    for row, fields in [
        (7, {"value": 7}),
        ((1, 2), {"0": 1, "1": 2}),
        (Pair(1, 2), None),
        (Point(1, 2), None),
    ]:
        fields = fields or {"x": 1, "y": 2}
        assert pq.read_table(written("parquet", [row])).to_pylist() == [fields]
        assert table(written("csv", [row])) == [list(fields), [str(value) for value in fields.values()]]
    lines = written("jsonl", [7, None, (1, 2), Pair(1, 2), Point(1, 2), np.arange(2)]).read_text().split()
    assert lines == ["7", "null", "[1,2]", '{"x":1,"y":2}', '{"x":1,"y":2}', "[0,1]"]


scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(st.characters())
documents = st.recursive(
    scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8
)


@settings(max_examples=40)
@given(st.lists(documents, max_size=4))
def test_json_round_trips(written, rows):
    assert list(map(json.loads, written("jsonl", rows, allow_nan=True).read_bytes().splitlines())) == rows


def test_json_stand_ins(written):
    row = {
        "nan": np.array([np.nan, 1]),
        "day": datetime.date(2024, 1, 2),
        "path": pathlib.PurePosixPath("a/é"),
        "money": decimal.Decimal("1.10"),
        "name": b"text",
        "lone": "\udc80",
    }
    assert written("jsonl", [row]).read_text() == (
        '{"nan":[null,1.0],"day":"2024-01-02","path":"a/é","money":"1.10","name":"text","lone":"\\udc80"}\n'
    )


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.text(), st.text(), st.floats(allow_nan=False)), min_size=1), st.sampled_from(",;\t")
)
def test_csv_round_trips(written, rows, delimiter):
    found = table(written("csv", rows, delimiter=delimiter, escape_formulas=False), delimiter=delimiter)[1:]
    assert [(a, b, float(c)) for a, b, c in found] == rows


def test_csv_keeps_formulas_as_text(written):
    dangerous = ["=1+1", "+a", "-a", "@a", "\tx", "\rx", " =1", "-1+2"]
    cells = [*dangerous, "-1.5", -2, "a=b"]
    found = table(written("csv", [{"=name": cell} for cell in cells]))
    assert [cell for (cell,) in found] == ["'=name", *["'" + cell for cell in dangerous], "-1.5", "-2", "a=b"]


def test_csv_columns(written):
    rows = [{"a": 1, "b": [1, 2]}, {"b": True, "a": float("nan")}, {"a": ""}, {"a": 4, "late": 5}]
    with pytest.raises(DataError, match=r'row 3: .*"late" is not in the header.*fields='):
        written("csv", rows)
    text = written("csv", rows, fields=["a", "b", "late"]).read_text()
    assert text == 'a,b,late\n1,"[1,2]",\n,true,\n"",,\n4,,5\n'
    assert table(written("csv", [{"a": None}])) == [["a"], [""]]


def test_a_tsv_file_gets_tabs(tmp_path, write):
    write(sinks.csv(tmp_path / "a.tsv"), [(1, 2)])
    assert (tmp_path / "a.tsv").read_text() == "0\t1\n1\t2\n"


numbers = st.none() | st.integers(-(2**40), 2**40) | st.floats(allow_nan=False)
arrays = st.builds(
    np.ones, st.tuples(st.integers(0, 2), st.integers(0, 2)), st.sampled_from(["u1", "i4", "f4"])
)
nested = st.none() | st.fixed_dictionaries({"p": st.lists(numbers, max_size=2), "q": st.none() | arrays})
records = st.fixed_dictionaries(
    {"id": st.integers(0, 9)},
    optional={
        "n": numbers,
        "t": st.none() | st.text(),
        "a": arrays,
        "s": nested,
        "l": st.lists(arrays, max_size=2),
    },
)


@settings(max_examples=60)
@given(st.lists(records, min_size=1, max_size=6), st.integers(0, 6))
def test_parquet_round_trips_however_it_is_chunked(written, rows, cut):
    whole = written("parquet", rows).read_bytes()
    assert written("parquet", rows[:cut], rows[cut:]).read_bytes() == whole
    path = written("parquet", *([row] for row in rows))
    assert path.read_bytes() == whole
    found = pq.read_table(path).to_pylist()
    plain = json.loads(json.dumps(rows, default=np.ndarray.tolist))
    assert found == [dict.fromkeys(found[0]) | row for row in plain]


def test_parquet_types(written):
    row = {
        "image": np.zeros((2, 3), np.uint8),
        "score": np.float32(1),
        "hash": 2**63,
        "when": datetime.datetime(2024, 1, 2, tzinfo=datetime.UTC),
        "money": decimal.Decimal("1.5"),
        "nothing": {},
    }
    found = pq.read_table(written("parquet", [row], [row | {"hash": 1, "money": decimal.Decimal("100.25")}]))
    assert found.schema.types == [
        pa.list_(pa.list_(pa.uint8(), 3), 2),
        pa.float32(),
        pa.uint64(),
        pa.timestamp("us", "UTC"),
        pa.decimal128(5, 2),
        pa.null(),
    ]
    assert pq.read_table(written("parquet", [{}, {}])).num_rows == 2


def test_a_parquet_column_that_widens_after_a_part_is_reported(tmp_path, write):
    warnings = write(sinks.parquet(tmp_path, part_rows=1), [{"a": 1}, {"a": 2, "late": "x"}, {"a": 3}])
    assert len(warnings) == 1
    assert 'field "late" is absent in earlier parts and string in later ones' in warnings[0]
    assert [pq.read_table(path).to_pylist() for path in sorted(tmp_path.iterdir())] == [
        [{"a": 1}],
        [{"a": 2, "late": "x"}],
        [{"a": 3, "late": None}],
    ]


def test_parquet_row_groups_do_not_follow_chunks(written):
    columns = Columns({"a": np.arange(300_000)}, 300_000)
    whole = written("parquet", columns).read_bytes()
    path = written("parquet", *(columns.take(range(at, at + 1000)) for at in range(0, 300_000, 1000)))
    assert path.read_bytes() == whole
    assert pq.read_metadata(path).num_row_groups == 3
