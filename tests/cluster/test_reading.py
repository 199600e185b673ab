import dataclasses
import gzip
import itertools
import json
import zlib

import fsspec
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline import DataError, Pipeline, StageError, sinks, sources
from pipeline.checkpoint.record import unpack
from runners.dask.tasks import Pickled

ROWS = 600


def digest(item, rng):
    """The draw depends on the record's key."""
    return zlib.crc32(
        b"".join(v if type(v) is bytes else str(v).encode() for v in item.values())
    ), rng.random()


def both(source, **options):
    return [Pipeline(source, **options).map(digest, runner=runner) for runner in ("thread", "dask")]


def rows(count=ROWS, size=5000):
    random = np.random.default_rng(0)
    return [{"n": n, "text": random.bytes(size).hex()} for n in range(count)]


def write(kind, folder):
    """About 6 MB."""
    if kind == "files":
        for row in rows(60, 50_000):
            (folder / f"{row['n']}.bin").write_text(row["text"])
    elif kind == "parquet":
        table = pa.Table.from_pylist(rows())
        pq.write_table(table[:400], folder / "a.parquet", row_group_size=300, write_statistics=False)
        pq.write_table(table[400:], folder / "b.parquet", write_statistics=False)
    elif kind == "numpy":
        np.save(folder / "a.npy", np.random.default_rng(0).random((ROWS, 1250)))
    else:
        Pipeline(rows()).write(getattr(sinks, kind)(folder / f"a.{kind}")).run_sync()
    return getattr(sources, kind)(str(folder))


@pytest.fixture
def traffic(monkeypatch):
    """Gives the bytes that this process has read from files, or exchanged with workers."""
    sizes, make, unpack = [], Pickled.__init__, Pickled.open
    monkeypatch.setattr(
        Pickled, "__init__", lambda self, *args: make(self, *args) or sizes.append(self.nbytes)
    )
    monkeypatch.setattr(Pickled, "open", lambda self, codec: sizes.append(self.nbytes) or unpack(self, codec))
    return lambda: sum(sizes) + psutil.Process().io_counters().read_chars


@pytest.mark.parametrize("kind", ["files", "parquet", "jsonl", "csv", "numpy", "tfrecord"])
def test_workers_read_the_same_items_keys_and_positions(cluster, items, tmp_path, traffic, kind):
    local, remote = both(write(kind, tmp_path), shuffle=kind == "files")

    def moved(pipe, **options):
        before = traffic()
        with pipe.open(cluster=cluster, **options) as run:
            found = [(item, run.position()) for item in run]
        return found, traffic() - before

    # The first position of a run reads the files for their digest, and later ones carry it.
    with local.open() as run:
        start = run.position()
    found, here = moved(local, position=start)
    expected, positions = zip(*found, strict=True)
    # Opening a source samples it and may count its rows, wherever it is read; modules travel to a cluster.
    _, fixed_here = moved(local.take(0))
    _, fixed = moved(remote, position=positions[-1])
    found, spent = moved(remote, position=start)
    assert found == list(zip(expected, positions, strict=True))
    assert here - fixed_here > 5_000_000
    assert spent - fixed < 300_000
    middle = len(expected) * 2 // 5
    assert items(remote, position=positions[middle], cluster=cluster) == list(expected[middle + 1 :])


def test_bad_records_shards_epochs_and_compression(cluster, tmp_path):
    lines = [json.dumps(row).encode() for row in rows(60, 10)]
    lines[7], lines[8], lines[40] = b"{", b"nonsense", b'{"n": }'
    (tmp_path / "a.jsonl").write_bytes(b"\n".join(lines))
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(b"\n".join(lines))[:-40])
    results = []
    for pipe in both(sources.jsonl(str(tmp_path), max_errors=9), epochs=2, shard=(0, 2)):
        with pipe.open(cluster=cluster) as run:
            results.append((list(run), run.position(), run.stats().rejected))
    assert results[0] == results[1]
    assert results[0][2] >= 4
    assert run.stats().stages["jsonl"].notes["reader"] == "the cluster"


def test_an_unreadable_file_counts_against_the_source(cluster, tmp_path):
    for n in range(12):
        with open(tmp_path / f"{n:02}", "wb") as file:
            file.truncate(3 << 30 if n in (4, 5, 9) else n)
    results = []
    for pipe in both(sources.files(str(tmp_path), max_errors=2)):
        seen = []
        with pipe.open(cluster=cluster) as run, pytest.raises(DataError, match="over the limit") as caught:
            for item in run:
                seen.append((item, unpack(run.position(), "it")["position"]))
        results.append((seen, str(caught.value), run.stats().read))
    assert results[0] == results[1]
    assert (len(seen), caught.value.stage, caught.value.key.part) == (7, "files", 9)


def test_the_driver_reads_what_is_shuffled_or_out_of_the_workers_sight(cluster, items, tmp_path):
    text = "\n".join(map(json.dumps, rows(20, 4)))
    (tmp_path / "a.jsonl").write_text(text)
    memory = fsspec.filesystem("memory")
    memory.pipe("/only-here/a.jsonl", text.encode())
    try:
        for path, shuffle in ((str(tmp_path), True), ("memory://only-here/a.jsonl", False)):
            local, remote = both(sources.jsonl(path), shuffle=shuffle)
            with remote.open(cluster=cluster) as run:
                assert list(itertools.islice(run, 99)) == items(local)
            assert run.stats().stages["jsonl"].notes["reader"] == "the driver"
    finally:
        memory.rm("/only-here", recursive=True)


@pytest.mark.parametrize("kind", ["files", "jsonl", "parquet"])
def test_workers_refuse_a_file_that_has_changed(cluster, tmp_path, kind):
    source = dataclasses.replace(write(kind, tmp_path), max_errors="unlimited")
    pipe = Pipeline(source, epochs=None).map(digest, runner="dask")
    with (
        pipe.open(cluster=cluster) as run,
        pytest.raises(StageError, match="has changed since the run began"),
    ):
        next(run)
        with min(tmp_path.glob("[!.]*")).open("r+b") as file:
            file.seek(1000)
            file.write(b"0123")
        assert sum(1 for _ in itertools.islice(run, 100 * ROWS)) < 100 * ROWS
