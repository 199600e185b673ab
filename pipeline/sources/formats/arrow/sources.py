"""These sources read Parquet files, Arrow files, and folders from Hugging Face's `save_to_disk`."""

from __future__ import annotations

import json
import pathlib
import posixpath
from collections.abc import Sequence
from typing import Any

from pipeline.definition.context import Context
from pipeline.errors import describe_exception
from pipeline.registry import register
from pipeline.sources.filesystem.data_file import DataFile, without_secrets
from pipeline.sources.filesystem.locations import FileFinder
from pipeline.sources.filesystem.requests import retrying
from pipeline.sources.formats.tables import TableSource
from pipeline.sources.reading.format import Format


@register
class ParquetSource(TableSource, kind="parquet"):
    """Read Parquet files, giving a dict for each row.

    Only the columns that are asked for are read. Several files are one table, whose columns match by name.
    Folders such as `year=2024/` below the given path add a field. Lists of numbers become arrays, and structs
    become dicts.

    Example:
        Pipeline(sources.parquet("data/train/", columns=["tokens", "label"]), shuffle=True).batch(256)
    """

    suffixes = (".parquet", ".parq", ".pq")

    def format(self, files: Sequence[DataFile], context: Context) -> Format:
        from pipeline.sources.formats.arrow.parquet import ParquetFormat

        if files[0].pipe:
            raise self.refuse(
                f"a Parquet file is read from its end, which {files[0].name} does not allow", "path"
            )
        return ParquetFormat.survey(files, self, context)


@register
class ArrowSource(TableSource, kind="arrow"):
    """Read Arrow IPC files and streams, and Feather files, giving a dict for each row.

    Values and the joining of files are as for `parquet`. A folder that Hugging Face's `save_to_disk` wrote
    gives the rows of that data set; if it holds several splits, give the folder of one.

    Example:
        Pipeline(sources.arrow("imdb/train", columns=["text", "label"]), shuffle=True)
    """

    suffixes = (".arrow", ".arrows", ".feather", ".ipc")

    def _files_at(self, finder: FileFinder, locations: list[str]) -> list[DataFile]:
        named = {posixpath.basename(location.rstrip("/")) for location in locations}
        files = finder.find(locations)
        folders: dict[str, list[DataFile]] = {}
        for file in files:
            if posixpath.basename(file.path) not in named:
                folders.setdefault(posixpath.dirname(file.path), []).append(file)
        # A glob, or a file's name, asks for just what it matches.
        whole = not any("*" in name or name.endswith(".arrow") for name in named)
        unlisted: set[str] = set()
        unnamed_splits: dict[str, list[DataFile]] = {}
        for folder, inside in folders.items():
            if (listed := self._saved_files(folder, inside, whole)) is not None:
                unlisted.update(file.path for file in inside if posixpath.basename(file.path) not in listed)
                if whole and posixpath.basename(folder) not in named:
                    unnamed_splits.setdefault(posixpath.dirname(folder), []).append(inside[0])
        for parent, splits in unnamed_splits.items():
            if len(splits) > 1 and self._json(splits[0], f"{parent}/dataset_dict.json") is not None:
                names = [posixpath.dirname(file.name) for file in splits]
                listed_names = ", ".join(map(posixpath.basename, names))
                raise self.refuse(
                    f"the data set has the splits {listed_names}, which would be mixed; give the folder of "
                    f'one, such as "{names[0]}", or a list of those that you want',
                    "path",
                )
        return [file for file in files if file.path not in unlisted]

    def _saved_files(self, folder: str, inside: list[DataFile], whole: bool) -> set[str] | None:
        """The file names that `folder`'s state.json lists, or `None` if `inside` is no saved data set.

        The folder may also hold the caches of later calls of `map`, and the shards of an earlier save.
        """
        found = {posixpath.basename(file.path) for file in inside}
        if not any(name.startswith(("data-", "dataset.")) for name in found):
            return None
        try:
            state = self._json(inside[0], f"{folder}/state.json")
            listed = {entry["filename"] for entry in state["_data_files"]}
        except (KeyError, TypeError):
            return None
        shown = posixpath.dirname(inside[0].name) or "."
        if state.get("_indices_data_files"):
            raise self.refuse(f'"{shown}" picks its rows by an index file; load it and save it again', "path")
        if whole and (lost := listed - found):
            raise self.refuse(f'"{shown}" lacks {min(lost)}, which its state.json lists', "path")
        return listed if listed & found else None

    def _json(self, neighbour: DataFile, path: str) -> Any:
        """Parse the JSON file at `path`, on the file system of `neighbour`. `None` if it does not exist."""
        filesystem = neighbour.filesystem
        try:
            if filesystem is None:
                return json.loads(pathlib.Path(path).read_bytes())
            from pipeline.sources.filesystem.remote import exclusive

            with exclusive(filesystem):
                return json.loads(retrying(lambda: filesystem.cat_file(path), neighbour.retries))
        except FileNotFoundError:
            return None
        except Exception as error:
            message = f'"{path}" cannot be read: {describe_exception(error)}'
            raise self.refuse(without_secrets(message), "path") from None

    def format(self, files: Sequence[DataFile], context: Context) -> Format:
        from pipeline.sources.formats.arrow.ipc import IpcFormat

        if files[0].pipe:
            raise self.refuse(f"Arrow data is read from files, not from {files[0].name}", "path")
        return IpcFormat.survey(files, self, context)
