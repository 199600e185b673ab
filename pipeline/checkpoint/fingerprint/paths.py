"""Finding and digesting the files that the strings in a function's arguments and variables name."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

_LONGEST_PATH = 1024
_READ_BYTES = 64 << 20
_STRETCHES = 64
_MODEL_ENTRIES = 100
_MODEL_FILES = (".safetensors", ".bin", ".pt", ".pth", ".onnx", ".gguf", ".model", "tokenizer.json")
_NAMES, _FOLDERS, _DEPTH = 1000, 16, 3


def possible_paths(texts: Iterable[str]) -> Iterator[str]:
    """Those of `texts` that could be paths, once each and with `~` expanded."""
    for text in dict.fromkeys(texts):
        if 0 < len(text) < _LONGEST_PATH and text.isprintable():
            yield os.path.expanduser(text)


def paths_in_folders(texts: Iterable[str]) -> list[str]:
    """The files that `texts` name, and what they name together, as in `ROOT / "data" / "vocab.json"`."""
    names = [path for path in itertools.islice(possible_paths(texts), _NAMES) if path.strip("./")]
    found = list(filter(os.path.isfile, names))
    folders = names
    for _ in range(_DEPTH):
        folders = list(itertools.islice(filter(os.path.isdir, folders), _FOLDERS))
        joined = (os.path.join(folder, name.lstrip("/")) for folder in folders for name in names)
        folders = list(filter(os.path.exists, joined))
        found += folders
    return found


def weights_in(folder: str) -> list[str]:
    """The files of a model in `folder`. Any others there are as likely to be a program's output."""
    try:
        with os.scandir(folder) as entries:
            paths = [entry.path for entry in itertools.islice(entries, _MODEL_ENTRIES + 1)]
    except (OSError, ValueError):
        return []
    return [path for path in paths if path.endswith(_MODEL_FILES)] if len(paths) <= _MODEL_ENTRIES else []


def files_being_written() -> set[str]:
    """The real paths of the files that this process has open for writing alone, as it has a log, on Linux."""
    paths = set()
    for link in Path("/proc/self/fd").glob("*"):
        with contextlib.suppress(OSError):
            if not link.lstat().st_mode & stat.S_IRUSR:
                paths.add(os.readlink(link))
    return paths


def file_stamp(path: str) -> tuple[int, ...] | None:
    """A regular file's size and times, which change whenever it is written. `None` if `path` is not one."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    is_file = stat.S_ISREG(status.st_mode)
    return (status.st_size, status.st_mtime_ns, status.st_ctime_ns) if is_file else None


def file_digest(path: str) -> bytes | None:
    """A digest that a copy shares: of all of a file up to 64 MiB, else of that much, evenly spaced."""
    try:
        with open(path, "rb", buffering=0) as file:
            size, stretch = os.fstat(file.fileno()).st_size, _READ_BYTES // _STRETCHES
            digest = hashlib.sha256(str(size).encode())
            for start in range(0, size, max(stretch, size // _STRETCHES)):
                digest.update(os.pread(file.fileno(), stretch, start))
    except OSError:
        return None
    return digest.digest()[:8]
