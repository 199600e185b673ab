"""Reading files over HTTP, through fsspec's session.

fsspec's own files do not show a response's headers, which say whether it is the range that was asked for, in
which encoding, and of which version.
"""

from __future__ import annotations

import asyncio
import contextlib
import re
import tempfile
import zlib
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from typing import IO, Any, NamedTuple

from pipeline.sources.filesystem.data_file import DataFile
from pipeline.sources.filesystem.remote import BufferedConnection, wait_for
from pipeline.sources.filesystem.requests import Retries, is_lasting
from pipeline.sources.filesystem.versions import FileChanged, check_remote, check_size, remote_version

STALL_SECONDS = 15
_OVERLAP = 1024


class Resource(NamedTuple):
    """What a server says of a URL. `fresh` means that it was written within the last second."""

    size: int | None
    version: str | None
    is_folder: bool
    fresh: bool


def with_timeouts(options: Mapping[str, Any]) -> dict[str, Any]:
    """Storage options under which a silent server is given up, and a long download is not."""
    import aiohttp

    timeout = aiohttp.ClientTimeout(total=None, sock_connect=STALL_SECONDS, sock_read=STALL_SECONDS)
    return {**options, "client_kwargs": {"timeout": timeout, **(options.get("client_kwargs") or {})}}


async def _send(filesystem: Any, method: str, url: str, headers: Mapping[str, str]) -> Any:
    options = {"allow_redirects": True, **filesystem.kwargs}
    options["headers"] = {**(options.get("headers") or {}), "Accept-Encoding": "identity", **headers}
    if _is_named_gzip(url):
        options["auto_decompress"] = False
    session = await filesystem.set_session()
    response = await session.request(method, filesystem.encode_url(url), **options)
    if response.status == 404:
        response.close()
        raise FileNotFoundError(url)
    if response.status != 416:
        response.raise_for_status()
    return response


def _is_named_gzip(url: str) -> bool:
    """Servers label such files with `Content-Encoding`, though the compressed bytes are the file itself."""
    return url.partition("?")[0].lower().endswith((".gz", ".tgz"))


def _is_encoded(response: Any) -> bool:
    return response.headers.get("Content-Encoding", "") not in ("", "identity")


def _version(response: Any) -> str | None:
    return remote_version({key: response.headers.get(key) for key in ("ETag", "Last-Modified")})


async def _describe(filesystem: Any, method: str, url: str) -> Resource:
    async with await _send(filesystem, method, url, {}) as response:
        headers, fresh = response.headers, False
        with contextlib.suppress(KeyError, ValueError, TypeError):
            age = parsedate_to_datetime(headers["Date"]) - parsedate_to_datetime(headers["Last-Modified"])
            fresh = 0 <= age.total_seconds() < 1
        size = None if _is_encoded(response) else response.content_length
        is_folder = response.url.path.endswith("/") and response.content_type == "text/html"
        return Resource(size, _version(response), is_folder, fresh)


def describe(filesystem: Any, url: str, retries: Retries) -> Resource:
    try:
        found = wait_for(_describe(filesystem, "HEAD", url), filesystem, retries)
        if found.size or found.is_folder:
            return found
    except Exception as error:
        # Signed URLs and small servers answer only GET.
        if not is_lasting(error) and getattr(error, "status", None) not in (500, 501):
            raise
    return wait_for(_describe(filesystem, "GET", url), filesystem, retries)


def describe_settled(filesystem: Any, url: str, retries: Retries) -> Resource:
    """As `describe`, with a version that any later write will change: most count whole seconds."""
    found = describe(filesystem, url, retries)
    if found.fresh and not found.is_folder:
        retries.sleep(1)
        found = describe(filesystem, url, retries)
    # A server that always gives the present as the time says nothing by it.
    timeless = found.fresh and str(found.version).startswith("Last-Modified")
    return found._replace(version=None) if timeless else found


