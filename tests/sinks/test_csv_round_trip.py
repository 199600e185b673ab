"""What the CSV sink writes, the CSV source reads back as it was, without any option."""

import random

import pytest

from pipeline import Pipeline, sinks, sources

TEXTS = [
    *("", " ", "NA", "N/A", "null", "nan", "None", "#DIV/0!", "?", "-", "NO", "Total", "word", "two words"),
    *(
        "7",
        "-1.5",
        "007",
        "1e5",
        "1,5",
        "1,234",
        "1,234.5",
        "1;2",
        "101 205",
        "1.5 2.5",
        " 12",
        "true",
        "inf",
    ),
    *(
        "=1+1",
        "@al hi",
        "- item",
        "+49 30",
        "'=1",
        "''@",
        "'-'",
        "'",
        "\tx",
        "\r",
        "2024-01-31",
        "2020",
        "$5",
        "$1,000",
    ),
    *('"', '"a"', '5" disk', "a,b", "a;", "a|b", "a::b", "a\tb\nc", "a\nb", "a\r\nb", "\n", "\ufeffé", "# x"),
]
VALUES = [
    TEXTS,
    TEXTS,
    [0, 1, -7, 2020, 2**53 + 1, -(2**63)],
    [0.0, 1.0, -2.5, 1.234, 1e300, 5e-324, 2.0**60, float("-inf")],
    [True, False],
]
NAMES = ["a", "b", "text", "word", "first name", "0", "1", "2020", "1.5", "@id", "x,y", " pad ", "NA", "key:"]


def trip(path, rows, **options):
    Pipeline(rows).write(sinks.csv(path, overwrite=True, **options)).run_sync()
    with Pipeline(sources.csv(path)).open() as run:
        return list(run)


def table(seed):
    draw = random.Random(seed)
    pools = {
        name: [*draw.choices(draw.choice(VALUES), k=draw.randint(1, 4)), *[None] * draw.randint(0, 1)]
        for name in draw.sample(NAMES, draw.randint(1, 4))
    }
    rows = [{name: draw.choice(pool) for name, pool in pools.items()} for _ in range(draw.randint(1, 6))]
    return rows, draw.choice(",,;\t|")


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_random_tables_read_back(tmp_path, first):
    for seed in range(first, first + 50):
        rows, delimiter = table(seed)
        assert repr(trip(tmp_path / "a.csv", rows, delimiter=delimiter)) == repr(rows), seed


def test_a_row_of_missing_cells_differs_from_one_of_empty_text(tmp_path):
    rows = [{"a": "", "b": None}, {"a": None, "b": None}, {"a": "x", "b": 1}]
    assert trip(tmp_path / "a.csv", rows) == rows


@pytest.mark.parametrize(
    "row",
    [
        {"1": "007"},
        {"0": "1", "1": "2"},
        {"Unnamed: 0": 5, "a": "x"},
        {"What did you like?": "All of it."},
        {"a.jpg": "b.jpg", "a": "x"},
        {"a": "@al's"},
    ],
    ids=str,
)
def test_names_and_cells_that_look_alike_read_back(tmp_path, row):
    assert trip(tmp_path / "a.csv", [row] * 3) == [row] * 3
    assert trip(tmp_path / "b.tsv", [row] * 3) == [row] * 3


def test_lists_and_dicts_read_back_as_json(tmp_path, items):
    rows = [{"a": [1, 2]}, {"a": {"b": None}}, {"a": None}]
    Pipeline(rows).write(sinks.csv(tmp_path / "a.csv")).run_sync()
    assert items(Pipeline(sources.csv(tmp_path / "a.csv", types="json"))) == rows


def test_escapes_can_be_left_alone(tmp_path, items):
    rows = [{"a": "'=1"}]
    Pipeline(rows).write(sinks.csv(tmp_path / "a.csv", escape_formulas=False)).run_sync()
    assert items(Pipeline(sources.csv(tmp_path / "a.csv", escape_formulas=False))) == rows
