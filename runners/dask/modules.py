"""Sends a program's own modules to Dask workers, which may not share its disk."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from importlib.machinery import SOURCE_SUFFIXES, FileFinder, SourceFileLoader
from pathlib import Path
from typing import ClassVar, NamedTuple

from runners.process.main import ModulesByLocation
from runners.process.pickling import Location, module_locations
from runners.process.remote_errors import COPIES_PREFIX

_NEIGHBOURS_BYTES = 16 << 20
_PROCESS = os.urandom(8)


class Modules(NamedTuple):
    """Source `files` by path, the `locations` of those imported so far, and the module `path` to them."""

    files: dict[str, bytes]
    locations: dict[str, Location]
    path: list[str]
    process: bytes


def own_modules(libraries: Sequence[str]) -> Modules:
    """Collect the source of imported modules that are not installed, and of files beside them or the script.

    The packages named in `libraries` count as installed, wherever they are.
    """
    theirs = tuple(os.path.join(folder, "") for name in libraries for folder in sys.modules[name].__path__)

    def ours(path: str) -> bool:
        return not (path.startswith(theirs) or "/site-packages/" in path or "/dist-packages/" in path)

    found = {name: place for name, place in module_locations([]).items() if ours(place[0] or "")}
    loaded = [os.path.abspath(file) for file, _ in found.values() if file]
    script = getattr(sys.modules["__main__"], "__file__", None)
    home = os.path.dirname(os.path.realpath(script)) if script else os.getcwd()
    path = [os.path.abspath(entry) for entry in sys.path]
    folders = dict.fromkeys([*map(os.path.dirname, loaded), *[home] * (home in path)])
    files: dict[str, bytes] = {}
    room = _NEIGHBOURS_BYTES
    for file in loaded:
        with contextlib.suppress(OSError):
            files[file] = Path(file).read_bytes()
    for file in (file for folder in folders for file in _sources(folder)):
        with contextlib.suppress(OSError):
            if file not in files and ours(file) and (size := os.path.getsize(file)) <= room:
                files[file], room = Path(file).read_bytes(), room - size
    # A module below a library's name is found by that library's own importer.
    locations = {name: place for name, place in found.items() if name.partition(".")[0] not in libraries}
    used = [entry for entry in path if any(file.startswith(entry + os.sep) for file in files)]
    return Modules(files, locations, used, _PROCESS)


def _sources(folder: str) -> Iterator[str]:
    with contextlib.suppress(OSError):
        for entry in list(os.scandir(folder)):
            if entry.name.endswith(".py"):
                yield entry.path
            elif entry.is_dir(follow_symlinks=False) and os.path.isfile(f"{entry.path}/__init__.py"):
                yield from _sources(entry.path)


class Mount:
    """Makes `modules` importable here until `close`, and then forgets them, so a later edit takes effect.

    Files that this machine has too are used in place, with whatever data lies beside them. One thread at a
    time may make or close a mount.
    """

    _open: ClassVar[list[Mount]] = []

    def __init__(self, modules: Modules) -> None:
        self.in_driver = modules.process == _PROCESS
        if self.in_driver:
            modules = Modules({}, {}, [], _PROCESS)
        self._root = ""
        if not all(_holds(file, source) for file, source in modules.files.items()):
            self._root = tempfile.mkdtemp(prefix=COPIES_PREFIX)
            for file, source in modules.files.items():
                (copy := Path(self._root + file)).parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(source)
        root = self._root
        self._files = {root + file for file in modules.files}
        self._folders = {*map(os.path.dirname, modules.files)}
        self._path = [root + entry for entry in modules.path]
        self._finder = ModulesByLocation(
            {
                name: (file and root + file, folders and [*(root + each for each in folders), *folders])
                for name, (file, folders) in modules.locations.items()
            }
        )
        for other in self._open:
            other._forget()
        self._earlier = set(sys.modules)
        sys.path[:0] = self._path
        sys.meta_path.insert(0, self._finder)
        self._open.append(self)
        self._redirect()

    def close(self) -> None:
        self._open.remove(self)
        self._forget()
        sys.meta_path.remove(self._finder)
        for entry in self._path:
            with contextlib.suppress(ValueError):
                sys.path.remove(entry)
        for folder in self._folders:
            sys.path_importer_cache.pop(folder, None)
            sys.path_importer_cache.pop(self._root + folder, None)
        if self._root:
            shutil.rmtree(self._root, ignore_errors=True)
        for other in self._open:
            other._redirect()

    def _redirect(self) -> None:
        """Make imports from the original folders find the copies instead."""
        for folder in self._folders:
            sys.path_importer_cache.pop(folder, None)
            if self._root:
                finder = FileFinder(self._root + folder, (SourceFileLoader, SOURCE_SUFFIXES))
                sys.path_importer_cache[folder] = finder

    def _forget(self) -> None:
        for name in sorted(sys.modules.copy().keys() - self._earlier, reverse=True):
            spec = getattr(sys.modules.get(name), "__dict__", {}).get("__spec__")
            fileless = spec and spec.origin is None and name in self._finder.locations
            if fileless or (spec and spec.origin in self._files):
                del sys.modules[name]
                parent, _, child = name.rpartition(".")
                getattr(sys.modules.get(parent), "__dict__", {}).pop(child, None)


def _holds(file: str, source: bytes) -> bool:
    try:
        return Path(file).read_bytes() == source
    except OSError:
        return False
