import csv
import io
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline import DefinitionError, PipelineError, sources
from pipeline.sources.formats.csv import format as csv_format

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
    "crlf": CLEAN.replace("\n", "\r\n"),
    "doubled cr": CLEAN.replace("\n", "\r\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "cr, and a last lf": CLEAN.rstrip().replace("\n", "\r") + "\n",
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
    "two colons": CLEAN.replace(",", "::"),
    "padded with commas": GERMAN.replace("\n", ";;,,\n").replace("3;;,,", "3;;") + ";;;;,,,\n",
    "padded with semicolons": CLEAN.replace("\n", ";;\n"),
    "keys and values above": '"Origin","Shop",\n\n"Edited","2024-02-01",\n\n' + CLEAN,
    "joined by cat": CLEAN.replace("\nAl", "\n\ufeffname,zip,price,day,count\r\nAl"),
    "markdown": f"```csv\n{CLEAN}```\n",
    "spreadsheet errors": CLEAN.replace("2024,\n", "2024,#DIV/0!\n").replace(",,\n", ",,#REF!\n"),
    "pandas' index": "".join(
        f"{n},{line}" for n, line in zip(["", 0, 1, 2], CLEAN.splitlines(True), strict=True)
    ),
    "NA": CLEAN.replace(",,\n", ",NA,NA\n"),
    "all quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
}


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize("limit", [1 << 30, 160])
def test_files_as_people_save_them_give_the_same_rows(save, read, way, limit):
    assert repr(read(sources.csv(save("a.CSV", SAVED[way]), shuffle_bytes=limit))) == repr(ROWS)


