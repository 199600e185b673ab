"""Watch a run from another terminal, until it ends: its stages, sources, metrics, changes and errors."""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Iterator

from pipeline.cli import steering, wording
from pipeline.cli.failures import FAILED, UsageError
from pipeline.cli.messages import printable, say, show
from pipeline.engine.stats.status import StatusFile, read_status
from pipeline.storage.paths import Location, locate

_REFRESH = 0.5
_BAR = 10
_CHANGES = 5


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="the run's folder or URL")
    parser.add_argument("--once", action="store_true", help="print the current state once, and exit")


def execute(arguments: argparse.Namespace) -> int:
    folder = locate(arguments.folder, "a run folder")
    status = read_status(folder)
    if not arguments.once and sys.stdout.isatty():
        status = _follow(folder, status)
    if status is None:
        raise UsageError(f'no run has started in "{folder}"')
    for line in _lines(status):
        show(line)
    return FAILED if status.state in ("failed", "incomplete", "killed") else 0


def _follow(folder: Location, status: StatusFile | None) -> StatusFile | None:
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    if status is None:
        say(f'waiting for a run to start in "{folder}"')
    with Live(console=Console(), auto_refresh=False, transient=True) as live:
        while status is None or status.state in ("running", "silent"):
            if status is not None:
                # rich never reads a `Text` as markup.
                text = Text(printable("\n".join(_lines(status))), no_wrap=True, overflow="ellipsis")
                text.stylize("bold", 0, text.plain.index("\n"))
                live.update(text, refresh=True)
            time.sleep(_REFRESH)
            status = read_status(folder)
    return status


def _lines(status: StatusFile) -> Iterator[str]:
    stats, live = status.stats, status.stats.status == "running"
    yield printable(f"{stats.name or 'run'}: {wording.standing(status)}", one_line=True)
    yield ""
    rows = [("stage", "workers", "items", "rate", "busy", "queued", "set aside", "")]
    for name, stage in stats.stages.items():
        recent = status.recent.get(name) if live else None
        seconds = max(stats.seconds, 1e-9)
        busy = min(1.0, recent["busy"] if recent else stage.busy_seconds / stage.workers / seconds)
        rows.append(
            (
                name,
                str(stage.workers),
                f"{stage.items_out:,}",
                wording.rate(recent["items_per_second"]) if recent else "",
                f"{'#' * round(busy * _BAR):.<{_BAR}} {busy:4.0%}",
                f"{stage.queued:,} ({wording.size(stage.queued_bytes)})" if stage.queued else "",
                f"{stage.rejected:,}" if stage.rejected else "",
                ", ".join(stage.notes.values()),
            )
        )
    yield from wording.columns(rows, "")
    if shares := steering.source_shares(stats):
        yield ""
        yield from wording.columns(shares, "")
    if stats.metrics:
        yield ""
        yield from wording.columns([(tag, f"{value:.5g}") for tag, value in stats.metrics.items()], "")
    if changes := steering.changes_and_skips(stats):
        yield ""
        if len(changes) > _CHANGES:
            yield f"the last {_CHANGES} of {len(changes):,} changes and skips; the report has the others"
        yield from wording.columns(changes[-_CHANGES:], "")
    if stats.verdict:
        yield ""
        yield from printable(str(stats.verdict), one_line=True).replace("): ", ")\n  ", 1).splitlines()
    if stats.error:
        yield ""
        yield f"error: {stats.error}"
