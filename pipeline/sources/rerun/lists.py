"""Reads the lists of rejected records in a run folder, as far as its newest checkpoint covers them."""

from __future__ import annotations

import contextlib
import io
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pipeline.checkpoint.store import RunFolder
from pipeline.errors import CheckpointError
from pipeline.storage.paths import Location
from pipeline.storage.segments import Segments


class Rejection(NamedTuple):
    """One line of a list. The first release stored no `part`, and a stage's error may name no `source`.

    `until` is the row up to which the rest of a file was lost too. `kept` is set if the run kept the record.
    """

    id: str
    stage: str
    source: str = ""
    file: str | None = None
    part: int | None = None
    row: int = 0
    line: int | None = None
    child: Sequence[int] = ()
    until: int | None = None
    kept: Mapping[str, Any] | None = None

    @property
    def record(self) -> tuple[Any, ...]:
        """What is the same in all the lines about one source record."""
        if self.kept:
            return (self.kept["id"],)
        return (
            (self.source, self.file if self.part is None else self.part, self.row)
            if self.source
            else (self.id,)
        )


def read_rejections(folder: RunFolder, records: Sequence[Mapping[str, Any]]) -> list[Rejection]:
    """The lines of all hosts, given each host's record in a checkpoint.

    A line after the checkpoint is left out, since a resume tries its record again, unless that is live.
    """
    hosts: dict[int, Mapping[str, Any]] = dict(enumerate(records)) or {0: {"listed": {}}}
    for record in records:
        hosts |= record.get("inherited", {})
    return [
        rejection
        for host, lists in sorted(hosts.items())
        for rejection in _of_host(folder.of_host(host).path / "rejected.jsonl", lists)
    ]


def _of_host(path: Location, lists: Mapping[str, Any]) -> Iterator[Rejection]:
    lines = _contents(path, lists.get("listed_in")).split(b"\n")[:-1]
    covered = lists["listed"].get("rejected", 0) if "listed" in lists else len(lines)
    if len(lines) < covered:
        raise CheckpointError(f"{path} has {len(lines):,} lines, but the run listed {covered:,}")
    for number, line in enumerate(lines):
        try:
            entry = json.loads(line)
            fields = {**entry, **(entry["key"] or {})}
            rejection = Rejection(**{name: fields[name] for name in Rejection._fields if name in fields})
            is_covered = number < covered or (rejection.kept and rejection.kept["live"])
        except (ValueError, KeyError, TypeError):
            raise CheckpointError(f"{path} line {number + 1} is not a rejected record") from None
        if is_covered:
            yield rejection


def _contents(path: Location, listed_in: Mapping[str, Any] | None) -> bytes:
    try:
        if listed_in and (segments := Segments.behind(path)).exist():
            segments.fetch(listed_in["rejected"], fetched := io.BytesIO())
            return fetched.getvalue()
        with contextlib.suppress(FileNotFoundError):
            return path.read_bytes()
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error}") from None
    return b""
