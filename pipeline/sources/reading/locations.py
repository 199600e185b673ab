"""From the paths, globs, folders and URLs that a user gives, to a list of files."""

from __future__ import annotations

import contextlib
import difflib
import glob
import hashlib
import itertools
import os
import re
import stat
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from pipeline.definition.context import Context
from pipeline.errors import describe_exception
from pipeline.sources.reading.ahead import REQUESTS, ahead
from pipeline.sources.reading.compression import COMPRESSION_SUFFIXES
from pipeline.sources.reading.pipes import Pipe
from pipeline.sources.reading.retries import retrying
from pipeline.sources.reading.streams import DataFile, without_secrets

T = TypeVar("T")

_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.:_-]+://")
_BRACES = re.compile(r"\{(\d+)\.\.(\d+)\}")
_NAMED_FILES = 64
_SAMPLED_FILES, _STRETCHES, _SAMPLED_BYTES = 8, 8, 2 << 20


class NotFound(Exception):
    """A location holds no data. The message says why."""


def suffix_of(name: str) -> str:
    """A file's suffix in lower case, not counting that of its compression."""
    stem, suffix = os.path.splitext(name.lower())
    return os.path.splitext(stem)[1] if suffix in COMPRESSION_SUFFIXES else suffix


def find_files(
    locations: Sequence[str],
    suffixes: Sequence[str],
    storage_options: Mapping[str, Any],
    retries: int,
    context: Context,
) -> list[DataFile]:
    """The files at each location in turn, sorted by name within it. Raises `NotFound` if one has none.

    A folder gives the files below it that have one of `suffixes`, or all of them if that is empty.
    """
    if not locations:
        raise NotFound("the list of files is empty")

    def find(location: str) -> list[DataFile]:
        context.check()
        try:
            if location == "-" or _is_pipe(location):
                if len(locations) > 1:
                    raise NotFound(f'"{location}" can be read only once, so it cannot be one of a list')
                descriptor = os.dup(0) if location == "-" else os.open(location, os.O_RDONLY | os.O_NONBLOCK)
                name = "standard input" if location == "-" else location
                return [DataFile(name, location, None, pipe=Pipe(descriptor, context))]
            if _URL.match(location):
                found = _remote(location, suffixes, storage_options, retries, context)
            else:
                found = _local(os.path.expanduser(location), suffixes, retries, context.check)
        except NotFound:
            raise
        except Exception as error:
            cause = without_secrets(describe_exception(error.__cause__ or error))
            raise NotFound(f'"{without_secrets(location)}" cannot be opened: {cause}') from None
        return sorted(found, key=lambda file: file.path)

    expanded = list(itertools.chain.from_iterable(map(_expand, locations)))
    # The first is found alone, so that the others share its connection to the file system.
    found = [find(expanded[0]), *_each(find, expanded[1:], all(map(_URL.match, expanded)), context)]
    return list(itertools.chain.from_iterable(found))


def _each(request: Callable[[str], T], names: Sequence[str], slow: bool, context: Context) -> list[T]:
    if not slow or len(names) < 2:
        return list(map(request, names))
    with contextlib.closing(ahead(context, request, names)) as outcomes:
        return [outcome.result() for outcome in outcomes]


def describe_files(files: Sequence[DataFile]) -> dict[str, Any]:
    """The files' names, sizes and a sample, in a form that stays the same when their folder is moved."""
    # The name of a local file depends on the working directory, but its path does not.
    paths = [file.name if file.filesystem else file.path for file in files]
    root = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071 - cut back to a folder, and URLs too
    facts: dict[str, Any] = {"number of files": len(files)}
    digest, separator = hashlib.blake2b(digest_size=8), ""
    for path, file in zip(paths, files, strict=True):
        if len(files) <= _NAMED_FILES:
            facts[f"size of {path[root:]}"] = file.size
        digest.update(f"{separator}{path[root:]}\0{file.size}".encode(errors="surrogateescape"))
        separator = "\0"
    return facts | {"digest of the files' names and sizes": digest.hexdigest(), "#sample": _sample(files)}


