"""Decides which files a path, folder or glob stands for. The rules are the same in every store."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import fnmatch
import itertools
import re
from collections.abc import Callable, Iterator, Sequence

from pipeline.sources.filesystem.braces import each_suffix
from pipeline.sources.filesystem.data_file import ByteStream, DataFile
from pipeline.sources.filesystem.names import (
    COMPRESSION_SUFFIXES,
    has_suffix,
    is_bookkeeping,
    suffix_of,
    two_shardings,
    two_splits,
    unpacked_name,
)
from pipeline.sources.filesystem.stores import DirectoryEntry, Store, join

# Table formats whose log, kept in one of these folders, says which of their Parquet files are current.
_TABLE_LOGS = {
    "_delta_log": "a Delta table",
    ".hoodie": "a Hudi table",
    "_spark_metadata": "the output of a Spark stream",
}


class BadLocation(Exception):
    """A location does not say which data to read. The message says why."""


class NotFound(BadLocation):
    """There is nothing at a location."""


class NoFiles(NotFound):
    """A location could be listed, and has no files now."""


class SeveralSplits(BadLocation):
    """A folder holds several splits of a data set. The glob `all_as_one` matches the files of them all."""

    def __init__(self, message: str, all_as_one: str) -> None:
        super().__init__(message)
        self.all_as_one = all_as_one


@dataclasses.dataclass
class Listing:
    """Finds files in `store`. From a folder it takes those with one of `suffixes`, or all if that is empty.

    `shown` is the location as messages give it.
    """

    store: Store
    shown: str
    suffixes: Sequence[str]
    check: Callable[[], None]

    def find(self, path: str) -> list[DataFile]:
        """Return the files at `path`, at least one, in no order.

        A name that exists is never read as a glob.
        """
        entry = self.exact(path)
        if entry is None and not self.store.is_pattern(path):
            raise NoFiles(f'the file "{self.shown}" does not exist{self._near(path)}')
        if entry is None:
            files = self._glob(path)
        elif entry.is_folder:
            files = self._folder(path)
        elif not (files := self.store.files([entry])):
            raise BadLocation(f'"{self.shown}" is not a regular file')
        return files

    def exact(self, path: str) -> DirectoryEntry | None:
        try:
            return self.store.lookup(path)
        except PermissionError:
            # A bucket may answer "permission denied" when asked for an object that does not exist.
            if self.store.is_pattern(path):
                return None
            raise

    def is_hidden(self, name: str, in_glob: bool) -> bool:
        return is_bookkeeping(name)

    def is_wanted(self, name: str) -> bool:
        suffixes = self.suffixes
        return not suffixes or has_suffix(name, suffixes) or has_suffix(unpacked_name(name), suffixes)

    def _near(self, path: str) -> str:
        if self.store.is_remote:
            return ""
        folder, _, name = path.rpartition("/")
        names = [entry.name for entry in itertools.islice(self.store.entries(folder), 10_000)]
        near = difflib.get_close_matches(name, names, n=1, cutoff=0.8)
        return f'; did you mean "{near[0]}"?' if near else ""

    def _folder(self, path: str) -> list[DataFile]:
        files = self.store.files(self._below(path))
        if not files:
            kind = " or ".join(self.suffixes)
            kind += " files; to read files with other names, give a glob" if kind else "files"
            raise NoFiles(f'the folder "{self.shown}" holds no {kind}')
        return self.reviewed(path, files, whole_folder=True)

    def _below(self, folder: str, above: tuple[str, ...] = ()) -> Iterator[DirectoryEntry]:
        self.check()
        if (real := self.store.real_path(folder)) in above:
            return
        folders = []
        for entry in self.store.entries(folder, deep=True):
            if self.is_hidden(entry.name, in_glob=False):
                continue
            if entry.is_folder:
                folders.append(entry.path)
            elif self.is_wanted(entry.name):
                yield entry
        for path in folders:
            yield from self._below(path, (*above, real))

    def _glob(self, pattern: str) -> list[DataFile]:
        steps = pattern.rstrip("/").split("/")
        fixed = next(i for i, step in enumerate(steps) if self.store.is_pattern(step))
        root = "/".join(steps[:fixed]) or ("/" if fixed else "")
        steps = steps[fixed:] + ["*"] * (steps[-1] == "**")
        folders: list[str] = []

        def matching_files() -> Iterator[DirectoryEntry]:
            for entry in self._matches(root, [step for step in steps if step]):
                if entry.is_folder:
                    folders.append(entry.path)
                elif not pattern.endswith("/"):
                    yield entry

        files = self.store.files(matching_files())
        # A folder stands for the files in it if it is named like one, as Spark's `day.parquet` is.
        entered = [path for path in folders if not files or suffix_of(path) in self.suffixes]
        files += self.store.files(entry for path in entered for entry in self._below(path))
        if entered or steps.count("**") > 1:
            files = list({file.path: file for file in files}.values())
        if not files:
            raise NoFiles(f'no file matches "{self.shown}"')
        return self.reviewed(root, files, whole_folder=False)

    def _matches(
        self, folder: str, steps: Sequence[str], above: tuple[str, ...] = ()
    ) -> Iterator[DirectoryEntry]:
        self.check()
        step, rest = steps[0], steps[1:]
        if step == "**":
            if (real := self.store.real_path(folder)) in above:
                return
            inside = [
                entry.path
                for entry in self.store.entries(folder, deep=True)
                if entry.is_folder and not self.is_hidden(entry.name, in_glob=True)
            ]
            yield from self._matches(folder, rest)
            for path in inside:
                yield from self._matches(path, steps, (*above, real))
            return
        for entry in self._named(folder, step, last=not rest):
            if not rest:
                yield entry
            elif entry.is_folder:
                yield from self._matches(entry.path, rest)

    def _named(self, folder: str, step: str, last: bool) -> Iterator[DirectoryEntry]:
        """The entries of `folder` that match one step of a glob. A glob's `*` skips hidden ones."""
        may_be_name = step in (".", "..") or ("[" in step and "*" not in step)
        if may_be_name and (named := self.exact(join(folder, step))):
            yield named
            return
        step = self.store.spelled(step)
        patterns = map(_any_case, each_suffix(step)) if last else [step]
        matches = re.compile("|".join(map(fnmatch.translate, patterns))).match
        asks_for_hidden = step.startswith(".") or not self.store.is_pattern(step)
        for entry in self.store.entries(folder):
            if matches(entry.name) and (asks_for_hidden or not self.is_hidden(entry.name, in_glob=True)):
                yield entry

    def reviewed(self, root: str, files: list[DataFile], whole_folder: bool) -> list[DataFile]:
        """Return `files`, found below `root`, or raise `BadLocation` if they are not one data set."""
        if ".parquet" in self.suffixes:
            self._refuse_logged_tables(root, files)
        if not whole_folder:
            return files
        if self.suffixes:
            files = self._without_copies(files)
        names = [file.name for file in files]
        if splits := two_splits(names):
            suffix = suffix_of(splits[0]).partition("-")[0] + "*" if self.suffixes else ""
            raise SeveralSplits(
                f'the folder "{self.shown}" holds several splits of a data set, such as "{splits[0]}" and '
                f'"{splits[1]}"',
                join(self.shown, "**/*") + suffix,
            )
        # Hugging Face lists the current shards of a saved data set in a file, which the arrow source follows.
        if (shards := two_shardings(names)) and not self._is_saved_set(files[names.index(shards[0])]):
            raise BadLocation(
                f'the folder "{self.shown}" holds two sets of shards, such as "{shards[0]}" and '
                f'"{shards[1]}", so records may come twice; remove the older set, or give a glob'
            )
        return files

    def _is_saved_set(self, shard: DataFile) -> bool:
        state = join(shard.path.rpartition("/")[0], "state.json")
        return ".arrow" in self.suffixes and self.exact(state) is not None

    def _without_copies(self, files: list[DataFile]) -> list[DataFile]:
        """Leave out an archive that lies beside its unpacked file, and refuse a compressed copy of a file."""
        packed = [file for file in files if not file.path.lower().endswith(tuple(self.suffixes))]
        paths = {file.path for file in files} if packed else set()
        copies = set()
        for file in packed:
            stem, dot, suffix = file.path.rpartition(".")
            if (unpacked := unpacked_name(file.path)) != file.path and unpacked in paths:
                copies.add(file.path)
            elif dot + suffix.lower() in COMPRESSION_SUFFIXES and stem in paths:
                raise BadLocation(
                    f'the folder "{self.shown}" holds "{file.name}" both compressed and not, so its records '
                    "would come twice; remove one of the two, or give a glob"
                )
        return [file for file in files if file.path not in copies] if copies else files

    def _refuse_logged_tables(self, root: str, files: Sequence[DataFile]) -> None:
        top = self.store.real_path(root).rstrip("/")
        # The location may be one partition of a table, or an Iceberg table's data folder.
        top = re.sub(r"(/data)?(/[^/=]+=[^/]*)*$", "", top)
        folders = {top}
        for folder in {file.path.rpartition("/")[0] for file in files}:
            folder = self.store.real_path(folder)
            while len(folder) > len(top) and folder not in folders:
                folders.add(folder)
                folder = folder.rpartition("/")[0]
        for folder in sorted(folders):
            if kind := self._table_kind(folder):
                raise BadLocation(
                    f'"{self.shown}" is in {kind}, whose folder also keeps files that were replaced, deleted '
                    "or never committed; give the list of its current files, which the table's own library "
                    "knows, or export it as plain Parquet"
                )

    def _table_kind(self, folder: str) -> str | None:
        # The folder may lie above the location, where the user may not be allowed to look.
        with contextlib.suppress(Exception):
            inside = {entry.name for entry in self.store.entries(folder) if entry.is_folder}
            if "metadata" in inside:
                names = [entry.name for entry in self.store.entries(join(folder, "metadata"))]
                if any(re.search(r"\.metadata\.json(\.gz)?$", name) for name in names):
                    return "an Iceberg table"
            if {"snapshot", "manifest", "schema"} <= inside:
                return "a Paimon table"
            return next((kind for name, kind in _TABLE_LOGS.items() if name in inside), None)
        return None


