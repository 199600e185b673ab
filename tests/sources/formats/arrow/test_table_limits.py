"""Parquet and Arrow files that are wide, or that take far more memory than they store."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline import DefinitionError, Pipeline, StageError, sources
from pipeline.sources.file_source import STRIPE_BYTES
from pipeline.sources.formats.arrow import dataset, ipc, parquet, parquet_memory

ROWS, LIMIT = 3000, 1 << 20
LONG = "x" * 5000


def write_arrow(table, path):
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write_table(table)


def repeated(values=("short", LONG)):
    return pa.DictionaryArray.from_arrays(np.int32(np.arange(ROWS) >= ROWS // 2), pa.array(values))


CASES = {
    "dictionary": (repeated(), {"store_schema": False}),
    "dictionary type": (repeated(), {}),
    "shared prefix": (
        repeated().dictionary_decode(),
        {"use_dictionary": False, "column_encoding": {"x": "DELTA_BYTE_ARRAY"}},
    ),
    "in a list": (pa.ListArray.from_arrays(np.arange(ROWS + 1), repeated().dictionary_decode()), {}),
    "in a struct": (pa.StructArray.from_arrays([repeated().dictionary_decode()], ["text"]), {}),
    "fixed size": (pa.array([LONG.encode()] * ROWS, pa.binary(len(LONG))), {}),
    "arrow": (repeated(), None),
}


@pytest.mark.parametrize(("column", "options"), CASES.values(), ids=CASES)
def test_pieces_are_bounded_by_their_decoded_size(tmp_path, monkeypatch, read, column, options):
    for module in (parquet_memory, parquet):
        monkeypatch.setattr(module, "BLOCK_BYTES", LIMIT)
    table, path = pa.table({"n": range(ROWS), "x": column}), tmp_path / "a"
    write_arrow(table, path) if options is None else pq.write_table(table, path, **options)
    lengths, convert = [], dataset.JoinedTable.columns
    monkeypatch.setattr(
        dataset.JoinedTable, "columns", lambda *given: lengths.append(given[1]["n"]) or convert(*given)
    )
    source = sources.arrow if options is None else sources.parquet
    assert read(source(path)) == table.to_pylist()
    shuffled = read(source(path, shuffle_bytes=LIMIT), shuffle=True)
    assert sorted(shuffled, key=lambda row: row["n"]) == table.to_pylist()
    largest = max(np.sum(np.asarray(rows) >= ROWS // 2) for rows in lengths) * len(LONG)
    assert largest <= (STRIPE_BYTES if options is None else 1.1 * LIMIT)


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_more_columns_than_the_limit_are_refused(tmp_path, monkeypatch, read, kind):
    for module in (parquet, dataset, ipc):
        monkeypatch.setattr(module, "MAX_COLUMNS", 50)
    write, source = pq.write_table if kind == "parquet" else write_arrow, getattr(sources, kind)
    for name, numbers in {"a": range(50), "b": range(1, 51), "c": range(51)}.items():
        write(pa.table({f"c{n}": [n] for n in numbers}), tmp_path / name)
    assert len(read(source(tmp_path / "a"))[0]) == 50
    for paths, what in ((["c"], "/c"), (["a", "b"], "these files make")):
        with pytest.raises(DefinitionError, match=f"{what} has more columns than the limit of 50"):
            read(source([tmp_path / name for name in paths]))


@pytest.mark.parametrize("error", [pa.ArrowMemoryError("malloc failed"), OSError("std::bad_alloc")])
@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_running_out_of_memory_is_not_damage(tmp_path, monkeypatch, kind, error):
    def fail(*given):
        raise error

    (pq.write_table if kind == "parquet" else write_arrow)(pa.table({"n": [1]}), tmp_path / "a")
    monkeypatch.setattr(dataset, "to_numpy", fail)
    with pytest.raises(StageError, match="MemoryError"):
        Pipeline(getattr(sources, kind)(tmp_path / "a", max_errors="unlimited")).run_sync()


def test_a_position_inside_a_larger_piece_resumes(tmp_path, monkeypatch):
    pq.write_table(pa.table({"x": repeated()}), tmp_path / "a.parquet")
    pipe = Pipeline(sources.parquet(tmp_path))
    with pipe.open() as run:
        position = next(run.position() for n, _ in enumerate(run, 1) if n == 2500)
    for module in (parquet_memory, parquet):
        monkeypatch.setattr(module, "BLOCK_BYTES", LIMIT)
    with pipe.open(position=position) as run:
        assert len(list(run)) == ROWS - 2500