class WebConnection(BufferedConnection):
    """Reads blocks at multiples of `step`: as ranges, or from a server without those, by reading on.

    Once such a server's file has been read backwards, it is kept in a temporary file as it arrives.
    """

    def __init__(self, file: DataFile, step: int) -> None:
        super().__init__(file, step)
        self._response: Any = None
        self._ranges = file.size is not None
        self._next = 0
        self._stop = 0
        self._copy: IO[bytes] | None = None

    def fetch(self, at: int, size: int) -> tuple[int, bytes]:
        start = at - at % self.step
        if self._copy is not None and start < self._next:
            self._copy.seek(start)
            return start, self._copy.read(self.step)
        if self._response is None or start < self._next or (self._ranges and start != self._next):
            backwards = self._response is not None and not self._ranges and self._next > 2 * self.step
            self._request(start, at + size)
            self._copy = tempfile.TemporaryFile() if backwards else None  # noqa: SIM115
        while True:
            first, block = self._next, self._next_block()
            if first == start or len(block) < self.step:
                return first, block

    def _request(self, start: int, stop: int) -> None:
        self.close()
        file, headers = self.file, {}
        seen = file.version if isinstance(file.version, dict) else {}
        overlap = _OVERLAP if start - self.step in seen else 0
        if self._ranges:
            self._stop = min(stop + -stop % self.step, file.size or 0)
            headers["Range"] = f"bytes={start - overlap}-{self._stop - 1}"
        response = self._response = self._await(_send(file.filesystem, "GET", file.path, headers))
        if response.status == 416:
            raise FileChanged.of(file.name, "has become shorter")
        check_remote(file.name, file.version, _version(response))
        given = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+|\*)", response.headers.get("Content-Range", ""))
        if not self._ranges or (response.status != 206 and not given):
            self._ranges, self._next = False, 0
            check_size(file.name, file.size, None if _is_encoded(response) else response.content_length)
        elif _is_encoded(response) or (
            given
            and (int(given[1]) != start - overlap or int(given[2]) + 1 < min(self._stop, start + self.step))
        ):
            # A range of the compressed form is of no use, nor is another range, or less than a block.
            self._ranges = False
            self._request(start, stop)
        else:
            check_size(file.name, file.size, int(given[3]) if given and given[3] != "*" else None)
            self._next = start
            if given and (sent := int(given[2]) + 1) < self._stop:
                self._stop = sent - sent % self.step
            if overlap and zlib.crc32(self._receive(overlap, exact=True)) != seen[start - self.step][1]:
                raise FileChanged.of(file.name, "has changed")

    def _next_block(self) -> bytes:
        file, first = self.file, self._next
        wanted = self.step if file.size is None else min(self.step, file.size - first)
        block = self._receive(wanted, exact=file.size is not None)
        if isinstance(file.version, dict):
            checksums = zlib.crc32(block), zlib.crc32(block[-_OVERLAP:])
            if file.version.setdefault(first, checksums) != checksums:
                raise FileChanged.of(file.name, "has changed")
        self._next += len(block)
        if self._copy is not None:
            self._copy.seek(first)
            self._copy.write(block)
        if self._ranges and self._next >= self._stop:
            self.close()
        elif not self._ranges and first and (len(block) < self.step or self._next == file.size):
            # The server may have been sending a file that was rewritten under it.
            self.verify()
        return block

    def _receive(self, size: int, exact: bool) -> bytes:
        try:
            return bytes(self._await(self._response.content.readexactly(size)))
        except asyncio.IncompleteReadError as error:
            if exact:
                raise OSError("the server's answer ends too soon") from None
            return error.partial

    def _await(self, request: Any) -> Any:
        return wait_for(request, self.file.filesystem, self.file.retries)

    def verify(self) -> None:
        found = describe(self.file.filesystem, self.file.path, self.file.retries)
        check_size(self.file.name, self.file.size, found.size)
        check_remote(self.file.name, self.file.version, found.version)

    def close(self) -> None:
        response, self._response = self._response, None
        if response is not None:
            self.file.filesystem.loop.call_soon_threadsafe(response.close)
        copy, self._copy = self._copy, None
        if copy is not None:
            copy.close()
