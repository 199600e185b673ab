"""Formats numbers, tables and items for people to read."""

from __future__ import annotations

import reprlib
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from pipeline.cli.messages import printable, show
from pipeline.data import trees
from pipeline.engine.stats.meters import RunStats
from pipeline.engine.stats.status import StatusFile

_FIELDS_NAMED = 48
_METRICS_SHOWN = 8
_VALUES_SHOWN = 8
_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 100
_brief.maxlist = _brief.maxtuple = _VALUES_SHOWN


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def rate(per_second: float) -> str:
    return f"{per_second:,.0f}/s" if per_second >= 100 or not per_second else f"{per_second:.3g}/s"


def size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 999.5:
            return f"{count:.0f} {unit}"
        count /= 1000
    return f"{count:.1f} GB"


def standing(status: StatusFile) -> str:
    """One line on the state and the progress of a run in another process."""
    stats, state = status.stats, status.state
    age = duration(max(0.0, time.time() - status.updated))
    opening = {
        "running": "running for",
        "killed": f"killed {age} ago, after",
        "silent": f"process {status.process} has not reported for {age}, after",
    }.get(state, f"{state} after")
    trains = any(stage.kind == "train" for stage in stats.stages.values())
    done = f"step {stats.steps:,}" if trains else f"item {stats.items:,}"
    parts = [done + (f" of {stats.total:,}" if stats.total else ""), f"{counted(stats.read, 'record')} read"]
    parts += [f"{counted(stats.written, 'row')} written"] * bool(stats.written)
    parts += [f"{stats.rejected:,} set aside"] * bool(stats.rejected)
    parts += [f"{stats.dropped:,} dropped"] * bool(stats.dropped)
    return f"{opening} {duration(stats.seconds)}; {', '.join(parts)}"


def metrics(stats: RunStats) -> str:
    shown = [f"{tag} {value:.4g}" for tag, value in list(stats.metrics.items())[:_METRICS_SHOWN]]
    return printable(", ".join(shown + ["..."] * (len(stats.metrics) > _METRICS_SHOWN)), one_line=True)


def columns(rows: Iterable[Sequence[str]], indent: str = "  ") -> list[str]:
    """Rows of cells, lined up."""
    table = [[printable(cell, one_line=True) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return [(indent + "  ".join(map(str.ljust, row, widths))).rstrip() for row in table]


def show_table(rows: Iterable[Sequence[str]], indent: str = "") -> None:
    for line in columns(rows, indent):
        show(line)


def leaf_type(leaf: Any) -> str:
    """Such as `float32[64, 8]`, `int` or `bytes[512]`."""
    if leaf is None:
        return "missing"
    if hasattr(leaf, "dtype") and hasattr(leaf, "shape"):
        return f"{leaf.dtype}{list(leaf.shape) or ''}"
    return type(leaf).__name__ + (f"[{len(leaf)}]" if isinstance(leaf, list | bytes | bytearray) else "")


def leaf_value(leaf: Any) -> str:
    """A value, cut short."""
    if isinstance(leaf, np.generic):
        return _brief.repr(leaf.item()) if isinstance(leaf, str | bytes) else str(leaf)
    if hasattr(leaf, "__array__") and hasattr(leaf, "shape"):
        array = np.asarray(leaf)
        values = [leaf_value(value) for value in array.flat[:_VALUES_SHOWN]]
        return f"[{', '.join(values + ['...'] * (array.size > _VALUES_SHOWN))}]" if array.ndim else values[0]
    return f"{leaf[:32]!r}..." if isinstance(leaf, bytes) and len(leaf) > 32 else _brief.repr(leaf)


def structure(item: Any, later: Iterable[Any] = ()) -> str:
    """An item's fields and their types, on one line. A missing value's type is sought in `later` items."""
    leaves = list(trees.leaves(item))
    if not leaves:
        return "{}" if isinstance(item, Mapping) else repr(item)
    types = {path: leaf_type(leaf) for path, leaf in leaves[:_FIELDS_NAMED]}
    missing = {path for path, leaf in leaves[:_FIELDS_NAMED] if leaf is None}
    for other in later if missing else ():
        for path, leaf in trees.leaves(other):
            if path in missing and leaf is not None:
                missing.remove(path)
                types[path] = f"{leaf_type(leaf)} or missing"
    named = [f"{path}: {kind}".removeprefix(": ") for path, kind in types.items()]
    more = f" and {counted(len(leaves) - _FIELDS_NAMED, 'more field')}" if len(leaves) > _FIELDS_NAMED else ""
    return ", ".join(named) + more
