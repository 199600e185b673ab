"""What a worker gives back: outputs, and enough about their origins to name any position among them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from pipeline.data.batches import Batching
from pipeline.data.keys import BatchKeys, ChildKeys, Index, Key, Keys, join_keys
from runners import size_of


class StageCall(NamedTuple):
    """One per-item stage, as a worker needs it. `seed` is `None` unless the function takes `rng`."""

    name: str
    action: str
    function: Callable[..., Any]
    seed: int | None
    retries: int
    timeout: float | None
    most_errors: float
    keyed: bool = False
    batching: Batching | None = None

    @property
    def tolerant(self) -> bool:
        return self.most_errors > 0


class BadRows(Exception):
    """A function fails on a batch because of the members in `errors`, by their place among its keys.

    If the other members are `kept`, the function gave `result` for the `batch` of those.
    """

    def __init__(
        self,
        errors: Mapping[int, BaseException],
        kept: Index | None = None,
        result: Any = None,
        batch: Any = None,
    ) -> None:
        self.errors = errors
        self.kept = kept
        self.result = result
        self.batch = batch


class Failure(NamedTuple):
    """The last attempt of stage number `stage` of a group on the record `key` raised `error`.

    If the record is one of a batch's, `member` is its place among them.
    """

    stage: int
    key: Key
    error: BaseException
    member: int | None = None


def failures_of(stage: int, key: Key, error: BaseException) -> list[Failure]:
    if not isinstance(error, BadRows) or key.members is None:
        return [Failure(stage, key, error)]
    return [Failure(stage, key.members[i], error.errors[i], i) for i in sorted(error.errors)]


class Lineage(NamedTuple):
    """How one stage's outputs in a piece came from the items of the piece before it.

    Output `i` came from input `parents[i]`, as its child number `children[i]` for `flat_map`. After the last
    output, `stop` inputs are done with and `partial` children of the next are out. `before` outputs of the
    same task came in earlier pieces. For an output that is a batch whose rows have left their places,
    `members` says which members of its input they are.
    """

    parents: Index
    children: Index | None
    stop: int
    partial: int
    before: int
    members: Mapping[int, Index] | None = None

    def keys(self, inputs: Keys) -> Keys:
        """The outputs' keys."""
        keys = inputs.take(self.parents)
        if self.children is not None:
            return ChildKeys(keys, self.children)
        if not self.members:
            return keys
        parts = [keys.take(range(i, i + 1)) for i in range(len(keys))]
        for i, index in self.members.items():
            if (members := keys[i].members) is not None:
                parts[i] = BatchKeys(members.take(index), range(1), range(len(index), len(index) + 1))
        return join_keys(parts)

    def locate(self, i: int) -> tuple[int, int]:
        """The inputs done with, and the children of the next that are out, once `i` outputs are consumed."""
        if i >= len(self.parents):
            return self.stop, self.partial
        return int(self.parents[i]), 0 if self.children is None else int(self.children[i])

    def just_after(self, i: int) -> tuple[int, int]:
        """Like `locate`, but before any inputs that have given no output since output `i - 1`."""
        if not 0 < i <= len(self.parents):
            return self.locate(i)
        parent = int(self.parents[i - 1])
        return (parent + 1, 0) if self.children is None else (parent, int(self.children[i - 1]) + 1)


@dataclasses.dataclass(slots=True, eq=False, repr=False)
class PartialResult:
    """A few milliseconds of a task's output. `steps` and `seconds` have an entry for each stage so far.

    `seconds` is work not yet reported in an earlier piece. `failures` come straight after the items.
    """

    items: list[Any]
    keys: Keys
    steps: tuple[Lineage, ...] = ()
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
