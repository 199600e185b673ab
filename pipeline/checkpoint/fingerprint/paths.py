"""This module finds and digests the files named by strings in a function's arguments and variables."""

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
    """Yield the strings in `texts` that could be paths, once each and with `~` expanded."""
    for text in dict.fromkeys(texts):
        if 0 < len(text) < _LONGEST_PATH and text.isprintable():
            yield os.path.expanduser(text)


def paths_in_folders(texts: Iterable[str]) -> list[str]:
    """Return the paths that `texts` name, alone or joined together as in `ROOT / "data" / "vocab.json"`."""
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
    """Return a model's weight and tokenizer files in `folder`. Others may be a program's output."""
    try:
        with os.scandir(folder) as entries:
            paths = [entry.path for entry in itertools.islice(entries, _MODEL_ENTRIES + 1)]
    except (OSError, ValueError):
        return []
    return [path for path in paths if path.endswith(_MODEL_FILES)] if len(paths) <= _MODEL_ENTRIES else []


def files_being_written() -> set[str]:
    """Return the real paths of the files that this process has open write-only, such as logs. Linux only."""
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
    """Return a digest of a file's contents, or `None` if it cannot be read.

    A file of over 64 MiB is sampled: that much of it is read, at evenly spaced places.
    """
    try:
        with open(path, "rb", buffering=0) as file:
            size, stretch = os.fstat(file.fileno()).st_size, _READ_BYTES // _STRETCHES
            digest = hashlib.sha256(str(size).encode())
            for start in range(0, size, max(stretch, size // _STRETCHES)):
                digest.update(os.pread(file.fileno(), stretch, start))
    except OSError:
        return None
    return digest.digest()[:8]
