"""Files on a real S3-compatible server and on an HTTP server, both on the loopback interface."""

import gzip
import http.server
import io
import re
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline import DefinitionError, Pipeline, sources
from pipeline.sources.filesystem import data_file, requests

NUMBERS = list(range(3000))


def stored(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


FILES = {
    "a.csv": b"n\n" + b"".join(b"%d\n" % n for n in NUMBERS),
    "a.jsonl.gz": gzip.compress(b"".join(b'{"n": %d}\n' % n for n in NUMBERS)),
    "a.parquet": stored(lambda file: pq.write_table(pa.table({"n": NUMBERS}), file, row_group_size=1000)),
    "a.npz": stored(lambda file: np.savez(file, n=NUMBERS)),
}
SOURCES = dict(zip(FILES, [sources.csv, sources.jsonl, sources.parquet, sources.numpy], strict=True))


def numbers(items):
    return [item["n"] for item in items]


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.answer(None)

    def do_GET(self):
        self.answer(self.server.faults.pop(0) if self.server.faults else None)

    def answer(self, fault):
        data = FILES.get(self.path.partition("?")[0][1:])
        if data is None or isinstance(fault, int):
            self.send_error(fault or 404)
            return
        wanted = self.server.ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        self.send_response(206 if wanted else 200)
        if wanted:
            self.send_header("Content-Range", f"bytes {wanted[1]}-{wanted[2]}/{len(data)}")
            data = data[int(wanted[1]) : int(wanted[2]) + 1]
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data[: len(data) // 2] if fault == "cut" else data)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def web(monkeypatch):
    monkeypatch.setattr(requests, "_FIRST_PAUSE", 0.001)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.faults, server.ranges, server.url = [], True, f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("name", FILES)
def test_http_with_and_without_ranges(web, read, monkeypatch, name, ranges):
    monkeypatch.setattr(data_file, "_STEP", 4096)
    web.ranges = ranges
    source = SOURCES[name](f"{web.url}/{name}?token=secret", shuffle_bytes=100_000)
    with Pipeline(source).open() as run:
        position = next(run.position() for item in run if item["n"] == 2500)
    with Pipeline(source).open(position=position) as run:
        assert numbers(run) == NUMBERS[2501:]
    assert b"secret" not in position
    assert sorted(numbers(read(source, shuffle=True))) == NUMBERS


@pytest.mark.parametrize("name", FILES)
def test_passing_faults_are_retried(web, read, name):
    web.faults = [503, "cut", None, 500, "cut"]
    assert numbers(read(SOURCES[name](f"{web.url}/{name}"))) == NUMBERS
    assert not web.faults


def test_a_lasting_fault_is_an_error_not_an_end(web, read, read_until_error):
    web.faults = [503] * 100
    items, error = read_until_error(sources.jsonl(f"{web.url}/a.jsonl.gz?token=secret", retries=2))
    assert (items, error.key.file) == ([], f"{web.url}/a.jsonl.gz")
    assert "503" in error.message
    assert "secret" not in str(error)
    web.faults = []
    with pytest.raises(DefinitionError, match=r'b\.csv" does not exist'):
        read(sources.csv(f"{web.url}/b.csv"))


@pytest.fixture(scope="module")
def s3(s3_options):
    """The storage options of a server whose bucket `data` holds the files twice."""
    import s3fs

    filesystem = s3fs.S3FileSystem(**s3_options)
    filesystem.pipe({f"data/{folder}/{name}": data for name, data in FILES.items() for folder in "xy"})
    return s3_options


@pytest.mark.parametrize("name", FILES)
def test_s3_files_globs_and_folders(s3, read, name):
    source = SOURCES[name]
    assert numbers(read(source(f"s3://data/x/{name}", storage_options=s3))) == NUMBERS
    assert numbers(read(source(f"s3://data/*/{name}", storage_options=s3))) == NUMBERS * 2
    shuffled = read(source("s3://data/y", storage_options=s3), shuffle=True)
    assert sorted(numbers(shuffled)) == NUMBERS


def test_s3_whole_files_and_missing_ones(s3, read):
    source = sources.files("s3://data/x/*.csv", storage_options=s3)
    assert read(source) == [{"path": "s3://data/x/a.csv", "data": FILES["a.csv"]}]
    assert "secret" not in repr(source)
    for url, message in [("s3://data/b.csv", "does not exist"), ("s3://data/*.tsv", "no file matches")]:
        with pytest.raises(DefinitionError, match=message):
            read(sources.csv(url, storage_options=s3))


def test_whole_files_are_fetched_together_and_come_in_order(web, read, monkeypatch):
    together = threading.Barrier(len(FILES), timeout=20)

    def do_get(handler):
        together.wait()
        handler.answer(None)

    monkeypatch.setattr(Handler, "do_GET", do_get)
    items = read(sources.files([f"{web.url}/{name}" for name in FILES]))
    assert [item["data"] for item in items] == list(FILES.values())
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("pipectl")]


@pytest.mark.filterwarnings("ignore:.*set aside:pipeline.errors.PipelineWarning")
def test_whole_files_resume_around_one_that_fails(web, read, monkeypatch):
    monkeypatch.setattr(
        Handler, "do_GET", lambda handler: handler.answer(403 if "npz" in handler.path else None)
    )
    pipe = Pipeline(sources.files([f"{web.url}/{name}" for name in FILES] * 3, max_errors=3), shuffle=True)
    with pipe.open() as run:
        whole = [(item, run.position()) for item in run]
    assert [FILES[item["path"].rpartition("/")[2]] == item["data"] for item, _ in whole] == [True] * 9
    with pipe.open(position=whole[3][1]) as run:
        assert list(run) == [item for item, _ in whole[4:]]
