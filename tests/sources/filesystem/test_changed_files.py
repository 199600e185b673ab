"""A file that changes during a run is an error, and none of its new data is handed on."""

import io
import itertools
import os
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline import DataError, Pipeline, StageError, sources
from pipeline.sources.filesystem import data_file

STORES = ["local", "http", "http without etags", "http without ranges", "s3", "memory"]


def content(kind, value, rows=2000):
    """A file whose size does not depend on the one-digit `value` in its field `data`."""
    file = io.BytesIO()
    if kind == "numpy":
        np.save(file, np.full(rows, value))
    elif kind == "parquet":
        pq.write_table(pa.table({"data": [value] * rows}), file, compression="none", row_group_size=500)
    else:
        file.write(b"%d" % value if kind == "files" else b'{"data": %d}\n' % value * rows)
    return file.getvalue()


def values_until_refused(pipe, change):
    values = set()
    with pytest.raises(StageError, match=r'a\.bin" has .* since the run began') as caught, pipe.open() as run:
        for item in run:
            if not values:
                change()
            values.add(int(item["data"]))
    assert not isinstance(caught.value, DataError)
    return values


@pytest.mark.parametrize("store", STORES, indirect=True)
@pytest.mark.parametrize("kind", ["jsonl", "parquet", "numpy", "files"])
def test_a_file_of_the_same_size_is_refused_in_a_later_epoch(store, kind):
    store.put("a.bin", content(kind, 1))
    source = getattr(sources, kind)(
        f"{store.url}/a.bin", storage_options=store.options, max_errors="unlimited"
    )
    pipe = Pipeline(source, epochs=None)
    assert values_until_refused(pipe, lambda: store.put("a.bin", content(kind, 2))) == {1}


@pytest.mark.parametrize("rows", [10, 20_000, 30_000])
@pytest.mark.parametrize("etags", [True, False])
@pytest.mark.parametrize("ranges", [True, False])
def test_a_retry_does_not_splice_two_versions(site, save, monkeypatch, rows, etags, ranges):
    monkeypatch.setattr(data_file, "_STEP", 4096)
    site.etags, site.ranges = etags, ranges
    save("a.bin", old := content("jsonl", 1, 20_000))
    cut, requests = [], itertools.count()

    def cut_once(handler):
        first = int(handler.headers.get("Range", "=0-").partition("=")[2].partition("-")[0])
        if cut or handler.command != "GET" or not next(requests) or (ranges and not first):
            return False
        cut.append(save("a.bin", content("jsonl", 2, rows)))
        handler.send_response(503 if ranges else 200)
        handler.send_header("Content-Length", len(old))
        handler.end_headers()
        handler.wfile.write(old[:9000])
        return True

    site.intercept = cut_once
    assert values_until_refused(Pipeline(sources.jsonl(f"{site.url}/a.bin")), lambda: None) <= {1}


def rewritten_with_its_old_times(path, data):
    before = path.stat()
    with path.open("r+b") as file:
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replaced(path, data):
    path.with_suffix(".new").write_bytes(data)
    path.with_suffix(".new").replace(path)


@pytest.mark.parametrize("change", [rewritten_with_its_old_times, replaced, lambda path, _: path.unlink()])
@pytest.mark.parametrize("kind", ["parquet", "numpy"])
@pytest.mark.parametrize("shuffle_bytes", [4000, 1 << 30])
def test_a_shuffle_notices_any_way_of_changing_a_file(save, change, kind, shuffle_bytes):
    path = save("a.bin", content(kind, 1))
    pipe = Pipeline(getattr(sources, kind)(path, shuffle_bytes=shuffle_bytes), shuffle=True, epochs=None)
    assert values_until_refused(pipe, lambda: change(path, content(kind, 2))) == {1}


def test_new_permissions_and_links_are_no_change(save, tmp_path):
    path = save("a.bin", content("jsonl", 1))
    with Pipeline(sources.jsonl(path), epochs=200).batch(2000).open() as run:
        next(run)
        path.chmod(0o400)
        os.link(path, tmp_path / "backup")
        assert sum(1 for _ in run) == 199


@pytest.mark.parametrize(("order", "shuffle"), [("C", True), ("F", True), ("F", False)])
def test_an_array_that_is_cut_short_does_not_kill_the_process(tmp_path, order, shuffle):
    program = f"""
import os, numpy as np
from pipeline import Pipeline, sources
np.save("a.npy", np.ones((100_000, 8), order="{order}"))
with Pipeline(sources.numpy("a.npy", shuffle_bytes=1 << 20), shuffle={shuffle}, epochs=None).open() as run:
    next(run)
    os.truncate("a.npy", 200)
    assert all(item["data"].all() for item in run)
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert "has changed from 6,400,128 to 200 bytes" in done.stderr
