"""The live display. All text goes in as `Text`, which rich never reads as markup."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from pipeline.cli import wording
from pipeline.cli.messages import printable
from pipeline.cli.progress import Progress

_BAR_WIDTH = 24


def display(ticks: Iterator[Progress]) -> None:
    """Redraw at each tick, below whatever else is printed, and clear the display at the end."""
    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=sys.stdout.isatty())
    # A terminal that has gone away must not end the run.
    with contextlib.suppress(OSError), live:
        for progress in ticks:
            live.update(_screen(progress, console.width), refresh=True)


def _screen(progress: Progress, width: int) -> RenderableType:
    top = Table.grid(padding=(0, 1))
    total = progress.now.total
    bar = [ProgressBar(total, progress.done, min(_BAR_WIDTH, width // 4))] if total else []
    top.add_row(*bar, _cell(progress.headline(), "bold"))
    header, *rows = progress.stage_rows()
    stages = Table(box=None, header_style="dim", pad_edge=False)
    for i, title in enumerate(header):
        stages.add_column(title, justify="right" if 0 < i < len(header) - 1 else "left")
    for row in rows:
        stages.add_row(*map(_cell, row))
    metrics = Table.grid()
    if progress.now.metrics:
        metrics.add_row(Text(wording.metrics(progress.now), no_wrap=False, overflow="fold"))
    return Group(top, stages, metrics)


def _cell(text: str, style: str = "") -> Text:
    return Text(printable(text, one_line=True), style, no_wrap=True, overflow="ellipsis")
