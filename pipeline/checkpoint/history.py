"""`PositionHistory` keeps the data positions of a run that trains, which outlast its checkpoints.

Each attempt stores its record, without weights, when it starts and at each of its checkpoints, as
`positions/ATTEMPT-STEP.msgpack`. No attempt writes to another's files, and none is removed.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from pipeline.checkpoint.record import pack, unpack
from pipeline.checkpoint.resharding import Record
from pipeline.checkpoint.store import RunFolder
from pipeline.errors import CheckpointError

_NAME = re.compile(r"(\d+)-(\d+)\.msgpack")
_NOT_KEPT = ("sinks", "metrics", "finished")


class KeptPosition(NamedTuple):
    """Names the position after `step` steps, as attempt number `attempt` stored it."""

    attempt: int
    step: int

    @property
    def name(self) -> str:
        return f"{self.attempt:06d}-{self.step:09d}.msgpack"


class PositionHistory:
    """The kept positions in a run folder. Anyone may read them; the run that has the lock adds to them."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._path = folder.path / "positions"
        self._attempt = 0

    def listed(self) -> list[KeptPosition]:
        """All the positions, by attempt and then by step."""
        found = filter(None, map(_NAME.fullmatch, self._path.names()))
        return sorted(KeptPosition(int(match[1]), int(match[2])) for match in found)

    def around(self, step: int) -> tuple[KeptPosition, KeptPosition | None] | None:
        """The nearest positions before and after `step` was taken, or `None` if no attempt began before it.

        Both are of the last attempt that began before `step`, since that took the step again if others had.
        """
        listed = self.listed()
        before = max((each for each in listed if each.step < step), default=None)
        if before is None:
            return None
        later = (each for each in listed if each.attempt == before.attempt and each.step >= step)
        return before, next(later, None)

    def read(self, position: KeptPosition) -> Record:
        path = self._path / position.name
        if not (data := path.read_bytes()):
            raise CheckpointError(
                f"the run in {self._folder.path} has not stored its position after step {position.step}: "
                "it is still starting, or was killed then"
            )
        return unpack(data, f"the position {path}")

    def begin(self, step: int) -> None:
        """Mark that a new attempt takes the steps after `step`. Its record follows later, by `keep`."""
        last = max((each.attempt for each in self.listed()), default=0)
        self._folder.check_owner()
        # Two attempts in a bucket may have listed the same files, and the later must get the higher number.
        self._attempt = last + (self._folder.attempt or 1)
        (self._path / KeptPosition(self._attempt, step).name).put(b"", durable=True)

    def keep(self, step: int, records: Sequence[Record]) -> None:
        """Store the hosts' `records` after `step` steps of this attempt."""
        first, *others = ({name: each[name] for name in each if name not in _NOT_KEPT} for each in records)
        (self._path / KeptPosition(self._attempt, step).name).put(
            pack({**first, "hosts": others}), durable=True
        )
