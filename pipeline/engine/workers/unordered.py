"""Exact positions for a stage that hands on its results as they finish.

Its state lists the inputs that are still to come out, in the order in which they then did come out as far as
that is known, and how many inputs had been read. A resume reads those inputs again, and repeats that order.
"""

from __future__ import annotations

import bisect
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from pipeline.data.chunk import Chunk, Marks, Position
from pipeline.data.journal import Journal
from pipeline.data.position import having_read
from pipeline.engine.workers.fused import Upstream


class _FinishedSpan(NamedTuple):
    start: int
    size: int
    marks: Marks


class Unordered:
    """Tracks spans of the input by the number of their first item, from being read to being handed on."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._journal = Journal()
        self._waiting: dict[int, _FinishedSpan] = {}
        self._frontier: _FinishedSpan | None = None
        self._furthest: _FinishedSpan | None = None
        self._lock = threading.Lock()

    def read(self, chunk: Chunk, start: int) -> None:
        span = _FinishedSpan(start, len(chunk), chunk.marks)
        with self._lock:
            self._frontier = span
            if span.size:
                self._waiting[start] = span

    def replay(
        self, state: Mapping[str, Any], chunks: Iterator[Chunk]
    ) -> tuple[list[tuple[int, Chunk]], Chunk | None]:
        """Read the inputs of `state` again. Returns those still owed, in order, and the last chunk's rest."""
        wanted = sorted((start, start + size, rank) for rank, (start, size) in enumerate(state["owed"]))
        ends = [stop for _, stop, _ in wanted]
        found: list[tuple[int, int, Chunk]] = []
        done, rest = 0, None
        while done < state["read"] and (chunk := next(chunks, None)) is not None:
            size = min(len(chunk), state["read"] - done)
            for start, stop, rank in wanted[bisect.bisect_right(ends, done) :]:
                if start >= done + size:
                    break
                # One item a ticket, since the workers may differ from those that the order was made by.
                for at in range(max(start, done), min(stop, done + size)):
                    found.append((rank, at, chunk.slice(at - done, at - done + 1)))
            self._frontier = _FinishedSpan(done, size, chunk.marks)
            done += size
            rest = chunk.slice(size, len(chunk)) if size < len(chunk) else None
        owed = [(start, chunk) for _, start, chunk in sorted(found, key=lambda entry: entry[:2])]
        self._waiting = {start: _FinishedSpan(start, 1, chunk.marks) for start, chunk in owed}
        return owed, rest

    def hand_on(self, start: int) -> Upstream:
        """The span at `start` comes out next."""
        with self._lock:
            span = self._waiting.pop(start)
            entry = self._journal.record(span)
            later = self._furthest if self._furthest and self._furthest.start > start else None
            self._furthest = later or span

        def upstream(done: int, children: int) -> Position:
            rest = _FinishedSpan(span.start + done, span.size - done, lambda i: span.marks(done + i))
            with self._lock:
                spans = [rest, *self._journal.since(entry), *self._waiting.values()]
                position = self._position([each for each in spans if each.size], children)
            return having_read(position, later.marks(later.size)) if later else position

        return upstream

    def end(self) -> Position | None:
        """The position once everything is out, if anything was read."""
        return self._frontier and self._position([], 0)

    def _position(self, spans: list[_FinishedSpan], children: int) -> Position:
        assert self._frontier is not None
        if not spans:
            return self._frontier.marks(self._frontier.size)
        oldest = min(spans, key=lambda span: span.start)
        owed: list[list[int]] = []
        for span in spans:
            if owed and sum(owed[-1]) == span.start - oldest.start:
                owed[-1][1] += span.size
            else:
                owed.append([span.start - oldest.start, span.size])
        read = self._frontier.start + self._frontier.size - oldest.start
        return {**oldest.marks(0), self._name: {"owed": owed, "read": read, "children": children}}
