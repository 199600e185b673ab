"""One folder gives the same rows on a local disk, over HTTP and on S3, whatever the server's habits."""

import asyncio
import gzip
import io
import random
import socket
import tarfile
import threading
import urllib.parse

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.asyn import AsyncFileSystem

from pipeline import DataError, DefinitionError, Pipeline, StageError, sources
from pipeline.sources.filesystem import data_file, requests, web

FOLDERS = ["", "", "sub/", "sub/deep/", "[raw] é/", ".cache/", "_temporary/", "_noise_/", "day.jsonl/"]
STEMS = ["a", "a1", "a[1]", "b c+d%20#", "_x9", "._a", "-k", "Z", "10", "9", "{a,b}", "é"]
SUFFIXES = [".jsonl", ".jsonl", ".JSONL", ".jsonl.gz", ".md"]
PATTERNS = [
    *("", "sub", "sub/", "*.jsonl", "**/*.jsonl", "*/*.jsonl*", "s*", "sub/**", "[raw] é/*", "[raw] é/"),
    *("a[1].jsonl", "[aZ]*.jsonl", "._*", "{sub,_noise_}/*.jsonl", "{9..10}.jsonl", "{a,b}.jsonl", "none/*"),
]


@pytest.mark.parametrize("store", ["s3"], indirect=True)
@pytest.mark.parametrize("seed", range(3))
def test_a_random_folder_gives_the_same_rows_everywhere(store, site, save, read, tmp_path, seed):
    rng = random.Random(seed)
    site.etags, site.ranges, site.gzips = seed != 1, seed != 2, seed == 0
    names = {rng.choice(FOLDERS) + rng.choice(STEMS): rng.choice(SUFFIXES) for _ in range(30)}
    for number, (stem, suffix) in enumerate(names.items()):
        data = b"".join(b"[%d, %d]\n" % (number, row) for row in range(rng.randrange(4)))
        data = gzip.compress(data) if suffix.endswith(".gz") else data
        save(stem + suffix, data)
        store.put(stem + suffix, data)

    def outcome(path, options=None, **how):
        try:
            return read(sources.jsonl(path, storage_options=options), **how)
        except DefinitionError:
            return None

    found = 0
    for pattern in PATTERNS:
        how = {"shuffle": rng.random() < 0.3, "shard": rng.choice([None, (1, 2)])}
        local = outcome(f"{tmp_path}/{pattern}", **how)
        assert outcome(f"{site.url}/{urllib.parse.quote(pattern, '/*[]{},')}", **how) == local, pattern
        assert outcome(f"{store.url}/{pattern}", store.options, **how) == local, pattern
        found += bool(local)
    assert found > 7


def table_files():
    rows, files = (
        np.random.default_rng(0).integers(0, 2**40, 3000),
        {"parquet": io.BytesIO(), "numpy": io.BytesIO()},
    )
    pq.write_table(pa.table({"n": rows, "m": rows[::-1]}), files["parquet"], row_group_size=1000)
    np.savez(files["numpy"], n=rows, m=rows[::-1])
    text = b"".join(b'{"n": %d}\n' % n for n in rows)
    return rows.tolist(), {"jsonl": text, **{kind: file.getvalue() for kind, file in files.items()}}


@pytest.mark.parametrize(
    "habit",
    [{"gzips": True}, {"gzips": "always"}, {"ranges": False}, {"ranges": False, "lengths": False}],
    ids=str,
)
@pytest.mark.parametrize("kind", ["jsonl", "parquet", "numpy"])
def test_servers_that_compress_or_lack_ranges(site, save, read, monkeypatch, habit, kind):
    monkeypatch.setattr(data_file, "_STEP", 4096)
    vars(site).update(habit)
    numbers, files = table_files()
    save("a", files[kind])
    pipe = Pipeline(getattr(sources, kind)(f"{site.url}/a", shuffle_bytes=100_000))
    with pipe.open() as run:
        first, position = [next(run) for _ in range(2500)], run.position()
    with pipe.open(position=position) as run:
        assert [item["n"] for item in [*first, *run]] == numbers
    assert read(sources.files(f"{site.url}/a"))[0]["data"] == files[kind]


