"""Keeping several hosts at the same step.

Whatever launches a collective must follow an exchange that every host has taken part in, with nothing
between the two that one host alone could fail at or decide.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import hashlib
import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from pipeline.data import trees
from pipeline.definition.context import ChunkQueue, Context
from pipeline.distributed.host_group import HostGroup
from pipeline.errors import DataError, PipelineError

if TYPE_CHECKING:
    from pipeline.device.transfer import DeviceBatch, Shapes

_COUNTED = 256
_PATIENCE = 2.0


class After(enum.IntFlag):
    """What all hosts do after a step, if any one of them wishes it."""

    SAVE = 1
    FETCH = 2


class Lockstep:
    def __init__(self, hosts: HostGroup, context: Context) -> None:
        self.hosts, self._context = hosts, context

    def exchange(self, value: Any = None) -> list[Any]:
        with self._context.waiting():
            return self.hosts.steps.exchange(value)

    @contextlib.contextmanager
    def taking_part(self) -> Iterator[None]:
        """However the block ends, the other hosts stop at their next exchange."""
        try:
            yield
        except BaseException as error:
            self.hosts.steps.leave(error)
            raise

    def agree(
        self, batch: DeviceBatch | None, feed: ChunkQueue, step: int, fetch: bool = False
    ) -> After | None:
        """Offer this host's batch for `step`, or `None` at the end of its data.

        The answer is `None` if the data has ended for all, and what is left in `feed` has then been reported.
        """
        due = self.hosts.due
        offer = _digest(batch.shapes) if batch is not None and batch.arrays is not None else None
        wish = After.SAVE * (due is not None and due(step)) | After.FETCH * fetch
        offers, wishes = zip(*self.exchange([offer, wish]), strict=True)
        if offer is not None and len(set(offers)) == 1:
            return After(functools.reduce(operator.or_, wishes))
        self._end(batch, feed)
        return None

    def _end(self, batch: DeviceBatch | None, feed: ChunkQueue) -> None:
        rest, ended = ([], True) if batch is None else _rest(batch, feed)
        left = list(map(_rows, rest))
        shapes = {path: f"{dtype} {shape}" for path, dtype, shape in batch.shapes} if batch else {}
        hosts = self.exchange({"left": left, "ended": ended, "shapes": shapes})
        if not any(host["ended"] and len(host["left"]) <= 1 for host in hosts):
            assert batch is not None
            raise DataError(_difference([host["shapes"] for host in hosts]), key=batch.key)
        for keys in filter(None, (each.key.members for each in rest)):
            self._context.drop(keys, "not every host had another full batch", held=True)
        if not (rows := sum(sum(host["left"]) for host in hosts)):
            return
        amount = f"{'' if all(host['ended'] for host in hosts) else 'at least '}{rows} row{'s' * (rows > 1)}"
        self._context.note("dropped", amount)
        if self.hosts.index == 0:
            each = ", ".join(
                f"{sum(host['left'])} on host {i}" for i, host in enumerate(hosts) if host["left"]
            )
            self._context.warn(f"dropped {amount} ({each}): not every host had another full batch")


@functools.lru_cache(256)
def _digest(shapes: Shapes) -> bytes:
    return hashlib.blake2b(repr(sorted(shapes)).encode(errors="replace"), digest_size=8).digest()


def _rest(first: DeviceBatch, feed: ChunkQueue) -> tuple[list[DeviceBatch], bool]:
    """The batches that are left, and whether that is all: the data may be endless, or slow."""
    left = [first]
    with contextlib.suppress(TimeoutError, PipelineError):
        while len(left) < _COUNTED:
            if (chunk := feed.get(_PATIENCE)) is None:
                return left, True
            left += chunk.rows()
    return left, False


def _rows(batch: DeviceBatch) -> int:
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
