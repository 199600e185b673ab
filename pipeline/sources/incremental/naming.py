"""Names a source's files so that each keeps its name when the data moves, or its path covers more or less."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Mapping, Sequence

from pipeline.errors import ChangedError
from pipeline.sources.filesystem.data_file import DataFile, without_secrets
from pipeline.sources.filesystem.versions import kept_by_a_rename
from pipeline.sources.incremental.history import FileHistory, KnownFile


def name_files(files: Sequence[DataFile], locations: Sequence[str], history: FileHistory) -> list[str]:
    """Return the name of each file in `history`, whose root and names are first brought up to date."""
    if not files:
        return []
    paths = [file.name if file.filesystem else os.path.normpath(file.path) for file in files]
    root, has_moved = _follow_root(_root_of(paths, locations, files[0]), paths, history)
    names = [path[len(root) :] for path in paths]
    found = dict(zip(names, files, strict=True))
    if has_moved:
        _refuse_other_data(found, history)
    _follow_renames(found, history)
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


def _follow_root(root: str, paths: Sequence[str], history: FileHistory) -> tuple[str, bool]:
    """Return the folder that names are relative to, and whether the data is taken to have moved there.

    It is `root`, unless the earlier root lies above that.
    """
    earlier, history.root = history.root, _digest(root)
    if earlier in (b"", history.root):
        return root, False
    folders = {path[: path.rfind("/") + 1] for path in paths}
    above = {"", *(folder[: slash.end()] for folder in folders for slash in re.finditer("/", folder))}
    old = next((folder for folder in above if _digest(folder) == earlier), None)

    def knows_some(folder: str) -> bool:
        return any(path.startswith(folder) and path[len(folder) :] in history.files for path in paths)

    if old is None or (knows_some(root) and not knows_some(old)):
        return root, True
    if root.startswith(old):
        history.root = earlier
        return old, False
    history.files = {old[len(root) :] + name: known for name, known in history.files.items()}
    return root, False


def _refuse_other_data(found: Mapping[str, DataFile], history: FileHistory) -> None:
    """Raise `ChangedError` if a new folder has files with known names, and none of them has been read."""
    namesakes = [(history.files[name], file) for name, file in found.items() if name in history.files]
    if namesakes and all(
        (known.size != file.size or known.digest) and known.change_in(file, file.retries.check)
        for known, file in namesakes
    ):
        raise ChangedError(
            f'path now names another folder, in which "{namesakes[0][1].name}" has the name of a file that '
            "was read, but other contents. If it is new data, give a path that covers both folders, such as "
            "their parent. If the data has moved, put the old file back"
        )


def _follow_renames(found: Mapping[str, DataFile], history: FileHistory) -> None:
    """Give a known local file its new name, if it has only been renamed. Another may have its old name."""
    files = history.files
    strangers = {
        name: file
        for name, file in found.items()
        if isinstance(file.version, bytes) and (name not in files or files[name].version != file.version)
    }
    left = {
        _stamp(known): name
        for name, known in (files.items() if strangers else ())
        if isinstance(known.version, bytes) and (name in strangers or name not in found)
    }

    def holds(file: DataFile | None, name: str) -> bool:
        return file is not None and files[name].change_in(file, file.retries.check) is None

    renames = {}
    for name, file in strangers.items():
        old = left.pop(_stamp(file), None)
        # A deleted file's inode is used again, and an archive may give all its files one time.
        if old is not None and holds(file, old) and not holds(found.get(old), old):
            renames[name] = old
    renamed = {name: files.pop(old) for name, old in renames.items()}
    for name in renamed.keys() & files.keys():
        # The file that had this name is gone. An unfinished increment may still refer to it.
        files[f"{name} (replaced, {files[name].part})"] = files[name]
    files.update(renamed)


def _stamp(file: DataFile | KnownFile) -> tuple[int | None, int, int] | None:
    """What a local file keeps when it is renamed."""
    return (file.size, *kept_by_a_rename(file.version)) if isinstance(file.version, bytes) else None


def _digest(folder: str) -> bytes:
    # The folder may have come from the environment, so it is not stored.
    return hashlib.blake2b(os.fsencode(folder), digest_size=8).digest()
