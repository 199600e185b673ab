import csv
import io
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline import DefinitionError, Pipeline, PipelineWarning, sinks, sources
from pipeline.sources.tables import delimited

CLEAN = "name,zip,price,day,count\nZoë,08123,1.5,2024-01-31,3\nAl,10115,1234.25,01/02/2024,\nBo,99999,-2,,\n"
ROWS = [
    {"name": "Zoë", "zip": "08123", "price": 1.5, "day": "2024-01-31", "count": 3},
    {"name": "Al", "zip": "10115", "price": 1234.25, "day": "01/02/2024", "count": None},
    {"name": "Bo", "zip": "99999", "price": -2.0, "day": None, "count": None},
]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
SAVED = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": GERMAN,
    "grouped digits": GERMAN.replace("1234,25", "1.234,25"),
    "quoted thousands": CLEAN.replace("1234.25", '"1,234.25"'),
    "titles of two cells": "Sales,,,,\nOwner,Al,,,\n" + CLEAN,
    "separator hint": "sep=;\r\n" + GERMAN,
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "doubled cr": CLEAN.replace("\n", "\r\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "cr, and a last lf": CLEAN.rstrip().replace("\n", "\r") + "\n",
    "cr, and a last crlf, in utf-16": (CLEAN.replace("\n", "\r") + "\n").encode("utf-16"),
    "no last line break": CLEAN.rstrip(),
    "title": "Sales report\n\n" + CLEAN,
    "padded titles": "Sales, by day;;;;\nExported;2024-02-01;;;\n;;;;\n" + GERMAN,
    "title with a comma": "Sales, 2024\n" + CLEAN,
    "comments": "# made by a script\n# on Monday\n" + CLEAN,
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n  \n,,,,\n"),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "trailing separators on rows only": CLEAN.replace("\n", ",\n").replace("count,", "count"),
    "trailing separator on the header only": CLEAN.replace("count", "count,"),
    "short rows": CLEAN.replace(",,\n", "\n").replace(",\n", "\n"),
    "spaces around names": CLEAN.replace("name,zip", " name , zip "),
    "spaces after delimiters": CLEAN.replace(",", ", ").replace("08123", '"08123"'),
    "NA": CLEAN.replace(",,\n", ",NA,NA\n"),
    "all quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
}


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize("limit", [1 << 30, 160])
def test_files_as_people_save_them_give_the_same_rows(save, read, way, limit):
    assert repr(read(sources.csv(save("a.CSV", SAVED[way]), shuffle_bytes=limit))) == repr(ROWS)


