"""A `Journal` records choices that depended on timing, so that a resumed run can make them again.

A stage that holds items back (`shuffle_buffer`, `bucket`, a half-consumed batch) resumes by reading its input
again from an earlier position, and needs that input in the same order. A stage whose order depends on timing
therefore stores, in each position, the choices that it has made since.
"""

from __future__ import annotations

import collections
import dataclasses
import threading
from collections.abc import Iterable
from typing import Any


@dataclasses.dataclass(slots=True, eq=False, repr=False)
class JournalEntry:
    """One choice. Entries link forwards only, so those that no mark refers to are freed."""

    choice: Any
    next: JournalEntry | None = None


class Journal:
    """The choices of one stage, in order.

    `replay` is a list that `since` returned in an earlier run. Those choices are `owed`: while any is left,
    the stage must make the choice `owed[0]` next.
    """

    def __init__(self, replay: Iterable[Any] = ()) -> None:
        self.owed = collections.deque(replay)
        self.last = JournalEntry(None)
        self._lock = threading.Lock()

    def record(self, choice: Any) -> JournalEntry:
        """Record the choice just made, and remove the first choice from `owed`, if it has any."""
        with self._lock:
            if self.owed:
                self.owed.popleft()
            entry = self.last.next = JournalEntry(choice)
            self.last = entry
        return entry

    def since(self, entry: JournalEntry) -> list[Any]:
        """The choices made after `entry`, then those still owed."""
        choices = []
        with self._lock:
            while entry.next is not None:
                entry = entry.next
                choices.append(entry.choice)
            return choices + list(self.owed)
