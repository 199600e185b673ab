"""Where a generator leaves its items, so that each is passed on at once yet fast ones travel in bulk."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Iterable
from typing import Any

from pipeline.data.chunk import Stopped
from pipeline.data.copies import NUMBERS, copy_item
from pipeline.sources.indexed import BLOCK_BYTES, BLOCK_ITEMS, BLOCK_SECONDS
from runners import Coordinator, Queue, QueueClosed, size_of

_FEWEST = 8
_END = object()


class Inbox:
    """One producer adds, and one thread takes all that has gathered. It holds a few milliseconds of items.

    Adding takes no lock: the two sides ring a bell only when the other may be asleep.
    """

    def __init__(self, coordinator: Coordinator, copies_objects: bool) -> None:
        self._copies_objects = copies_objects
        self.arrived: Queue[None] = Queue()
        self.emptied: Queue[None] = Queue()
        coordinator.attach(self.arrived)
        coordinator.attach(self.emptied)
        self._items: list[Any] = []
        self._capacity = self._next_capacity = _FEWEST
        self._added_bytes = self._taken_bytes = 0
        self.halted = self._wanted = self._blocked = False
        self._filling_since = time.perf_counter()

    def add(self, items: Iterable[Any]) -> bool:
        """Add each item as it comes, until the inbox is `halted` or may be full. Returns whether that is so.

        The producer then waits on `emptied` while `is_full`.
        """
        gathered, items = self._items, itertools.chain(items, (_END,))
        number, heavy = None, False
        while (room := self._capacity - len(gathered)) > 0:
            # This is the whole cost of an item, so it is counted by `islice` and a run of numbers is let by.
            for item in itertools.islice(items, room):
                if type(item) is not number:
                    if item is _END:
                        return False
                    if type(item) in NUMBERS:
                        number = type(item)
                    else:
                        item = copy_item(item, self._copies_objects)
                        self._added_bytes += size_of(item)
                        heavy = self._added_bytes - self._taken_bytes > BLOCK_BYTES
                gathered.append(item)
                if self._wanted:
                    self._wanted = False
                    _ring(self.arrived)
                if self.halted or heavy:
                    return True
        return True

    def is_full(self) -> bool:
        now = time.perf_counter()
        if not self._blocked:
            quick = now - self._filling_since < BLOCK_SECONDS
            self._next_capacity = (
                min(BLOCK_ITEMS, 2 * self._capacity) if quick else max(_FEWEST, self._capacity // 2)
            )
        self._blocked = True
        if self._items:
            return True
        self._blocked, self._capacity, self._filling_since = False, self._next_capacity, now
        return False

    def take(self, timeout: float | None) -> list[Any] | None:
        """What has gathered, or `None` at the end. The producer's failure is raised after its items."""
        while True:
            self._wanted = True
            if self._items:
                break
            try:
                self.arrived.get_blocking(timeout)
            except BaseException as error:
                if self.arrived.cancelled:
                    raise Stopped from None
                if self._items:
                    break
                if isinstance(error, QueueClosed | TimeoutError):
                    return None
                raise
            if not self._items:
                return []
        self._wanted, self._taken_bytes = False, self._added_bytes
        items = self._items[:]
        del self._items[: len(items)]
        if self._blocked:
            _ring(self.emptied)
        return items

    def halt(self) -> None:
        """Make `add` return after its next item, and `take` now, perhaps with no items."""
        self.halted = True
        _ring(self.arrived)

    def close(self) -> None:
        self.arrived.cancel()
        self.emptied.cancel()


def _ring(bell: Queue[None]) -> None:
    if not len(bell):
        with contextlib.suppress(QueueClosed):
            bell.put_nowait(None)
