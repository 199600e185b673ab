"""A trace as text: the table of tensors, and the user's source with the values that each line made."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from pathlib import PurePath
from typing import TYPE_CHECKING

from pipeline.tracing.report import Tensor

if TYPE_CHECKING:
    from pipeline.tracing.results import Trace

_CONTEXT = 2


def tensor_table(trace: Trace, *, skipped: bool = False) -> str:
    """One row for each traced tensor, in program order. `skipped` adds the others, and every reason."""
    report = trace.report
    rows = [["op", "tensor", "type", "pass", "line", *report.statistics, ""]]
    for tensor in report.tensors if skipped else report.traced:
        operation = tensor.operation
        line = f"{PurePath(operation.file).name}:{operation.line}" if operation.file else ""
        ran = tensor.name in trace
        values = _numbers(trace[tensor.name]) if ran else [""] * len(report.statistics)
        reason = f"{'traced' if tensor.traced else 'skipped'}: {tensor.reason}" if skipped else ""
        note = "; ".join(filter(None, [reason, _remark(trace, tensor)]))
        rows.append(
            [str(operation.index), tensor.name, tensor.type, operation.direction, line, *values, note]
        )
        if ran and report.devices:
            for device, statistics in trace.per_device(tensor.name).items():
                rows.append(["", f"  {device}", "", "", "", *_numbers(statistics), ""])
    counts = f"{len(report.traced)} of {len(report.tensors)} tensors traced"
    title = f"step {trace.step}, mode {report.mode}, program {report.fingerprint}: {counts}"
    return "\n".join([title, *_align(rows)])


def annotate_source(trace: Trace) -> str:
    """The lines that made traced tensors, with some context, each followed by its tensors and values."""
    files: dict[str, dict[int, list[Tensor]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for tensor in trace.report.traced:
        if tensor.operation.file and tensor.operation.line:
            files[tensor.operation.file][tensor.operation.line].append(tensor)
    return "\n\n".join(_annotate_file(trace, file, made) for file, made in files.items())


def _annotate_file(trace: Trace, file: str, made: dict[int, list[Tensor]]) -> str:
    source = dict(enumerate(trace.report.sources.get(file, "").removesuffix("\n").split("\n"), start=1))
    near = {line + offset for line in made for offset in range(-_CONTEXT, _CONTEXT + 1)}
    shown = (near & source.keys()) | made.keys()
    lines = [file]
    for number in sorted(shown):
        if number - 1 not in shown and len(lines) > 1:
            lines.append("  ...")
        lines.append(f"{number:5}  {source.get(number, '')}".rstrip())
        rows = []
        for tensor in made.get(number, ()):
            values = " ".join(f"{name}={value:.6g}" for name, value in trace.get(tensor.name, {}).items())
            rows.append([tensor.name, tensor.type, values, _remark(trace, tensor)])
        lines += [f"         | {row}" for row in _align(rows)]
    return "\n".join(lines)


def _remark(trace: Trace, tensor: Tensor) -> str:
    if tensor.traced and tensor.name not in trace:
        return "did not run"
    return f"jumped from {trace.jumps[tensor.name][0]:.6g}" if tensor.name in trace.jumps else ""


def _numbers(statistics: dict[str, float]) -> list[str]:
    return [f"{value:.6g}" for value in statistics.values()]


def _align(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
