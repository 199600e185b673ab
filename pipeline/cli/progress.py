"""A run's progress: a live display on a terminal, and a line now and then anywhere else."""

from __future__ import annotations

import collections
import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from pipeline.cli import wording
from pipeline.cli.messages import printable, say
from pipeline.engine.stats.meters import RunStats

_TICK = 0.25
_RATE_TICKS = 20
_FIRST_LINE = 2.0
_LONGEST_SILENCE = 60.0
_BAR_WIDTH = 24


class Progress:
    """The latest figures, and those of a few seconds before, which give the rates."""

    def __init__(self, unit: str) -> None:
        self._unit = unit
        self._seen: collections.deque[RunStats] = collections.deque(maxlen=_RATE_TICKS)

    def add(self, stats: RunStats) -> None:
        self._seen.append(stats)

    @property
    def now(self) -> RunStats:
        return self._seen[-1]

    @property
    def done(self) -> int:
        return self._done(self.now)

    def _done(self, stats: RunStats) -> int:
        return stats.steps if self._unit == "step" else stats.items

    def _per_second(self, change: float) -> float:
        return max(0.0, change) / max(self.now.seconds - self._seen[0].seconds, 1e-9)

    def headline(self) -> str:
        total = self.now.total
        speed = self._per_second(self.done - self._done(self._seen[0]))
        parts = [f"{self._unit} {self.done:,}" + (f" of {total:,}" if total else ""), wording.rate(speed)]
        parts.append(wording.duration(self.now.seconds))
        if total and speed and total > self.done:
            parts.append(f"{wording.duration((total - self.done) / speed)} left")
        if self.now.rejected:
            parts.append(f"{self.now.rejected:,} set aside")
        return ", ".join(parts)

    def stage_rows(self) -> Iterator[tuple[str, ...]]:
        yield "stage", "items", "rate", "busy", "queued", ""
        before, now = self._seen[0], self.now
        for name, stage in now.stages.items():
            old = before.stages.get(name, stage)
            speed = self._per_second(stage.items_out - old.items_out)
            share = f"{min(1.0, self._per_second(stage.busy_seconds - old.busy_seconds) / stage.workers):.0%}"
            notes = ", ".join(stage.notes.values())
            yield name, f"{stage.items_out:,}", wording.rate(speed), share, f"{stage.queued:,}", notes


@contextlib.contextmanager
def reporting(stats: Callable[[], RunStats], unit: str, *, prints: bool, verbose: bool) -> Iterator[None]:
    """Show progress until the block ends. A run that `prints` its rows gets lines, never a display."""
    ended = threading.Event()
    progress = Progress(unit)
    progress.add(stats())

    def ticks() -> Iterator[Progress]:
        while not ended.wait(_TICK):
            progress.add(stats())
            yield progress

    def report() -> None:
        if prints or not sys.stderr.isatty() or os.environ.get("TERM") in ("dumb", "unknown"):
            _log(ticks(), _FIRST_LINE if verbose else _LONGEST_SILENCE)
        elif not ended.wait(_TICK):
            _display(ticks())

    thread = threading.Thread(target=report, name="pipectl progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _log(ticks: Iterator[Progress], longest: float) -> None:
    """Print a line at doubling intervals, of at most `longest` seconds."""
    due = _FIRST_LINE
    for progress in ticks:
        if (seconds := progress.now.seconds) >= due:
            due = seconds + min(seconds, longest)
            say("; ".join(filter(None, [progress.headline(), wording.metrics(progress.now)])))


def _display(ticks: Iterator[Progress]) -> None:
    """Redraw at each tick, below whatever else is printed, and clear the display at the end."""
    # Imported here, so that the first batch does not wait for it.
    from rich.console import Console
    from rich.live import Live

    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=sys.stdout.isatty())
    # A terminal that has gone away must not end the run.
    with contextlib.suppress(OSError), live:
        for progress in ticks:
            live.update(_screen(progress, console.width), refresh=True)


def _screen(progress: Progress, width: int) -> Any:
    """All text goes in as `Text`, which rich never reads as markup."""
    from rich.console import Group
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    def cell(text: str, style: str = "") -> Text:
        return Text(printable(text, one_line=True), style, no_wrap=True, overflow="ellipsis")

    top = Table.grid(padding=(0, 1))
    total = progress.now.total
    bar = [ProgressBar(total, progress.done, min(_BAR_WIDTH, width // 4))] if total else []
    top.add_row(*bar, cell(progress.headline(), "bold"))
    header, *rows = progress.stage_rows()
    stages = Table(box=None, header_style="dim", pad_edge=False)
    for i, title in enumerate(header):
        stages.add_column(title, justify="right" if 0 < i < len(header) - 1 else "left")
    for row in rows:
        stages.add_row(*map(cell, row))
    metrics = Table.grid()
    if progress.now.metrics:
        metrics.add_row(Text(wording.metrics(progress.now), no_wrap=False, overflow="fold"))
    return Group(top, stages, metrics)
