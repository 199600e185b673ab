"""A source with `incremental=True` has one epoch that grows from run to run, so a finished run goes on."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any, NamedTuple

from pipeline.definition.context import Context
from pipeline.definition.nodes import Node, Reader, Source
from pipeline.storage.paths import Location


class StartingPoint(NamedTuple):
    """A stored record that a run goes on from, and the run folder that has its files, if there is one."""

    record: Mapping[str, Any]
    folder: Location | None


class GrowingSource(Source):
    """A source that can be incremental. A subclass gives `open_growing` as well as `open`."""

    _: KW_ONLY
    incremental: bool = False

    def open_growing(self, context: Context, resumed: StartingPoint | None) -> Reader:
        """What is called in place of `open` if the source is `incremental`."""
        raise NotImplementedError


def grows(node: Node) -> bool:
    return isinstance(node, GrowingSource) and node.incremental


class SurveyingReader(Reader):
    """A reader that works something out from its files that must hold for later files too."""

    def findings(self) -> Any:
        """Those findings, such as the types of the columns, in msgpack values. `None` if there are none."""
        raise NotImplementedError


def findings_of(reader: Reader) -> Any:
    return reader.findings() if isinstance(reader, SurveyingReader) else None