@pytest.mark.parametrize(
    ("content", "option", "guess", "settled", "rows"),
    [
        (CLEAN.encode("cp1252"), "encoding", ROWS, "cp1252", ROWS),
        ("a;b\nx;1,234\n", "decimal", [{"a": "x", "b": 1.234}], ".", [{"a": "x", "b": 1234}]),
        ("a;b\nx;1.234\n", "decimal", [{"a": "x", "b": 1.234}], ",", [{"a": "x", "b": 1234}]),
        ("a,b;c\nx,y;z\n", "delimiter", [{"a,b": "x,y", "c": "z"}], ",", [{"a": "x", "b;c": "y;z"}]),
        ("7\n8\n", "header", [{"column_0": 7}, {"column_0": 8}], True, [{"7": 8}]),
        ("a\n$1.50\n", "types", [{"a": "$1.50"}], "str", [{"a": "$1.50"}]),
        ('a,b\nx,"1,2"\n', "decimal", [{"a": "x", "b": 1.2}], ".", [{"a": "x", "b": "1,2"}]),
        ("Title\na,b\nx,y\n", "header", [{"a": "x", "b": "y"}], 2, [{"a": "x", "b": "y"}]),
        ('a\tb\n"x" y\t1\n', "quote", [{"a": '"x" y', "b": 1}], None, [{"a": '"x" y', "b": 1}]),
        (
            "a\n1\n2\n3\n?\n",
            "missing",
            [{"a": c} for c in "123?"],
            ["?"],
            [{"a": n} for n in (1, 2, 3, None)],
        ),
    ],
)
def test_an_unsure_guess_names_the_option_that_settles_it(save, read, content, option, guess, settled, rows):
    path = save("a.csv", content)
    with pytest.warns(PipelineWarning, match=f"{option}=") as caught:
        assert read(sources.csv(path)) == guess
    assert len(caught) == 1
    assert read(sources.csv(path, **{option: settled})) == rows


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("", []),
        ("a,b\n", []),
        ("Report\n\nvalue\n1\n2\n", [{"value": 1}, {"value": 2}]),
        ("Sales, 2024\nname,age\nAl,3\n", [{"name": "Al", "age": 3}]),
        ("price\n1,5\n2,25\n", [{"price": 1.5}, {"price": 2.25}]),
        ("text\nplain\nwith, a comma\nplain\n", [{"text": t} for t in ("plain", "with, a comma", "plain")]),
        (",a,a\n0,1,2\n", [{"column_0": 0, "a": 1, "a_2": 2}]),
        ('a,b\r1,"x\ny\nz"\r2,w\r', [{"a": 1, "b": "x\ny\nz"}, {"a": 2, "b": "w"}]),
        ('"a\rb",c\n1,x\ry\n', [{"a\rb": 1, "c": "x\ry"}]),
        ("0,1\n5,6\n", [{"0": 5, "1": 6}]),
        ("land,2019,2021\nx,5,6\n", [{"land": "x", "2019": 5, "2021": 6}]),
        ('size,n\n5" disk,1\n8" disk,2\n', [{"size": '5" disk', "n": 1}, {"size": '8" disk', "n": 2}]),
        ("a,b\nTRUE,0x1F\nfalse,2\n", [{"a": True, "b": "0x1F"}, {"a": False, "b": "2"}]),
        ("a,b\n+4930123456,99999999999999999999\n", [{"a": "+4930123456", "b": "99999999999999999999"}]),
        ("a,b\n9007199254740993, x \n", [{"a": 9007199254740993, "b": " x "}]),
        (
            "a,b\nNone,1e3\nnull,-inf\nx,nan\n",
            [{"a": "None", "b": 1e3}, {"a": "null", "b": -np.inf}, {"a": "x", "b": None}],
        ),
    ],
)
def test_odd_but_clear_tables(save, read, content, rows):
    assert repr(read(sources.csv(save("a.csv", content)))) == repr(rows)


def test_a_column_has_one_dtype_in_all_batches_and_files(tmp_path, save, read):
    save("a.csv", "whole,gaps,mixed\n" + "1,2,3\n" * 50)
    save("b.csv", "mixed;gaps;whole\n" + "3;2;1\n" * 49 + "3,5;;1\n")
    for shuffle in (False, True):
        batches = read(sources.csv(tmp_path, shuffle_bytes=1 << 12), batch=8, shuffle=shuffle)
        assert {tuple(str(leaf.dtype) for leaf in batch.values()) for batch in batches} == {
            ("int64", "float64", "float64")
        }
        assert sum(np.isnan(batch["gaps"]).sum() for batch in batches) == 1
        assert all(leaf.flags.writeable for batch in batches for leaf in batch.values())


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_type_that_changes_after_the_sample_loses_nothing(save, read, monkeypatch, shuffle):
    monkeypatch.setattr(delimited, "_SURVEY_BYTES", 100)
    monkeypatch.setattr(delimited, "_SAMPLE_BYTES", 100)
    early = "".join(f"{n},1,1,1,\n" for n in range(200))
    for late, cells in [("2.5,1,1,", (2.5, 1, 1, None)), (",1,1,x", (None, 1, 1, "x"))]:
        rows = read(sources.csv(save("a.csv", f"n,a,b,c,d\n{early}200,{late}\n")), shuffle=shuffle)
        assert max(tuple(row.values()) for row in rows) == (200, *cells)
    for late in ("08123", "0x1F", "unknown", "99999999999999999999"):
        with pytest.warns(PipelineWarning, match='column "b" is read as int64.*types='):
            rows = read(sources.csv(save("a.csv", f"n,a,b,c,d\n{early}200,1,{late},1,\n")), shuffle=shuffle)
        assert [row["b"] for row in sorted(rows, key=lambda row: row["n"])] == [1] * 200 + [late]