@pytest.mark.parametrize(
    ("content", "option", "value", "rows"),
    [
        ("a;b\nx;1,234\n", "decimal", ".", [{"a": "x", "b": 1234}]),
        ("a;b\nx;1,234\n", "decimal", ",", [{"a": "x", "b": 1.234}]),
        ("a;b\n1,5;1.234\n", "decimal", ",", [{"a": 1.5, "b": 1234}]),
        ("a;b\n1,5;2.5\n", "decimal", ",", [{"a": 1.5, "b": "2.5"}]),
        ('a,b\nx,"1,2"\n', "decimal", ",", [{"a": "x", "b": 1.2}]),
        ('a,b\nx,"1,2"\n', "types", "str", [{"a": "x", "b": "1,2"}]),
        (
            "a\tb\n" + "1\t2\n" * 150 + "1,500\t2\n",
            "decimal",
            ".",
            [{"a": a, "b": 2} for a in [1] * 150 + [1500]],
        ),
        ("a,b;c\nx,y;z\n", "delimiter", ",", [{"a": "x", "b;c": "y;z"}]),
        ("token ids\n101 205\n", "delimiter", ",", [{"token ids": "101 205"}]),
        ("Title\na,b\nx,y\n", "header", 2, [{"a": "x", "b": "y"}]),
        ("text\nYes, sir\nNo, madam\n", "header", 1, [{"text": "Yes, sir"}, {"text": "No, madam"}]),
        ("ham\tHi\nham\tOk\n", "header", ["y", "x"], [{"y": "ham", "x": "Hi"}, {"y": "ham", "x": "Ok"}]),
        ("400,410\n.5,.1\n.2,.3\n", "header", True, [{"400": 0.5, "410": 0.1}, {"400": 0.2, "410": 0.3}]),
        ("a\n1\n2\n3\n?\n", "missing", ["?"], [{"a": n} for n in (1, 2, 3, None)]),
        ("a\n1.5\n(2.5)\n", "types", "str", [{"a": "1.5"}, {"a": "(2.5)"}]),
        ("a\n$1.50\n", "types", {"a": "str"}, [{"a": "$1.50"}]),
        ("From;Al\nname;n\nx;1\ny;2\n", "header", 2, [{"name": "x", "n": 1}, {"name": "y", "n": 2}]),
        ("a\nkg\n1\n2\n", "types", "str", [{"a": "kg"}, {"a": "1"}, {"a": "2"}]),
        (
            "a/1.jpg,cat\na/2.jpg,dog\n",
            "header",
            ["p", "y"],
            [{"p": "a/1.jpg", "y": "cat"}, {"p": "a/2.jpg", "y": "dog"}],
        ),
        (
            "Go.\tVa !\nHi.\tSalut !\n",
            "header",
            ["a", "b"],
            [{"a": "Go.", "b": "Va !"}, {"a": "Hi.", "b": "Salut !"}],
        ),
        ("Yes, it is.\nNo.\n", "header", ["a"], [{"a": "Yes, it is."}, {"a": "No."}]),
        (
            "AB-001|x\nAB-002|y\n",
            "header",
            ["a", "b"],
            [{"a": "AB-001", "b": "x"}, {"a": "AB-002", "b": "y"}],
        ),
        ("0\n0.5\n0.25\n", "header", True, [{"0": 0.5}, {"0": 0.25}]),
        ("id\ty\na\t25\nb\t8,20\n", "types", "str", [{"id": "a", "y": "25"}, {"id": "b", "y": "8,20"}]),
        ("a,n\nx,1\n# later\ny,2\n", "max_errors", 1, [{"a": "x", "n": 1}, {"a": "y", "n": 2}]),
        ("a,n\nx,1\ny,2\n(2 rows)\n", "max_errors", 1, [{"a": "x", "n": 1}, {"a": "y", "n": 2}]),
        (
            "a,n\nx,1\ny,2\n,\nFrom: us,\nAs of May,\n",
            "max_errors",
            2,
            [{"a": "x", "n": 1}, {"a": "y", "n": 2}],
        ),
        ("<html>\n<p>\n", "delimiter", ",", [{"<html>": "<p>"}]),
        ("a,n\nx,1\ny,2\nTotal,3\n", "max_errors", 1, [{"a": "x", "n": 1}, {"a": "y", "n": 2}]),
    ],
    ids=lambda value: f"{value!s:.20}",
)
def test_an_unclear_file_is_refused_with_the_option_that_settles_it(save, read, content, option, value, rows):
    path = save("a.csv", content)
    with pytest.raises(PipelineError, match=option):
        read(sources.csv(path))
    assert repr(read(sources.csv(path, **{option: value}))) == repr(rows)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["NA", "NO", "FR", ""], ["NA", "NO", "FR", None]),
        (["NA", "EMEA", "APAC"], ["NA", "EMEA", "APAC"]),
        (["NA", "MALE", "FEMALE"], [None, "MALE", "FEMALE"]),
        (['"NA"', "NA", "north"], ["NA", None, "north"]),
        (['"NA"', "2"], [None, 2]),
        (["101 205", "300 310 422", "7"], ["101 205", "300 310 422", "7"]),
        (["192.168.100.200", "10.100.200.250"], ["192.168.100.200", "10.100.200.250"]),
        (["555.123.456", "212.555.100"], ["555.123.456", "212.555.100"]),
        (["1 234,5", "2 000"], [1234.5, 2000.0]),
        (["1\u00a0234", "7"], [1234, 7]),
        (["1.250.000", "1.200"], [1250000, 1200]),
        (["1", "2", "3", "4", "5", "X", "MT"], ["1", "2", "3", "4", "5", "X", "MT"]),
        (["0", "1", "2", "3+"], ["0", "1", "2", "3+"]),
        (["1234567890123456789", "1,0", ""], [1234567890123456789, 1, None]),
        (["1234567890123456789", "2,5"], [1234567890123456789, 2.5]),
        (["18446744073709551615", "", "1"], [2**64 - 1, None, 1]),
        (["18446744073709551615", "-1"], ["18446744073709551615", "-1"]),
    ],
    ids=str,
)
def test_a_column_is_judged_by_its_own_cells(save, read, cells, values):
    path = save("a.csv", "a;price\n" + "".join(f"{cell};1,5\n" for cell in cells))
    found = [row["a"] for row in read(sources.csv(path))]
    assert repr([value.item() if isinstance(value, np.uint64) else value for value in found]) == repr(values)


