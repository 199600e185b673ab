"""What a worker gives back: outputs, and enough about their origins to name any position among them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pipeline.definition.keys import Index, Key, Keys
from runners import size_of


class Call(NamedTuple):
    """One per-item stage, as a worker needs it. `seed` is `None` unless the function takes `rng`."""

    name: str
    action: str
    function: Callable[..., Any]
    seed: int | None
    retries: int
    timeout: float | None
    tolerant: bool
    keyed: bool = False


class Failure(NamedTuple):
    """The last attempt of stage number `stage` of a group on the record `key` raised `error`."""

    stage: int
    key: Key
    error: BaseException


class Step(NamedTuple):
    """How one stage's outputs in a piece came from the items of the piece before it.

    Output `i` came from input `parents[i]`, as its child number `children[i]` for `flat_map`. After the last
    output, `stop` inputs are done with and `partial` children of the next are out. `before` outputs of the
    same task came in earlier pieces.
    """

    parents: Index
    children: Index | None
    stop: int
    partial: int
    before: int

    def locate(self, i: int) -> tuple[int, int]:
        """The inputs done with, and the children of the next that are out, once `i` outputs are consumed."""
        if i >= len(self.parents):
            return self.stop, self.partial
        return int(self.parents[i]), 0 if self.children is None else int(self.children[i])


@dataclasses.dataclass(slots=True, eq=False, repr=False)
class Piece:
    """A few milliseconds of a task's output. `steps` and `seconds` have an entry for each stage so far.

    `seconds` is work not yet reported in an earlier piece. `failures` come straight after the items.
    """

    items: list[Any]
    keys: Keys
    steps: tuple[Step, ...] = ()
    seconds: tuple[float, ...] = ()
    failures: Sequence[Failure] = ()

    _nbytes: int | None = None

    @property
    def nbytes(self) -> int:
        if self._nbytes is None:
            self._nbytes = size_of(self.items)
        return self._nbytes


def backoff(attempt: int) -> float:
    """Seconds to wait after failed attempt number `attempt`, counted from 0."""
    return min(10.0, 0.05 * 2.0 ** min(attempt, 8))
