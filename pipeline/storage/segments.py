"""An object cannot be appended to, so a growing file is kept in a bucket as `Segments`."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, Any

from pipeline.storage.bucket import BLOCK_BYTES, REQUESTS, in_parallel
from pipeline.storage.paths import Location

_NAME = re.compile(r"([0-9a-f]+)\.(\d+)-(\d+)")


class Segments:
    """A copy, in `folder`, of a local file that only grows. Each object is named `WRITER.START-STOP`.

    No object is ever changed, and each instance is a writer of its own. So an attempt that has been replaced
    cannot spoil the bytes of the one that replaced it. `state` says whose bytes count from which offset.
    """

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._saved = 0
        self.state: list[list[Any]] = [[os.urandom(8).hex(), 0]]

    @classmethod
    def behind(cls, copy: Location) -> Segments:
        """The segments of a list in a run folder, whose `copy` for readers an older attempt may overwrite."""
        return cls(copy.with_name("segments") / copy.name)

    def exist(self) -> bool:
        return bool(self._folder.sizes())

    def save(self, path: Path) -> None:
        """Upload what has been added to the file at `path`."""
        with path.open("rb") as file:
            file.seek(self._saved)
            while block := file.read(BLOCK_BYTES):
                self.add(block)

    def add(self, block: bytes | bytearray) -> None:
        """Store the next bytes of the file, durably."""
        stop = self._saved + len(block)
        (self._folder / f"{self.state[-1][0]}.{self._saved}-{stop}").put(block, durable=True)
        self._saved = stop

    def fetch(self, state: Sequence[Sequence[Any]], file: IO[bytes], length: float = math.inf) -> None:
        """Write the bytes that `state` describes to `file`, up to `length` or the first that is missing."""
        names = filter(None, map(_NAME.fullmatch, self._folder.sizes()))
        stored = sorted((int(name[2]), int(name[3]), name[1], name[0]) for name in names)
        ends = [*(start for _, start in state[1:]), length]
        pieces, at = [], 0
        for (writer, _), end in zip(state, ends, strict=False):
            # Segments may overlap, if an upload that seemed to fail had arrived.
            for start, stop, owner, name in stored:
                if owner == writer and start <= at < (stop := int(min(stop, end, length))):
                    pieces.append((name, at - start, stop - start))
                    at = stop
        for first in range(0, len(pieces), REQUESTS):
            file.writelines(self._read(pieces[first : first + REQUESTS]))

    def _read(self, pieces: Iterable[tuple[str, int, int]]) -> list[bytes]:
        return in_parallel(lambda piece: (self._folder / piece[0]).read_range(*piece[1:]), pieces)

    def follow(self, state: Sequence[Sequence[Any]], length: int) -> None:
        """Go on after the first `length` bytes of `state`, which the local file holds too."""
        self._saved = length
        self.state = [*([*each] for each in state if each[1] < length), [os.urandom(8).hex(), length]]
