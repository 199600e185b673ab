import functools
import gzip
import hashlib
import http.server
import os
import re
import threading
import types
import uuid

import pytest

from pipeline import DataError, Pipeline
from pipeline.sources.filesystem import requests


@pytest.fixture
def read():
    """All the items of a source, or with `batch`, its batches."""

    def read(source, batch=None, **options):
        pipe = Pipeline(source, **options)
        with (pipe.batch(batch) if batch else pipe).open() as run:
            return list(run)

    return read


@pytest.fixture
def read_until_error():
    """The items that a source gives before it fails, and its error."""

    def read(source, **options):
        items = []
        with pytest.raises(DataError) as caught, Pipeline(source, **options).open() as run:
            items.extend(run)
        return items, caught.value

    return read


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


class FolderHandler(http.server.SimpleHTTPRequestHandler):
    """Serves a folder. The server's attributes choose among the habits of real ones."""

    def do_GET(self):
        server, path = self.server, self.translate_path(self.path)
        if server.intercept(self):
            return
        if not os.path.isfile(path):
            getattr(super(), f"do_{self.command}")()
            return
        with open(path, "rb") as file:
            data = file.read()
        headers = {"ETag": f'"{hashlib.sha256(data).hexdigest()}"'} if server.etags else {}
        if server.gzips == "always" or (server.gzips and "gzip" in self.headers.get("Accept-Encoding", "")):
            data, headers["Content-Encoding"] = gzip.compress(data, 1, mtime=0), "gzip"
        wanted = server.ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if wanted:
            first, last = int(wanted[1]), min(int(wanted[2]), len(data) - 1)
            data, headers["Content-Range"] = data[first : last + 1], f"bytes {first}-{last}/{len(data)}"
        self.send_response((206 if data else 416) if wanted else 200)
        for name, value in (headers | ({"Content-Length": len(data)} if server.lengths else {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def site(tmp_path, monkeypatch):
    """An HTTP server of `tmp_path`. `intercept(handler)` may answer a request itself, and return true."""
    monkeypatch.setattr(requests, "_FIRST_PAUSE", 0.001)
    handler = functools.partial(FolderHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        vars(server).update(etags=True, ranges=True, lengths=True, gzips=False, intercept=lambda _: False)
        server.url, server.handle_error = f"http://127.0.0.1:{server.server_port}", lambda *_: None
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.fixture(scope="module")
def s3_options():
    """The storage options of an S3-compatible server that has the bucket `data`."""
    import s3fs
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    options = {
        "endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "key": "test",
        "secret": "test",
        "client_kwargs": {"region_name": "eu-west-1"},
    }
    filesystem = s3fs.S3FileSystem(**options)
    filesystem.mkdir("data")
    yield options
    filesystem.rm("data", recursive=True)
    server.stop()


@pytest.fixture
def store(request, tmp_path, save):
    """A folder on the kind of store that the test names: its `url`, its `options`, and `put(name, data)`."""
    import fsspec

    kind, options = request.param, None
    if kind == "local":
        return types.SimpleNamespace(url=str(tmp_path), options=None, put=save)
    if kind.startswith("http"):
        site = request.getfixturevalue("site")
        site.etags, site.ranges = "without etags" not in kind, "without ranges" not in kind
        return types.SimpleNamespace(url=site.url, options=None, put=save)
    if kind == "s3":
        options = request.getfixturevalue("s3_options")
    # It is another instance than the reader's, as another program's would be.
    filesystem = fsspec.filesystem(kind, skip_instance_cache=True, **options or {})
    url = f"{kind}://data/{uuid.uuid4().hex}"
    return types.SimpleNamespace(
        url=url,
        options=options,
        put=lambda name, data, **how: filesystem.pipe_file(f"{url}/{name}", data, **how),
    )