@pytest.mark.parametrize(
    "texts",
    [
        ['"opens here', "middle", 'closes here"'],
        ['"opens here', 'closes here"'],
        ['"Hello" she said', '"Yes, sir"'],
        ['"Hello"', '5" disk'],
        ['"Hello"'],
        ['"never closed'],
    ],
    ids=str,
)
@pytest.mark.parametrize("before", [1, 20_000])
def test_stray_quotes_in_a_tsv_are_text(save, read, texts, before):
    texts = ["some plain words"] * before + texts + ["last"]
    if before > 1 and '"Yes, sir"' in texts:
        texts.remove('"Yes, sir"')
    path = save("a.tsv", "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts))
    assert [row["text"] for row in read(sources.csv(path))] == texts


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (" 1.5  18.0  2\n 2.5   0.0  3\n", {}),
        ("# x y z\n1.5 18 2\n2.5 0.0 3 \n", {}),
        ("x     y  z\n1.5  18.0\t2\n2.5   0.0\t3\n", {}),
        (" 1.5  18.0  2\n 2.5   0.0  3\n", {"delimiter": " ", "header": False}),
        ("1.5::18.0::2\n2.5::0::3\n", {"delimiter": "::", "header": False}),
        ("# made by a script\n1.5,18.0,2\n2.5,0,3\n", {}),
    ],
)
def test_tables_of_numbers(save, read, content, options):
    rows = read(sources.csv(save("a.data", content), **options))
    assert [list(row.values()) for row in rows] == [[1.5, 18, 2], [2.5, 0, 3]]


def test_a_gap_among_spaces_is_placed_or_refused(save, read, read_until_error):
    path = save("a.txt", 'a b c\n1  "x y"\n')
    assert read(sources.csv(path, delimiter=" ")) == [{"a": 1, "b": None, "c": "x y"}]
    path = save("a.txt", "a   b   c\n1   2   3\n4       6\n")
    assert "which are missing" in read_until_error(sources.csv(path, delimiter=" "))[1].message


@pytest.mark.parametrize("cut", ["7,8", "7", '7,8,"te', '7,8,"two\nli'])
def test_a_file_that_is_cut_in_its_last_row_is_an_error(save, read_until_error, cut):
    items, error = read_until_error(sources.csv(save("a.csv", f"a,b,c\n1,2,x\n4,5,y\n{cut}")))
    assert (len(items), error.key.line) == (2, 4)
    assert "cut short" in error.message or "not closed" in error.message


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
        ("7\n8\n", [{"column_0": 7}, {"column_0": 8}]),
        ("1.5,2\n", [{"column_0": 1.5, "column_1": 2}]),
        ("land,2020,2019\nx,5,6\n", [{"land": "x", "2020": 5, "2019": 6}]),
        ("land,2020\nx,5\n", [{"land": "x", "2020": 5}]),
        ("Al,1990\nBo,1985\n", [{"column_0": "Al", "column_1": 1990}, {"column_0": "Bo", "column_1": 1985}]),
        ("Made,2021-05-04,\n\ntown,2001,2002\nx,5,6\n", [{"town": "x", "2001": 5, "2002": 6}]),
        ("Staff list\nname,town\nAl,Oslo\n", [{"name": "Al", "town": "Oslo"}]),
        ("From,Al\nTo,Bo\na,b,c\nx,y,z\n", [{"a": "x", "b": "y", "c": "z"}]),
        ("My list\na,b\n1,2\nMy list\na,b\n3,4\n", [{"a": 1, "b": 2}, {"a": 3, "b": 4}]),
        ("a,b\t\t\nx,y\t\t\n", [{"a": "x", "b": "y"}]),
        ("a;b\nx;2,,\ny;3,,\n", [{"a": "x", "b": 2}, {"a": "y", "b": 3}]),
        ("n,code\n1,go();\n", [{"n": 1, "code": "go();"}]),
        ('n::title\n1::"Up" again\n', [{"n": 1, "title": '"Up" again'}]),
        ("name  age  town\nAl     30  Oslo\n", [{"name": "Al", "age": 30, "town": "Oslo"}]),
        ("a,b\nx,y\na,b\nz,w\n", [{"a": "x", "b": "y"}, {"a": "z", "b": "w"}]),
        ("a,b\n1\n2,3\n4", [{"a": 1, "b": None}, {"a": 2, "b": 3}, {"a": 4, "b": None}]),
        ('a\tb\n1\t"x\ny"\n2\t"""z"""\n', [{"a": 1, "b": "x\ny"}, {"a": 2, "b": '"z"'}]),
        ('a\tb\n"x\ty"\n', [{"a": '"x', "b": 'y"'}]),
        ("a\n'@al hi'\n", [{"a": "'@al hi'"}]),
        ("a\n'@al' he said\n", [{"a": "'@al' he said"}]),
        ("0,1,y\n.5,.1,a\n.2,.3,b\n", [{"0": 0.5, "1": 0.1, "y": "a"}, {"0": 0.2, "1": 0.3, "y": "b"}]),
        ('"x"\t"y"\n"1"\t5\t"a"\n"2"\t6\t"b"\n', [{"x": 5, "y": "a"}, {"x": 6, "y": "b"}]),
        ("s\tt\ng\t1\t2\nh\t3\t4\n", [{"column_0": "g", "s": 1, "t": 2}, {"column_0": "h", "s": 3, "t": 4}]),
        (
            "user,Why did you come?\nu001,It is near.\n",
            [{"user": "u001", "Why did you come?": "It is near."}],
        ),
        ("a\tb\n3\t2,5\n4,5\t1,25\n", [{"a": 3.0, "b": 2.5}, {"a": 4.5, "b": 1.25}]),
        ("a,n\nx,1\ny,2\nz z,\n", [{"a": "x", "n": 1}, {"a": "y", "n": 2}, {"a": "z z", "n": None}]),
        ('""\n', []),
        ('"x" "y"\n"1" 5 "a b"\n"2" 6 "c"\n', [{"x": 5, "y": "a b"}, {"x": 6, "y": "c"}]),
        ('"x","y"\n"1",5,7\n"2",6,8\n', [{"x": 5, "y": 7}, {"x": 6, "y": 8}]),
        ("a b c d e\n" + "1 1 1 1 1\n" * 2, [dict.fromkeys("abcde", 1)] * 2),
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


