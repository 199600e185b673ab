"""Names a source's files so that each keeps its name when the data moves, or its path covers more or less."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Sequence

from pipeline.sources.filesystem.data_file import DataFile, without_secrets
from pipeline.sources.filesystem.versions import kept_by_a_rename
from pipeline.sources.incremental.history import FileHistory


def name_files(files: Sequence[DataFile], locations: Sequence[str], history: FileHistory) -> list[str]:
    """Return the name of each file in `history`, whose root and names are first brought up to date."""
    if not files:
        return []
    paths = [file.name if file.filesystem else os.path.normpath(file.path) for file in files]
    root = _follow_root(_root_of(paths, locations, files[0]), paths, history)
    names = [path[len(root) :] for path in paths]
    _follow_renames(dict(zip(names, files, strict=True)), history)
    return names


def _root_of(paths: Sequence[str], locations: Sequence[str], sample: DataFile) -> str:
    """The deepest folder that holds all the locations, whichever of their files exist today."""
    starts = []
    for location in locations:
        if sample.filesystem and "://" in location:
            location = without_secrets(
                sample.filesystem.unstrip_protocol(sample.filesystem._strip_protocol(location))
            )
        else:
            location = os.path.abspath(os.path.expanduser(location))
        start, *pattern = re.split(r"[*?[{]", location, maxsplit=1)
        starts.append(start if pattern else f"{start.rstrip('/')}/")
    common = os.path.commonprefix([*starts, *paths])  # noqa: RUF071 - cut back to a folder, and URLs too
    return common[: common.rfind("/") + 1]


def _follow_root(root: str, paths: Sequence[str], history: FileHistory) -> str:
    """Return the folder that names are relative to: `root`, unless the earlier root lies above it."""
    earlier, history.root = history.root, _digest(root)
    if earlier in (b"", history.root):
        return root
    folders = {path[: path.rfind("/") + 1] for path in paths}
    above = {"", *(folder[: slash.end()] for folder in folders for slash in re.finditer("/", folder))}
    old = next((folder for folder in above if _digest(folder) == earlier), None)

    def knows_some(folder: str) -> bool:
        return any(path.startswith(folder) and path[len(folder) :] in history.files for path in paths)

    if old is None or (knows_some(root) and not knows_some(old)):
        return root  # The data has moved.
    if root.startswith(old):
        history.root = earlier
        return old
    history.files = {old[len(root) :] + name: known for name, known in history.files.items()}
    return root


def _follow_renames(found: dict[str, DataFile], history: FileHistory) -> None:
    """Give a known local file its new name, if it has only been renamed."""
    gone = {
        (known.size, kept_by_a_rename(known.version)): name
        for name, known in history.files.items()
        if name not in found and isinstance(known.version, bytes)
    }
    for name, file in found.items() if gone else ():
        if name not in history.files and isinstance(file.version, bytes):
            old = gone.pop((file.size, kept_by_a_rename(file.version)), None)
            # A deleted file's inode is used again, and an archive may give all its files one time.
            if old is not None and history.files[old].change_in(file, file.retries.check) is None:
                history.files[name] = history.files.pop(old)


def _digest(folder: str) -> bytes:
    # The folder may have come from the environment, so it is not stored.
    return hashlib.blake2b(os.fsencode(folder), digest_size=8).digest()
