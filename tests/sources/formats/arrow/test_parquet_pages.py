"""Entering a row group at a page gives the rows that reading it from the top does."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline import Pipeline, sources
from pipeline.sources.formats.arrow import parquet

ROWS = 1200
WRITERS = {
    "dictionary, then plain": {"dictionary_pagesize_limit": 1500},
    "version 2, checksums": {"data_page_version": "2.0", "write_page_checksum": True, "compression": "zstd"},
    "plain, page index": {"use_dictionary": False, "write_page_index": True, "compression": "none"},
}


def write(path, **options):
    numbers = np.arange(ROWS)
    table = {
        "n": numbers,
        "gaps": pa.array(numbers.astype(np.float32), mask=numbers % 7 == 0),
        "a.text": [f"{n}-" * (n % 90) for n in numbers],
        "kind": pa.array([None if n % 5 == 0 else f"k{n % 3}" for n in numbers]).dictionary_encode(),
        "flag": numbers % 3 == 0,
        "time": pa.array(numbers, pa.timestamp("ms", "UTC")),
    }
    pq.write_table(pa.table(table), path, 700, data_page_size=300, write_batch_size=16, **options)


@pytest.mark.parametrize("writer", WRITERS)
def test_a_streamed_shuffle_gives_whole_rows(tmp_path, read, monkeypatch, writer):
    write(tmp_path / "a.parquet", **WRITERS[writer])
    expected = read(sources.parquet(tmp_path))
    # A page that cannot be reached would make it read from the top.
    monkeypatch.setattr(parquet, "Unreachable", KeyboardInterrupt)
    shuffled = read(sources.parquet(tmp_path, shuffle_bytes=130_000), shuffle=True)
    assert shuffled != expected
    assert sorted(shuffled, key=lambda row: row["n"]) == expected


def spoil(path, at):
    with open(path, "r+b") as file:
        file.seek(at)
        file.write(b"\xff" * 4)


def test_resuming_decodes_no_earlier_page(tmp_path, monkeypatch):
    # The damage that shows what is read would otherwise be refused as a change of the data.
    monkeypatch.setattr("pipeline.sources.file_source.describe_files", lambda *_: {})
    write(path := tmp_path / "a.parquet", use_dictionary=False, write_page_checksum=True, compression="none")
    pipe = Pipeline(sources.parquet(path, shuffle_bytes=130_000))
    with pipe.open() as run:
        position = next(run.position() for row in run if row["n"] == 600)
        rest = list(run)
    spoil(path, path.read_bytes().index(np.arange(3, 6).tobytes()))
    with pipe.open(position=position) as run:
        assert list(run) == rest


def test_a_damaged_page_header_is_an_error(tmp_path, read_until_error):
    write(path := tmp_path / "a.parquet")
    spoil(path, pq.read_metadata(path).row_group(1).column(0).data_page_offset)
    _, error = read_until_error(sources.parquet(path, shuffle_bytes=130_000), shuffle=True)
    assert "row group 1 is damaged" in error.message


def test_columns_of_one_name_are_refused(tmp_path, read, read_until_error):
    pq.write_table(pa.table([[1], [2], [3]], names=["a", "a", "b"]), tmp_path / "a.parquet")
    assert 'several columns are named "a"' in read_until_error(sources.parquet(tmp_path))[1].message
    assert read(sources.parquet(tmp_path, columns=["b"])) == [{"b": 3}]