@pytest.mark.parametrize("store", ["s3"], indirect=True)
@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_an_object_stored_with_content_encoding(store, read, kind):
    numbers, files = table_files()
    store.put("a", gzip.compress(files[kind]), ContentEncoding="gzip")
    items = read(getattr(sources, kind)(f"{store.url}/a", storage_options=store.options))
    assert [item["n"] for item in items] == numbers


class Transcoding(AsyncFileSystem):
    """As Google's store: it lists the compressed size, and sends the whole object unpacked."""

    protocol, cachable, generation = "transcoding", False, "1"

    async def _info(self, path, **options):
        return {
            "name": path,
            "type": "file",
            "size": 5,
            "contentEncoding": "gzip",
            "md5Hash": self.generation,
        }

    async def _cat_file(self, path, start=None, end=None, **options):
        await asyncio.sleep(0)
        return b"one\ntwo\nthree\n"


def test_a_store_that_unpacks_objects_as_it_sends_them(read, monkeypatch):
    fsspec.register_implementation("transcoding", Transcoding, clobber=True)
    assert [item["text"] for item in read(sources.text("transcoding://a"))] == ["one", "two", "three"]
    with (
        pytest.raises(StageError, match="has changed"),
        Pipeline(sources.text("transcoding://a"), epochs=None).open() as run,
    ):
        for _ in run:
            monkeypatch.setattr(Transcoding, "generation", "2")


def test_members_of_one_archive_are_not_read_at_once(tmp_path, read):
    members = {f"{n:03}.bin": bytes([n]) * 100_000 for n in range(100)}
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    items = read(sources.files(f"tar://*.bin::{tmp_path}/a.tar"))
    assert [item["data"] for item in items] == list(members.values())


@pytest.fixture
def pauses(monkeypatch):
    """The seconds that retries would have waited."""
    asked = []
    monkeypatch.setattr(requests.Retries, "sleep", lambda self, seconds: asked.append(seconds))
    return asked


def answer_with(status, times, **headers):
    left = [None] * times

    def intercept(handler):
        if not left:
            return False
        left.pop()
        handler.send_response(status)
        for name, value in headers.items():
            handler.send_header(name.replace("_", "-"), value)
        handler.end_headers()
        return True

    return intercept


@pytest.mark.parametrize("path", ["a.txt", "*.txt"])
def test_retry_after_is_honoured(site, save, read, pauses, path):
    save("a.txt", "one\n")
    site.intercept = answer_with(429, 2, Retry_After="40")
    assert read(sources.text(f"{site.url}/{path}")) == [{"text": "one"}]
    assert pauses == [40, 40]


def test_a_refused_connection_is_tried_for_a_while(read, pauses):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(DefinitionError, match="cannot be opened: ConnectionRefused"):
            read(sources.text(f"http://127.0.0.1:{closed.getsockname()[1]}/{{a,b}}.txt"))
    assert 15 < sum(pauses) < 30


@pytest.fixture
def stalling(site, save):
    """Makes the server send the start of a file and then nothing. Gives an event that is set by then."""
    stalled, over = threading.Event(), threading.Event()
    save("a.txt", "one\ntwo\n")

    def intercept(handler):
        if handler.command == "GET":
            handler.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: 8\r\n\r\none")
            stalled.set()
            over.wait()
        return handler.command == "GET"

    site.intercept = intercept
    yield stalled
    over.set()


def test_a_stalled_read_times_out(site, stalling, read, monkeypatch):
    monkeypatch.setattr(web, "STALL_SECONDS", 0.5)
    with pytest.raises(DataError, match="Timeout"):
        read(sources.files(f"{site.url}/a.txt", retries=1))


def test_leaving_a_run_does_not_wait_for_a_stalled_server(site, stalling):
    with Pipeline(sources.files(f"{site.url}/a.txt")).open():
        assert stalling.wait(30)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("pipectl")]


def test_a_server_that_sends_only_short_ranges(site, save, read):
    def shorten(handler):
        if "Range" in handler.headers:
            first = int(handler.headers["Range"].removeprefix("bytes=").partition("-")[0])
            handler.headers.replace_header("Range", f"bytes={first}-{first + 99}")

    site.intercept = shorten
    save("a.jsonl", "".join(f"{n}\n" for n in range(1000)))
    assert read(sources.jsonl(f"{site.url}/a.jsonl")) == list(range(1000))
