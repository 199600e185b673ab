import gzip
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline import Pipeline, sources
from pipeline.testing import check_resume

RECORDS = [{"n": n, "text": 'é "[,]" {\\', "more": [[n], {}]} for n in range(40)]
VALUES = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False) | st.text('\\",[]{}é\n'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text('\\"]'), inner, max_size=3),
    max_leaves=5,
)
PRETTY = json.dumps(RECORDS, indent=2, ensure_ascii=False)
SAVED = {
    "indented": PRETTY + "\n\n",
    "minified": json.dumps(RECORDS, separators=(",", ":")),
    "windows": ("\n" + PRETTY).replace("\n", "\r\n").encode("utf-8-sig"),
    "trailing comma": PRETTY.removesuffix("\n]") + ",\n]",
    "gzip": gzip.compress(PRETTY.encode()),
    "lines": "".join(json.dumps(record) + "\n" for record in RECORDS),
}


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize("limit", [100, 1 << 30])
def test_files_as_people_save_them(save, read, way, limit):
    assert read(sources.json(save("a.json", SAVED[way]), shuffle_bytes=limit)) == RECORDS


@settings(max_examples=40, derandomize=True)
@given(st.lists(VALUES), st.sampled_from([None, 1]), st.sampled_from([64, 1 << 30]))
def test_any_array_is_read_as_python_reads_it(save, read, values, indent, limit):
    path = save("a.json", json.dumps(values, indent=indent, ensure_ascii=False))
    assert read(sources.json(path, shuffle_bytes=limit)) == values


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("limit", [3000, 1 << 30])
def test_shards_are_complete_and_positions_resume(save, read, shuffle, limit):
    source = sources.json(save("a.json", PRETTY), shuffle_bytes=limit)
    numbers = [row["n"] for index in range(3) for row in read(source, shuffle=shuffle, shard=(index, 3))]
    assert sorted(numbers) == list(range(40))
    check_resume(Pipeline(source, shuffle=shuffle))


@pytest.mark.parametrize(
    ("content", "good", "message"),
    [
        ("[1, 2, 3", [1, 2], "cut short"),
        ("[1, 2,", [1, 2], "cut short"),
        ("[", [], "cut short"),
        ("[1, 2]\n[3]\n", [1, 2], "jsonl source"),
        ('{"a": 1}\n// note\n', [{"a": 1}], "'// note'"),
        ("[1,, 2]", [1], "not JSON"),
        ("[1, 1e999]", [1], "too large"),
        ('{"data": [{"a": 1}]}', [], "one JSON object"),
        ('{\n"data": []\n}', [], "one JSON object"),
        ("// note\n[1]", [], "// note"),
    ],
)
def test_what_is_no_whole_array_is_an_error(save, read_until_error, content, good, message):
    items, error = read_until_error(sources.json(save("a.json", content)))
    assert items == good
    assert message in error.message


def test_a_bad_record_is_named_and_can_be_set_aside(save, read, read_until_error):
    path = save("a.json", '[\n {"a": 1},\n {\n  "a": oops\n },\n {"a": 3}\n]')
    error = read_until_error(sources.json(path))[1]
    assert (error.key.row, error.key.line) == (1, 3)
    assert "line 2 of the record" in error.message
    assert read(sources.json(path, max_errors=1)) == [{"a": 1}, {"a": 3}]
