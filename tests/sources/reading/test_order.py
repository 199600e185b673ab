"""Shuffling, shards and positions, for every format and every way of reading it."""

import gzip
import itertools
import json
import pickle
import shutil
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline import CheckpointError, Pipeline, StageError, sources
from pipeline.sources import file_source
from pipeline.sources.filesystem.data_file import DataFile
from pipeline.sources.reading.parts import split, whole
from pipeline.testing import check_resume

KINDS = ["csv", "csv.gz", "jsonl", "txt", "parquet", "npy", "npz"]
MODES = {"in order": (False, 500), "loaded": (True, 1 << 30), "streamed": (True, 100)}
# Once data is loaded, only whether it is columns, raw records or a mapped file makes a difference.
WAYS = [
    *itertools.product(KINDS, ["in order", "streamed"]),
    *itertools.product(["parquet", "jsonl", "npy"], ["loaded"]),
]


def write(folder, kind, counts, group=7):
    """Files of `counts` records, numbered throughout, and the source that reads them."""
    folder.mkdir(exist_ok=True)
    for i, (start, stop) in enumerate(itertools.pairwise([0, *itertools.accumulate(counts)])):
        path, ids = folder / f"{i:03}.{kind}", range(start, stop)
        if kind.startswith("csv"):
            text = ("id,note\n" + "".join(f'{n},"two\nlines"\n' for n in ids)).encode()
            path.write_bytes(gzip.compress(text) if kind == "csv.gz" else text)
        elif kind == "jsonl":
            path.write_text("".join(json.dumps({"id": n}) + "\n" for n in ids))
        elif kind == "txt":
            path.write_text("".join(f"{n:08}\n" for n in ids))
        elif kind == "parquet":
            pq.write_table(pa.table({"id": np.array(ids, np.int64)}), path, row_group_size=group)
        elif kind == "npy":
            np.save(path, np.array(ids, np.int64))
        else:
            np.savez_compressed(path, id=np.array(ids, np.int64))
    name = {"csv.gz": "csv", "txt": "text", "npy": "numpy", "npz": "numpy"}.get(kind, kind)
    return lambda **options: getattr(sources, name)(folder, **options)


def ids_of(items):
    return [int(next(iter(item.values()))) for item in items]


@pytest.mark.parametrize(("kind", "mode"), WAYS)
def test_a_run_resumes_at_every_position(tmp_path, kind, mode):
    shuffle, limit = MODES[mode]
    source = write(tmp_path, kind, [10, 0, 5], group=4)(shuffle_bytes=limit)
    shard = (1, 3) if kind in ("csv.gz", "jsonl", "parquet") else None
    pipe = Pipeline(source, shuffle=shuffle, epochs=2 if shard else 1, shard=shard)
    assert len(check_resume(pipe)) == (10 if shard else 15)


@pytest.mark.parametrize(("kind", "mode"), WAYS)
def test_shards_are_disjoint_complete_and_even(tmp_path, read, kind, mode):
    shuffle, limit = MODES[mode]
    source = write(tmp_path, kind, [60, 2, 39])(shuffle_bytes=limit)
    shards = [ids_of(read(source, shuffle=shuffle, shard=(i, 4))) for i in range(4)]
    assert sorted(itertools.chain(*shards)) == list(range(101))
    assert sorted(map(len, shards)) == [25, 25, 25, 26]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(("kind", "counts"), [*((kind, [900]) for kind in KINDS), ("parquet", [30] * 30)])
def test_shards_of_large_data_read_only_their_parts(tmp_path, read, monkeypatch, kind, counts, shuffle):
    monkeypatch.setattr(file_source, "SMALL_BYTES", 0)
    source = write(tmp_path, kind, counts, group=20)(shuffle_bytes=3000)
    shards = [ids_of(read(source, shuffle=shuffle, shard=(i, 3))) for i in range(3)]
    assert sorted(itertools.chain(*shards)) == list(range(900))
    assert min(map(len, shards)) >= 270
    if not shuffle and kind in ("csv", "jsonl", "txt", "parquet", "npy"):
        assert np.median(np.diff(shards[0])) == 1


