"""The fields that folders named `NAME=VALUE` give to the files below them."""

from __future__ import annotations

import itertools
import re
import urllib.parse
from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from pipeline.sources.reading.streams import DataFile

_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,17})")


class Partitions(NamedTuple):
    """`kinds` has each field's Arrow type, and `nulls` are the fields that some file has no value of."""

    kinds: dict[str, Any]
    nulls: frozenset[str]

    @classmethod
    def of(cls, files: Sequence[DataFile], given: object) -> Partitions:
        """A folder that the path `given` names outright gives no field."""
        found = [dict(pairs) for pairs in {tuple(_folders(file).items()): None for file in files}]
        kinds = {}
        for name in {name: None for values in found for name in values}:
            if not (
                isinstance(given, str) and re.search(f"{re.escape(name)}=[^*?[{{/]*(/|$)", _spelled(given))
            ):
                texts = (text for values in found if (text := values.get(name)) is not None)
                kinds[name] = pa.int64() if all(map(_NUMBER.fullmatch, texts)) else pa.string()
        return cls(kinds, frozenset(name for name in kinds for values in found if values.get(name) is None))

    def values(self, file: DataFile) -> dict[str, str | int]:
        return {
            name: int(text) if self.kinds[name] == pa.int64() else text
            for name, text in _folders(file).items()
            if name in self.kinds and text is not None
        }


def _spelled(path: str) -> str:
    return urllib.parse.unquote(path) if path.startswith(("http://", "https://")) else path


def _folders(file: DataFile) -> dict[str, str | None]:
    folders = list(itertools.takewhile(lambda folder: "=" in folder, _spelled(file.name).split("/")[-2::-1]))
    pairs = [map(urllib.parse.unquote, folder.split("=", 1)) for folder in reversed(folders)]
    return {name: None if value == _NO_VALUE else value for name, value in pairs}
