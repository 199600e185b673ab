"""`status.json` holds a run's latest figures, for other processes to read during the run and afterwards.

Where attempts can overlap, each writes `status/ATTEMPT.json` instead, and readers take the highest number.
"""

from __future__ import annotations

import json
import math
import os
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pipeline.engine.stats.meters import RunStats, StageStats, Verdict
from pipeline.engine.stats.mixtures import SourceStats
from pipeline.errors import DataError
from pipeline.events.graphs import GraphNode
from pipeline.storage.paths import Location

FORMAT = 1
FILE = "status.json"
_BY_ATTEMPT = "status"
BUCKET_SECONDS = 5.0
"""How often the file is written in a bucket."""
_GONE_SECONDS = 2.5
_SILENT_SECONDS = 15.0
_SILENT_IN_BUCKET_SECONDS = 60.0


class StatusFile(NamedTuple):
    """The contents of `status.json`.

    `recent` has each stage's rates over the last second or so, and `updated` is a Unix time. A `remote` file
    is in a bucket, so its process may be on any machine, and `listed_in` has the segments of each of its
    lists of lost records.
    """

    stats: RunStats
    recent: Mapping[str, Mapping[str, float]]
    graph: Sequence[GraphNode]
    process: int
    updated: float
    remote: bool = False
    listed_in: Mapping[str, Any] | None = None

    @property
    def state(self) -> str:
        """The run's status; or for one that stopped writing without ending, "killed" or "silent"."""
        age = time.time() - self.updated
        # A fresh file is believed, since its process may be on another machine.
        if self.stats.status != "running" or age < _GONE_SECONDS:
            return self.stats.status
        if self.remote:
            return "running" if age < _SILENT_IN_BUCKET_SECONDS else "silent"
        try:
            os.kill(self.process, 0)
        except ProcessLookupError:
            return "killed"
        except PermissionError:
            pass
        return "running" if age < _SILENT_SECONDS else "silent"


def figures_between(before: RunStats, now: RunStats) -> dict[str, dict[str, float]]:
    """Each stage's rates and shares of time between two snapshots."""
    seconds = max(now.seconds - before.seconds, 1e-9)
    return {
        name: {
            "items_per_second": max(0, stage.items_out - old.items_out) / seconds,
            "queue_depth": stage.queued,
            "busy": (stage.busy_seconds - old.busy_seconds) / seconds / stage.workers,
            "input_wait": (stage.input_wait_seconds - old.input_wait_seconds) / seconds,
            "output_wait": (stage.output_wait_seconds - old.output_wait_seconds) / seconds,
        }
        for name, stage in now.stages.items()
        if (old := before.stages.get(name)) is not None
    }


def write_status(
    folder: Location,
    attempt: int | None,
    stats: RunStats,
    recent: Mapping[str, Mapping[str, float]],
    graph: Sequence[GraphNode],
    listed_in: Mapping[str, Any] | None,
) -> None:
    """Write `status.json` atomically, so that a reader sees the old file or the new one, never a part."""
    # JSON has no NaN or infinity.
    metrics = {tag: value if math.isfinite(value) else str(value) for tag, value in stats.metrics.items()}
    facts = {"format": FORMAT, "process": os.getpid(), "updated": time.time(), "recent": recent}
    if listed_in:
        facts["listed_in"] = listed_in
    text = json.dumps({**facts, "graph": graph, "stats": {**stats.as_dict(), "metrics": metrics}})
    (folder / (FILE if attempt is None else f"{_BY_ATTEMPT}/{attempt:09d}.json")).put(text.encode())


def read_status(folder: Location) -> StatusFile | None:
    """Read the `status.json` in `folder`. Returns `None` if no run has started there."""
    path = folder / FILE
    try:
        if names := [name for name in (folder / _BY_ATTEMPT).names() if re.fullmatch(r"\d{9}\.json", name)]:
            path = folder / _BY_ATTEMPT / max(names)
        stored = json.loads(path.read_bytes())
        if stored["format"] != FORMAT:
            raise DataError(f"{path} has format {stored['format']}, and this release reads {FORMAT}")
        graph = [GraphNode(*node) for node in stored["graph"]]
        process, updated = int(stored["process"]), float(stored["updated"])
        stats, listed_in = _stats(stored["stats"]), stored.get("listed_in")
        return StatusFile(stats, stored["recent"], graph, process, updated, folder.remote, listed_in)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error}") from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise DataError(f"{path} is not a run's status: {error}") from None


def _stats(stored: dict[str, Any]) -> RunStats:
    del stored["format"]
    stored["metrics"] = {tag: float(value) for tag, value in stored["metrics"].items()}
    stored["stages"] = {name: StageStats(**stage) for name, stage in stored["stages"].items()}
    stored["verdict"] = stored["verdict"] and Verdict(**stored["verdict"])
    stored["mixtures"] = {
        name: {label: SourceStats(**source) for label, source in sources.items()}
        for name, sources in stored.get("mixtures", {}).items()
    }
    return RunStats(**stored)