class _NeverUntarred(DataFile):
    """A file that is never unpacked as a tar archive, for a run that began with stored format 1.

    The positions of such a run count the archive's own bytes.
    """

    __slots__ = ()

    def open(self, offset: int = 0, container: str | None = None) -> ByteStream:
        return super().open(offset, container or "tar")


class ListingOfFormat1(Listing):
    """The rules by which stored format 1 found files. A run that began with it must find the same ones."""

    def find(self, path: str) -> list[DataFile]:
        fields = [field.name for field in dataclasses.fields(DataFile)]
        return [_NeverUntarred(*(getattr(file, name) for name in fields)) for file in super().find(path)]

    def exact(self, path: str) -> DirectoryEntry | None:
        was_pattern = self.store.is_remote and self.store.is_pattern(path)
        return None if was_pattern else super().exact(path)

    def is_hidden(self, name: str, in_glob: bool) -> bool:
        remote = self.store.is_remote
        if (name == "_SUCCESS" and (in_glob or remote)) or name == "lost+found":
            return True
        if in_glob:
            return name.startswith(".") and not remote
        if name.startswith("_") and self.suffixes:
            return "=" not in name
        return name.startswith(".") or name in ("__MACOSX", "Thumbs.db", "desktop.ini")

    def is_wanted(self, name: str) -> bool:
        return not self.suffixes or has_suffix(name, self.suffixes)

    def reviewed(self, root: str, files: list[DataFile], whole_folder: bool) -> list[DataFile]:
        return files


def _any_case(pattern: str) -> str:
    """`pattern`, with its suffix matching in either case."""

    def either(suffix: re.Match[str]) -> str:
        return "".join(f"[{c.lower()}{c.upper()}]" if c.isalpha() else c for c in suffix[0])

    return re.sub(r"(\.[a-zA-Z0-9]+)+$", either, pattern)
