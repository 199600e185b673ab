import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline import sources
from pipeline.sources.formats import lines

RECORDS = '{"a": "é\u2028"}\n{"a": null}\n'
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


@pytest.mark.parametrize(
    "content",
    [
        RECORDS.rstrip(),
        RECORDS.encode("utf-8-sig"),
        RECORDS.replace("\n", "\r\n"),
        RECORDS.replace("\n", "\r"),
        "\n" + RECORDS.replace("\n", "  \n\t\n  "),
        RECORDS.replace("{", "\ufeff{"),
    ],
)
def test_json_lines_as_people_save_them(save, read, content):
    assert read(sources.jsonl(save("a.jsonl", content))) == [{"a": "é\u2028"}, {"a": None}]


@settings(max_examples=40)
@given(st.lists(VALUES), st.sampled_from([64, 1 << 30]))
def test_json_values_round_trip(save, read, values, limit):
    path = save("a.jsonl", "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values))
    assert read(sources.jsonl(path, shuffle_bytes=limit)) == values


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ('  {"a": }', "Expecting value at column 9"),
        ('{"a": 1},', "no commas between"),
        ("[" * 300 + "]" * 300, "limit of 200"),
        ("[" * 100_000, "limit of 200"),
        ("9" * 5000, "cannot be read"),
        ('{"a": -1.5E+999}', "too large for a float"),
    ],
    ids=range(6),
)
def test_a_bad_line_is_named_and_can_be_set_aside(save, read, read_until_error, bad, message):
    path = save("a.jsonl", f"1\n\n{bad}\n2\n")
    items, error = read_until_error(sources.jsonl(path))
    assert (items, error.key.row, error.key.line) == ([1], 1, 3)
    assert message in error.message
    assert sorted(read(sources.jsonl(path, max_errors=1), shuffle=True, epochs=2)) == [1, 1, 2, 2]


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_is_not_taken_for_one_record(save, read_until_error, indent):
    items, error = read_until_error(sources.jsonl(save("a.json", json.dumps([{"a": 1}] * 2, indent=indent))))
    assert not items
    assert "json source" in error.message


def test_text_keeps_everything_but_the_line_break(save, read):
    path = save("a.txt", "\ufeff one \r\n\ntwo\x0c\u2028\rthree")
    assert [item["text"] for item in read(sources.text(path))] == [" one ", "", "two\x0c\u2028\rthree"]
    assert len(read(sources.text(path, skip_blank=True))) == 2


def test_a_line_over_the_limit_is_refused(save, read_until_error, monkeypatch):
    monkeypatch.setattr(lines, "MAX_RECORD", 1 << 20)
    items, error = read_until_error(sources.text(save("a.txt", "short\n" + "x" * (3 << 20))))
    assert (items, error.key.line) == ([{"text": "short"}], 2)
    assert "limit of 1 MB" in error.message


def test_a_very_long_line_is_read_whole_or_refused(tmp_path, read, read_until_error, monkeypatch):
    monkeypatch.setattr(lines, "_LONG_WINDOW", 1 << 20)
    monkeypatch.setattr(lines, "MAX_RECORD", 8 << 20)
    sizes = [1, 5 << 20, 2, (4 << 20) - 1, 3 << 20]
    (tmp_path / "a.txt").write_text("\n".join("x" * size for size in sizes))
    assert [len(row["text"]) for row in read(sources.text(tmp_path / "a.txt"))] == sizes
    (tmp_path / "b.txt").write_text("x\n" + "x" * (9 << 20))
    items, error = read_until_error(sources.text(tmp_path / "b.txt"))
    assert items == [{"text": "x"}] and "limit of 8 MB" in error.message
