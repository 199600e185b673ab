"""`Lockstep` keeps the hosts at the same step, and ends the data on all of them at once.

Whatever launches a collective must follow an `all_gather` that every host has taken part in, with nothing
between the two that one host alone could fail at or decide.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from pipeline.data import trees
from pipeline.data.keys import Key
from pipeline.definition.context import ChunkQueue, Context
from pipeline.errors import DataError, PipelineError

_MOST_BATCHES_COUNTED = 256
_SECONDS_FOR_A_BATCH = 2.0
_Shapes = tuple[tuple[str, Any, tuple[int, ...]], ...]


class OfferedBatch(Protocol):
    """A host's batch for one step. `arrays` is `None` if it is too short to split among the devices."""

    @property
    def arrays(self) -> Any: ...

    @property
    def shapes(self) -> _Shapes: ...

    @property
    def key(self) -> Key: ...


class AfterStep(NamedTuple):
    """What to do after a step: save a checkpoint, or fetch the metrics from the devices."""

    save: bool = False
    fetch: bool = False


class Lockstep:
    """Exchanges one stage's messages with the other hosts. Waiting for them does not count as a stall."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def all_gather(self, value: Any = None) -> list[Any]:
        with self._context.waiting():
            return self._context.hosts.all_gather(value)

    @contextlib.contextmanager
    def taking_part(self) -> Iterator[None]:
        """Leave the host group if the block raises or is closed early.

        The other hosts then stop at their next `all_gather`.
        """
        try:
            yield
        except BaseException as error:
            self._context.hosts.leave(error)
            raise

    def agree(self, batch: OfferedBatch | None, batches: ChunkQueue, wish: AfterStep) -> AfterStep | None:
        """Offer this host's batch for the next step, or `None` at the end of its data.

        `wish` is what this host wants to do after that step. The result combines the wishes of all hosts, and
        every host must act on it. If any host has run out of data, this reports what is left in `batches` as
        dropped, and returns `None`.
        """
        offer = _digest(batch.shapes) if batch is not None and batch.arrays is not None else None
        offers, saves, fetches = zip(*self.all_gather([offer, *wish]), strict=True)
        if offer is not None and len(set(offers)) == 1:
            return AfterStep(any(saves), any(fetches))
        self._end(batch, batches)
        return None

    def _end(self, batch: OfferedBatch | None, batches: ChunkQueue) -> None:
        """Report the rows that the hosts have left as dropped.

        If no host has run out of data, the batches' shapes must have differed, so raise `DataError`.
        """
        rest, ended = ([], True) if batch is None else _rest(batch, batches)
        left = list(map(_rows, rest))
        shapes = {path: f"{dtype} {shape}" for path, dtype, shape in batch.shapes} if batch else {}
        hosts = self.all_gather({"left": left, "ended": ended, "shapes": shapes})
        if not any(host["ended"] and len(host["left"]) <= 1 for host in hosts):
            assert batch is not None
            raise DataError(_difference([host["shapes"] for host in hosts]), key=batch.key)
        for keys in filter(None, (each.key.members for each in rest)):
            self._context.drop(keys, "not every host had another full batch", held=True)
        if not (rows := sum(sum(host["left"]) for host in hosts)):
            return
        amount = f"{'' if all(host['ended'] for host in hosts) else 'at least '}{rows} row{'s' * (rows > 1)}"
        self._context.note("dropped", amount, quiet=True)
        if self._context.hosts.index == 0:
            each = ", ".join(
                f"{sum(host['left'])} on host {i}" for i, host in enumerate(hosts) if host["left"]
            )
            self._context.warn(
                f"dropped {amount} ({each}): at the end of the data, not every host had another full batch"
            )


@functools.lru_cache(256)
def _digest(shapes: _Shapes) -> bytes:
    return hashlib.blake2b(repr(sorted(shapes)).encode(errors="replace"), digest_size=8).digest()


def _rest(first: OfferedBatch, batches: ChunkQueue) -> tuple[list[OfferedBatch], bool]:
    """Read the remaining batches, and return them with whether the data ended.

    The reading is limited in number and in time, since the data may be endless or slow.
    """
    left = [first]
    with contextlib.suppress(TimeoutError, PipelineError):
        while len(left) < _MOST_BATCHES_COUNTED:
            if (chunk := batches.get(_SECONDS_FOR_A_BATCH)) is None:
                return left, True
            left += chunk.rows()
    return left, False


def _rows(batch: OfferedBatch) -> int:
    if batch.key.members is not None:
        return len(batch.key.members)
    return next((shape[0] for _, _, shape in batch.shapes if shape), 1)


def _difference(hosts: list[dict[str, str]]) -> str:
    first = hosts[0]
    for index, other in enumerate(hosts):
        for path in {**first, **other}:
            if first.get(path) != other.get(path):
                return (
                    f"the hosts' batches differ: {trees.field_name(path)} is "
                    f"{first.get(path, 'absent')} on host 0 and {other.get(path, 'absent')} on host {index}; "
                    "pad or pack to one shape"
                )
    return "the batch is short, and does not divide among a host's devices"