def test_types_columns_and_stack(save, read):
    path = save("a.csv", "p0,p1,p10,zip,day,when,ok\n1,2,3,08123,2024-01-31,31.01.2024,yes\n")
    types = {"p*": "float32", "zip": "int32", "day": "date", "when": "%d.%m.%Y", "ok": "bool"}
    [batch] = read(sources.csv(path, types=types, stack={"image": "p*"}), batch=4)
    assert list(batch) == ["image", "zip", "day", "when", "ok"]
    assert (batch["image"].tolist(), batch["image"].dtype) == ([[1, 2, 3]], np.float32)
    assert (batch["zip"].tolist(), batch["zip"].dtype) == ([8123], np.int32)
    assert batch["day"] == batch["when"] == np.datetime64("2024-01-31")
    assert batch["ok"].tolist() == [True]
    assert list(read(sources.csv(path, columns=["zip", "p1"]))[0].items()) == [("zip", "08123"), ("p1", 2)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": ["prise"]}, 'did you mean "price"'),
        ({"types": {"prise": "int"}}, 'did you mean "price"'),
        ({"types": "flaot"}, 'did you mean "float"'),
        ({"stack": {"x": ["name", "price"]}}, '"name" cannot be stacked'),
        ({"delimiter": "::"}, "one ASCII character"),
        ({"encoding": "klingon"}, "not one that Python knows"),
    ],
)
def test_options_that_do_not_fit_are_refused(save, read, options, message):
    with pytest.raises(DefinitionError, match=message):
        read(sources.csv(save("a.csv", CLEAN), **options))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (b"3,x,extra", "3 cells, but there are 2 columns"),
        (b'3,"never closed', "not closed"),
        (b'3,"x"y', "text follows"),
        (b"3,\xff", "not valid UTF-8"),
        (b"300,x", "holds '300', which is not uint8"),
        (b"3.5,x", "holds '3.5', which is not uint8"),
    ],
)
def test_a_bad_row_is_named_and_can_be_set_aside(save, read, read_until_error, bad, message):
    path = save("a.csv", 'n,s\n1,"é\né"\n\n2,é\n'.encode() + bad + b'\n4,"x"\n5,x\n')
    items, error = read_until_error(sources.csv(path, types={"n": "uint8"}))
    assert [item["n"] for item in items] == [1, 2]
    assert message in error.message
    assert (error.key.file, error.key.row, error.key.line) == (str(path), 2, 6)
    assert [item["n"] for item in read(sources.csv(path, types={"n": "uint8"}, max_errors=1))] == [1, 2, 4, 5]


def test_a_header_past_the_end_is_not_an_empty_table(save, read, read_until_error):
    assert "header=9" in read_until_error(sources.csv(save("a.csv", CLEAN), header=9))[1].message
    assert read(sources.csv(save("a.csv", ""), header=9)) == []


def test_a_workbook_is_not_read_as_text(save, read_until_error):
    assert "Excel" in read_until_error(sources.csv(save("a.csv", b"PK\x03\x04\x14\0")))[1].message


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(-(2**63), 2**63 - 1), st.floats(allow_nan=False), st.text('ab ,;"\r\né'))),
    st.sampled_from(",;\t"),
    st.sampled_from([64, 1 << 30]),
)
def test_what_python_writes_is_read_back(save, read, rows, delimiter, limit):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("i", "f", "s"), *rows])
    source = sources.csv(save("a.csv", text.getvalue()), types={"s": "str"}, decimal=".", shuffle_bytes=limit)
    assert [tuple(item.values()) for item in read(source)] == rows


def test_a_written_row_of_missing_cells_is_read_back(tmp_path, read):
    rows = [{"a": 1, "b": "x"}, {"a": None, "b": None}, {"a": 3, "b": "y"}]
    Pipeline(rows).write(sinks.csv(tmp_path / "a.csv")).run_sync()
    assert read(sources.csv(tmp_path / "a.csv")) == rows


def test_csv_spectrum(samples, read):
    paths = sorted((samples / "csv/spectrum").glob("*.csv"))
    assert len(paths) == 11
    for path in paths:
        assert read(sources.csv(path, types="str")) == json.loads(path.with_suffix(".json").read_text()), path


def test_penguins(samples, read):
    source = sources.csv(samples / "csv/penguins_raw.csv")
    rows, [batch] = read(source), read(source, batch=400)
    assert (len(rows), len(batch)) == (344, 17)
    assert (rows[0]["Body Mass (g)"], rows[0]["Date Egg"]) == (3750, "2007-11-11")
    assert rows[3]["Body Mass (g)"] is rows[3]["Sex"] is None
    assert np.isnan(batch["Culmen Length (mm)"]).sum() == 2
