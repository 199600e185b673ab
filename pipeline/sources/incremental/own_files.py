"""Finds a run's own files among those of its source. Read as new data, they would repeat rows every day."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence

from pipeline.definition.context import Context
from pipeline.sources.filesystem.data_file import DataFile
from pipeline.storage.paths import Location


def find_own_file(files: Sequence[DataFile], locations: Sequence[str], context: Context) -> DataFile | None:
    """The first of `files` that is a sink's output or lies in the run folder."""
    if context.run_folder is None:
        return None
    sinks = (sink for stage in context.upstream.stages for sink in getattr(stage, "sinks", ()))
    written = {_place(path) for sink in sinks if hasattr(sink, "published") for path in sink.published()}
    run_folder = f"{_place(context.run_folder.path)}/"
    # Data that the user keeps in the run folder is not the run's own.
    holds_data = any(f"{_place(location)}/".startswith(run_folder) for location in locations)
    resolve = functools.cache(os.path.realpath)
    for file in files:
        folder, _, name = file.path.rpartition("/")
        place = _place(file.name) if file.filesystem else f"{resolve(folder)}/{name}"
        if place in written or (place.startswith(run_folder) and not holds_data):
            return file
    return None


def _place(path: Location | str) -> str:
    """A URL as it is, and a local path without links."""
    text = str(path)
    return text.rstrip("/") if "://" in text else os.path.realpath(os.path.expanduser(text))