@pytest.mark.parametrize(
    ("counts", "limit"), [([1000] * 10, 1 << 30), ([10_000], 30_000), ([200] * 50, 30_000)]
)
@pytest.mark.parametrize("kind", KINDS)
def test_data_sorted_by_label_gives_mixed_batches(tmp_path, read, kind, counts, limit):
    source = write(tmp_path, kind, counts, group=100_000)(shuffle_bytes=limit)
    batches = [next(iter(b.values())).astype(int) for b in read(source, batch=100, shuffle=True, epochs=2)]
    first, second = np.concatenate(batches[:100]), np.concatenate(batches[100:])
    assert sorted(first) == sorted(second) == list(range(10_000))
    assert (first == second).mean() < 0.02
    labels = [len(set(batch // 1000)) for batch in batches]
    assert np.mean(labels) > 8.5
    assert min(labels) > 1


@pytest.mark.parametrize(("kind", "mode"), WAYS)
def test_an_error_downstream_names_the_file_row_and_line(tmp_path, kind, mode):
    def fail(item):
        assert ids_of([item]) != [47]
        return item

    shuffle, limit = MODES[mode]
    pipe = Pipeline(write(tmp_path, kind, [30, 30])(shuffle_bytes=limit), shuffle=shuffle).map(fail)
    with pytest.raises(StageError) as caught, pipe.open() as run:
        list(run)
    key = caught.value.key
    assert (key.file, key.part, key.row) == (str(tmp_path / f"001.{kind}"), 1, 17)
    assert key.line == {"csv": 36, "csv.gz": 36, "jsonl": 18, "txt": 18}.get(kind)


@pytest.mark.parametrize("mode", MODES)
def test_a_run_resumes_around_bad_records(save, mode):
    shuffle, limit = MODES[mode]
    lines = [f"{n},1,2" if n % 7 in (0, 1) else f"{n},1" for n in range(2, 16)]
    table = sources.csv(save("a.csv", "\n".join(["id,x", *lines])), max_errors=4, shuffle_bytes=limit)
    records = sources.jsonl(
        save("a.jsonl", "\n".join("{" if n % 7 in (0, 1) else f'{{"id": {n}}}' for n in range(2, 16))),
        max_errors=4,
        shuffle_bytes=limit,
    )
    for source in (table, records):
        items = check_resume(Pipeline(source, shuffle=shuffle))
        assert sorted(ids_of(items)) == [n for n in range(2, 16) if n % 7 > 1]


@pytest.mark.filterwarnings("ignore:.*looks like data")
def test_a_warning_does_not_move_the_windows(save):
    source = sources.csv(save("a.csv", "".join(f"{n}\n" for n in range(9, 900))), shuffle_bytes=400)
    assert len(check_resume(Pipeline(source, shuffle=True), at=[600])) == 891


def test_a_position_follows_a_moved_folder_but_not_changed_files(tmp_path):
    with Pipeline(write(tmp_path / "here", "csv", [5, 5])()).open() as run:
        next(iter(run))
        position = run.position()
    shutil.move(tmp_path / "here", tmp_path / "there")
    pipe = Pipeline(sources.csv(tmp_path / "there"))
    with pipe.open(position=position) as run:
        assert ids_of(run) == list(range(1, 10))
    write(tmp_path / "there", "csv", [5, 6])
    with pytest.raises(CheckpointError, match=r"001\.csv"), pipe.open(position=position):
        pass


def test_changing_an_item_does_not_change_the_next_epoch(tmp_path, save):
    def spoil(item):
        seen = int(item["x"][0])
        item["x"][0] = -1
        return seen

    pq.write_table(pa.table({"x": [[1], [2, 2]]}), tmp_path / "a.parquet")
    np.save(tmp_path / "a.npy", [[1], [2]])
    for source in (
        sources.parquet(tmp_path / "a.parquet"),
        sources.numpy(tmp_path / "a.npy", field="x"),
        sources.jsonl(save("a.jsonl", '{"x": [1]}\n{"x": [2]}')),
    ):
        with Pipeline(source, shuffle=True, epochs=8).map(spoil).open() as run:
            assert sorted(run) == [1] * 8 + [2] * 8


@pytest.mark.parametrize("shuffle", [False, True])
def test_memory_is_flat_at_ten_times_the_data(save, shuffle):
    def peak(lines):
        source = sources.text(save("a.txt", ("x" * 499 + "\n") * lines), shuffle_bytes=1 << 20)
        tracemalloc.start()
        try:
            with Pipeline(source, shuffle=shuffle).batch(64).open() as run:
                assert sum(len(batch["text"]) for batch in run) == lines
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # The larger file has 27 MB more; how full the queue gets accounts for a few.
    assert peak(60_000) < peak(6_000) + 8e6


@pytest.mark.parametrize("kind", KINDS)
def test_parts_can_be_pickled_and_read_alone(tmp_path, kind):
    class Quiet:
        shuffle = False
        order_version = 2

    source, path = write(tmp_path, kind, [100])(), tmp_path / f"000.{kind}"
    file = DataFile(path.name, str(path), path.stat().st_size)
    format = source.format([file], Quiet)
    parts = split(whole([file])[0], format, 100, 4, lambda: None)
    assert len(parts) >= 4
    rows = []
    for part, copy in pickle.loads(pickle.dumps([(part, format) for part in reversed(parts)])):
        rows[:0] = [row for piece in part.read(copy, 100) for row in piece.rows]
    assert rows == list(range(100))