def _sample(files: Sequence[DataFile]) -> str:
    """A checksum of a few local files: all of small ones, and evenly spaced stretches of others."""
    chosen = files[:: -(-len(files) // _SAMPLED_FILES)]
    checksum, stretch = 0, _SAMPLED_BYTES // len(chosen) // _STRETCHES
    for file in chosen:
        if file.filesystem is None and file.pipe is None and file.size:
            # Reading meets the same fault, and says more of it.
            with contextlib.suppress(OSError), open(file.path, "rb", buffering=0) as stored:
                for start in range(0, file.size, max(stretch, file.size // _STRETCHES)):
                    checksum = zlib.crc32(os.pread(stored.fileno(), stretch, start), checksum)
    return f"{checksum:08x}"


def _expand(location: str) -> Iterator[str]:
    match = _BRACES.search(location)
    if match is None or os.path.exists(location):
        yield location
        return
    first, last = sorted(match.groups(), key=int)
    for number in range(int(first), int(last) + 1):
        yield from _expand(f"{location[: match.start()]}{number:0{len(first)}}{location[match.end() :]}")


def _is_pipe(path: str) -> bool:
    return os.path.exists(path) and stat.S_IFMT(os.stat(path).st_mode) in (stat.S_IFIFO, stat.S_IFCHR)


def _is_hidden(name: str, suffixes: Sequence[str]) -> bool:
    # Table writers keep their bookkeeping under names such as _SUCCESS, but cameras name photos _DSC0001.
    if name.startswith("_") and suffixes:
        return "=" not in name
    return name.startswith(".") or name in ("__MACOSX", "Thumbs.db", "desktop.ini")


def _wanted(name: str, suffixes: Sequence[str]) -> bool:
    # Sharded files are often named train.tfrecord-00000-of-00016.
    return not suffixes or re.sub(r"-\d+-of-\d+$", "", suffix_of(name)) in suffixes


def _is_entered(folder: str, suffixes: Sequence[str], among_files: bool) -> bool:
    """Whether a folder that a glob matches stands for the files in it, as Spark's `day.parquet` does."""
    return not among_files or suffix_of(folder) in suffixes


def _empty_folder(location: str, suffixes: Sequence[str]) -> NotFound:
    kind = (
        f"{' or '.join(suffixes)} files; to read files with other names, give a glob" if suffixes else "files"
    )
    return NotFound(f'the folder "{location}" holds no {kind}')


def _local(location: str, suffixes: Sequence[str], retries: int, check: Callable[[], None]) -> list[DataFile]:
    here = os.getcwd()

    def file(path: str, size: int) -> DataFile:
        return DataFile(path.removeprefix(here + os.sep), os.path.join(here, path), size, retries)

    def below(folder: str, above: tuple[str, ...] = ()) -> Iterator[DataFile]:
        check()
        real = os.path.realpath(folder)
        if real in above:
            return
        folders = []
        # An entry keeps its file's whole status, which is several times the size of a `DataFile`.
        with os.scandir(folder) as entries:
            for entry in entries:
                if _is_hidden(entry.name, suffixes):
                    continue
                if entry.is_dir():
                    folders.append(entry.path)
                elif _wanted(entry.name, suffixes):
                    yield file(entry.path, entry.stat().st_size)
        for path in folders:
            yield from below(path, (*above, real))

    if os.path.isdir(location):
        if files := list(below(location)):
            return files
        raise _empty_folder(location, suffixes)
    if os.path.exists(location):
        return [file(location, os.stat(location).st_size)]
    if not glob.has_magic(location):
        folder, name = os.path.split(location)
        names = os.listdir(folder or ".") if os.path.isdir(folder or ".") else []
        near = difflib.get_close_matches(name, names[:10_000], n=1, cutoff=0.8)
        raise NotFound(
            f'the file "{location}" does not exist' + (f'; did you mean "{near[0]}"?' if near else "")
        )
    # A pattern with several ** can reach a file by several ways.
    matches = dict.fromkeys(glob.iglob(_any_case(location), recursive=True))
    files = [
        file(path, status.st_size)
        for path in matches
        if stat.S_ISREG((status := os.stat(path)).st_mode) and os.path.basename(path) != "_SUCCESS"
    ]
    if folders := [
        path for path in matches if _is_entered(path, suffixes, bool(files)) and os.path.isdir(path)
    ]:
        files = list({found.path: found for found in itertools.chain(files, *map(below, folders))}.values())
    if not files:
        raise NotFound(f'no file matches "{location}"')
    return files


def _any_case(pattern: str) -> str:
    """`pattern`, with its suffix matching in either case."""

    def either(suffix: re.Match[str]) -> str:
        return "".join(f"[{c.lower()}{c.upper()}]" if c.isalpha() else c for c in suffix[0])

    return re.sub(r"(\.[a-zA-Z0-9]+)+$", either, pattern)


def _remote(
    url: str, suffixes: Sequence[str], options: Mapping[str, Any], retries: int, context: Context
) -> list[DataFile]:
    import fsspec

    if url.startswith(("s3://", "s3a://")):
        # The client would otherwise keep to ten connections.
        pool = {"max_pool_connections": 4 * REQUESTS, **(options.get("config_kwargs") or {})}
        options = {**options, "config_kwargs": pool}
    try:
        filesystem, path = fsspec.core.url_to_fs(url, **options)
    except ImportError as error:
        raise NotFound(f'"{without_secrets(url)}" needs a package that is not installed: {error}') from None
    filesystem.invalidate_cache()
    web = url.startswith(("http://", "https://"))

    def below(folder: str) -> dict[str, Any]:
        return {
            name: details
            for name, details in filesystem.find(folder, detail=True).items()
            if _wanted(name, suffixes)
            and not any(_is_hidden(step, suffixes) for step in name[len(folder) :].split("/"))
        }

    def listing() -> dict[str, Any]:
        if "*" in path.partition("?")[0] if web else glob.has_magic(path):
            matches = dict(filesystem.glob(path if web else _any_case(path), detail=True))
            folders = [name for name, details in matches.items() if details["type"] == "directory"]
            among_files = len(folders) < len(matches)
            for folder in folders:
                if _is_entered(folder, suffixes, among_files):
                    matches |= below(folder)
            return matches
        details = {"type": "directory"} if web and path.endswith("/") else filesystem.info(path)
        if details["type"] != "directory":
            return {path: details}
        if not (inside := below(path)):
            raise FileNotFoundError from _empty_folder(without_secrets(url), suffixes)
        return inside

    def file(name: str) -> DataFile:
        details = retrying(lambda: filesystem.info(name), retries) if web and name != path else found[name]
        return DataFile(
            without_secrets(filesystem.unstrip_protocol(name)), name, details.get("size"), retries, filesystem
        )

    try:
        found = retrying(listing, retries)
    except FileNotFoundError as error:
        if isinstance(error.__cause__, NotFound):
            raise error.__cause__ from None
        if web and getattr(error.__cause__, "status", None) != 404:
            raise
        raise NotFound(f'the file "{without_secrets(url)}" does not exist') from None
    names = [
        name
        for name, details in found.items()
        if details["type"] != "directory" and not name.endswith(("/", "/_SUCCESS"))
    ]
    if not names:
        raise NotFound(f'no file matches "{without_secrets(url)}"')
    return _each(file, names, web, context)