@pytest.fixture
def late(save, monkeypatch):
    """A file whose last row, `line`, lies beyond the sample."""
    monkeypatch.setattr(csv_format, "_SURVEY_BYTES", 100)
    monkeypatch.setattr(csv_format, "_SAMPLE_BYTES", 100)
    return lambda line: save("a.csv", "whole,real,empty\n" + "1,0.5,\n" * 200 + f"{line}\n")


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    ("line", "cells"),
    [
        ("2.5,1,x", (2.5, 1.0, "x")),
        (",,7", (None, None, 7)),
        ("2.0,1234567890123456789,0.5", (2, 1234567890123456789, 0.5)),
        ("99999999999999999999,inf,", (99999999999999999999, np.inf, None)),
    ],
)
def test_a_late_cell_keeps_its_value_and_changes_no_other(late, read, shuffle, line, cells):
    rows = [repr(tuple(row.values())) for row in read(sources.csv(late(line)), shuffle=shuffle)]
    assert sorted(rows) == sorted([repr((1, 0.5, None))] * 200 + [repr(cells)])


@pytest.mark.parametrize("line", ["08123,1,", "0x1F,1,", "1,unknown,", "1,1e999,", '"1,500",1,'])
def test_late_text_among_numbers_is_a_bad_record(late, read_until_error, line):
    items, error = read_until_error(sources.csv(late(line)))
    assert (len(items), error.key.line) == (200, 202)
    assert "types=" in error.message


@pytest.mark.parametrize("stack", [None, {"whole": ["whole"]}])
@pytest.mark.parametrize("line", ["2.5,1,", ",1,"])
def test_the_size_of_pieces_does_not_decide_a_dtype(late, read, line, stack):
    for limit in (500, 1 << 30):
        batches = read(sources.csv(late(line), stack=stack, shuffle_bytes=limit), batch=50)
        assert [batch["whole"].dtype.name for batch in batches] == ["int64"] * 4 + ["float64"]


def test_a_small_file_is_surveyed_beyond_its_first_sample(save, read, monkeypatch):
    monkeypatch.setattr(csv_format, "_SAMPLE_BYTES", 100)
    path = save("a.csv", "a,b,c,d\n" + "1,1,1,\n" * 200 + "2.5,,08123,x\n")
    assert read(sources.csv(path))[0] == {"a": 1.0, "b": 1, "c": "1", "d": None}
    kinds = {
        "".join(leaf.dtype.kind for leaf in batch.values()) for batch in read(sources.csv(path), batch=50)
    }
    assert kinds == {"ffOO"}


