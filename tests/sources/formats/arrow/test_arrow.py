import gzip
import json

import fsspec
import numpy as np
import pyarrow as pa
import pytest

from pipeline import DataError, DefinitionError, Pipeline, sources
from pipeline.testing import check_resume

ROWS = 300
TABLE = pa.table({"n": range(ROWS), "text": [f"row {n}" * (n % 7) for n in range(ROWS)]})
CODED = TABLE.set_column(1, "text", TABLE["text"].dictionary_encode())
FORMS = {
    "file": (pa.ipc.new_file, TABLE, None),
    "feather": (pa.ipc.new_file, CODED, "lz4"),
    "stream": (pa.ipc.new_stream, TABLE, "zstd"),
    "stream with a dictionary": (pa.ipc.new_stream, CODED, None),
}


def encoded(table=TABLE, new=pa.ipc.new_stream, compression=None):
    sink = pa.BufferOutputStream()
    with new(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(table, 70)
        writer.write_table(table[:0])
    return sink.getvalue().to_pybytes()


@pytest.fixture(params=FORMS.values(), ids=FORMS)
def content(request):
    new, table, compression = request.param
    return encoded(table, new, compression)


def test_every_form_gives_the_rows(content, save, read):
    with fsspec.open("memory://arrow/a.arrow", "wb") as file:
        file.write(content)
    for path in (save("a.feather", content), save("a.arrow.gz", gzip.compress(content)), "memory://arrow/"):
        assert read(sources.arrow(path)) == TABLE.to_pylist()
        assert read(sources.arrow(path, columns=["text"])) == TABLE.select(["text"]).to_pylist()


@pytest.mark.parametrize("shuffle", [False, True])
def test_small_pieces_are_sharded_and_resumed(content, save, read, shuffle):
    source = sources.arrow(save("a.arrow", content), shuffle_bytes=20_000)
    rows = [row for i in range(2) for row in read(source, shuffle=shuffle, shard=(i, 2))]
    assert sorted(rows, key=lambda row: row["n"]) == TABLE.to_pylist()
    check_resume(Pipeline(source, shuffle=shuffle), at=[69, 70, 157, 299])


def test_a_file_that_is_cut_short_is_an_error(content, save, read_until_error):
    for length in (20, len(content) // 2, len(content) - 8):
        rows, error = read_until_error(sources.arrow(save("a.arrow", content[:length])))
        assert rows == TABLE.to_pylist()[: len(rows)]
        assert "cut short" in error.message or "not a whole Arrow file" in error.message


def test_text_in_views_as_polars_writes_it(save, read):
    texts = pa.array(["short", None, "longer than twelve bytes"], pa.string_view())
    coded = pa.DictionaryArray.from_arrays(pa.array([2, None, 0], "uint32"), texts)
    table = pa.table({"text": texts, "kind": coded})
    assert read(sources.arrow(save("a.arrow", encoded(table)))) == table.to_pylist()


def test_other_files_are_named(save, read_until_error):
    assert "not a whole Arrow file" in read_until_error(sources.arrow(save("a", "a,b\n1,2\n" * 9)))[1].message
    assert "Feather of version 1" in read_until_error(sources.arrow(save("a", "FEA1" + "\0" * 20)))[1].message


def test_offsets_beyond_a_buffer_are_damage(save, read_until_error):
    content = encoded(pa.table({"text": ["abc", "defg"]}))
    spoilt = content.replace(np.int32([0, 3, 7]).tobytes(), np.int32([0, 1 << 30, 7]).tobytes())
    assert "damaged" in read_until_error(sources.arrow(save("a.arrow", spoilt)))[1].message


@pytest.fixture
def save_to_disk(save):
    """Lays out a folder as Hugging Face's `Dataset.save_to_disk` does."""

    def save_to_disk(folder, *shards):
        names = [f"data-{i:05}-of-{len(shards):05}.arrow" for i in range(len(shards))]
        for name, numbers in zip(names, shards, strict=True):
            save(f"{folder}/{name}", encoded(pa.table({"n": numbers})))
        save(f"{folder}/dataset_info.json", "{}")
        state = {"_data_files": [{"filename": name} for name in names], "_split": None}
        return save(f"{folder}/state.json", json.dumps(state)).parent

    return save_to_disk


def test_a_saved_data_set_gives_only_the_files_that_it_lists(save_to_disk, save, read):
    save_to_disk("set", [-1])
    folder = save_to_disk("set", [0, 1], [2])
    cache = save("set/cache-0a1b.arrow", encoded(pa.table({"n": [-2]})))
    assert (
        read(sources.arrow(folder)) == read(sources.arrow(folder / "*.arrow")) == [{"n": n} for n in range(3)]
    )
    assert read(sources.arrow(cache)) == [{"n": -2}]
    (folder / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(DefinitionError, match=r"lacks data-00001-of-00002\.arrow"):
        read(sources.arrow(folder))


def test_the_splits_of_a_saved_data_set_are_not_mixed(save_to_disk, save, read):
    folder = save("set/dataset_dict.json", '{"splits": ["easy", "hard"]}').parent
    easy = save_to_disk("set/easy", [0])
    assert read(sources.arrow(folder)) == [{"n": 0}]
    hard = save_to_disk("set/hard", [1])
    with pytest.raises(DefinitionError, match=r'splits easy, hard, .* such as ".*set/easy"'):
        read(sources.arrow(folder))
    assert read(sources.arrow(folder / "**/*.arrow")) == [{"n": 0}, {"n": 1}]
    assert read(sources.arrow([hard, easy])) == [{"n": 1}, {"n": 0}]


def test_a_second_stream_is_not_lost_in_silence(save, read_until_error):
    items, error = read_until_error(sources.arrow(save("a.arrows", encoded() * 2)))
    assert items == TABLE.to_pylist()
    assert "follows the stream's end mark" in error.message


@pytest.mark.parametrize("rows", [3, 300])
def test_files_joined_by_cat_are_refused(tmp_path, read, rows):
    parts = [pa.BufferOutputStream(), pa.BufferOutputStream()]
    for part, count in zip(parts, (3, rows), strict=True):
        table = pa.table({"n": range(count)})
        with pa.ipc.new_file(part, table.schema) as writer:
            writer.write(table)
    (tmp_path / "a.arrow").write_bytes(b"".join(part.getvalue().to_pybytes() for part in parts))
    with pytest.raises(DataError, match="more than its index lists"):
        read(sources.arrow(tmp_path))