def test_files_are_one_table(tmp_path, save, read):
    save("a.csv", "x_a,x_b\n1,10\n")
    save("b.csv", "note,x_b,x_a\nhi,20,2\n")
    assert read(sources.csv(tmp_path)) == [
        {"x_a": 1, "x_b": 10, "note": None},
        {"x_a": 2, "x_b": 20, "note": "hi"},
    ]
    assert read(sources.csv(tmp_path, columns=["note"])) == [{"note": None}, {"note": "hi"}]
    assert read(sources.csv(tmp_path, stack={"x": "x_*"}), batch=2)[0]["x"].tolist() == [[1, 10], [2, 20]]
    save("c.csv", "x_a,x_c\n3,300\n")
    with pytest.raises(DefinitionError, match="only some of the files"):
        read(sources.csv(tmp_path, stack={"x": "x_*"}))
    [batch] = read(sources.csv(tmp_path, stack={"x": ["x_a", "x_b"]}), batch=3)
    np.testing.assert_array_equal(batch["x"], [[1, 10], [2, 20], [3, np.nan]])


@pytest.mark.parametrize("pieces", [2, 70])
def test_pieces_without_a_header_are_refused_until_the_names_are_given(tmp_path, save, read, pieces):
    for n in range(pieces):
        save(f"{n:02}.csv", f"{n},x\n" if n == 1 else f"n,s\n{n},x\n")
    with pytest.raises(PipelineError, match=r"01\.csv shares no column"):
        read(sources.csv(tmp_path))
    assert read(sources.csv(tmp_path, header=["n", "s"])) == [{"n": n, "s": "x"} for n in range(pieces)]


@pytest.mark.parametrize("types", [None, "float32"])
def test_a_missing_number_is_missing_however_it_is_written(save, read, types):
    path = save("a.csv", "a\n-999\n-999.00\n1.5\n-99.9\n-99.90\n")
    rows = read(sources.csv(path, missing=["-999", "-99.9"], types=types))
    assert [row["a"] for row in rows] == [None, None, 1.5, None, None]


def test_a_column_may_be_only_in_a_file_that_the_survey_passes_over(tmp_path, save, read):
    for n in range(70):
        save(f"{n:02}.csv", "a,b\n1,2\n" if n == 3 else "a,c\n1,3\n")
    assert [row["b"] for row in read(sources.csv(tmp_path, columns=["b"]))] == [None] * 3 + [2] + [None] * 66


def test_the_index_of_pandas_is_read_only_by_name(save, read):
    path = save("a.csv", ",a,b\n4,1,2\n0,3,4\n")
    assert read(sources.csv(path, stack={"x": "*"}), batch=2)[0]["x"].tolist() == [[1, 2], [3, 4]]
    assert read(sources.csv(path, columns=["column_0"])) == [{"column_0": 4}, {"column_0": 0}]


def test_stacking_rounds_no_id(save, read):
    [row] = read(sources.csv(save("a.csv", "id,x\n1234567890123456789,0.5\n"), stack={"v": "*"}))
    assert row["v"].tolist() == [1234567890123456789, 0.5]


@pytest.mark.parametrize("before", ["", "a,b\n1,2\n3,4\n"])
@pytest.mark.parametrize("cells", [100_001, 5_000_000])
def test_a_row_over_the_limit_on_columns_is_refused(save, read_until_error, before, cells):
    items, error = read_until_error(sources.csv(save("a.csv", before + "1," * cells + "\n")))
    assert len(items) == (2 if before else 0)
    assert "limit of 100,000 columns" in error.message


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
        ({"delimiter": "§"}, "must be ASCII"),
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


@pytest.mark.parametrize(
    ("content", "what"),
    [
        (b"\xd0\xcf\x11\xe0\xa1", "Excel"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 12\n", "git lfs pull"),
        ("<!DOCTYPE html>\n<title>Sign in</title>\n", "web page"),
        ('{"a": 1, "b": 2}\n{"a": 3, "b": 4}\n', "jsonl"),
    ],
)
def test_what_is_no_table_is_not_read_as_one(save, read_until_error, content, what):
    assert what in read_until_error(sources.csv(save("a.csv", content)))[1].message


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
