"""`Trace`: the statistics and tensors of one traced step, and how they are shown as text."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import did_you_mean
from pipeline.tracing.report import Report, Tensor

_CONTEXT = 2  # Lines of source shown around each annotated one.


class Measured(NamedTuple):
    """The arrays behind a trace, on a device or read from a file.

    `table` has the axes tensor, place (the whole, then each device) and column (the element count, then
    the report's statistics). `previous` is the table of the trace before, in "history" mode.
    """

    table: Any
    tensors: Mapping[str, Any]
    previous: Any = None


class Trace(Mapping[str, dict[str, float]]):
    """The statistics of one traced step: a mapping from each tensor's name to its statistics by name.

    It prints as a table. A tensor in a branch that was not taken is absent. The values stay on the device
    until they are first read, so holding a trace does not wait for the step.

    Args:
        step: The number of the step. It is also an attribute.
        report: A description of every tensor, traced or not. It is also an attribute.
        measured: The arrays that the tracer made. `trace` and `read_traces` fill all three in.

    Example:
        _, found = trace(jnp.tanh, mode="summary")(jnp.ones(3))
        print(found["result"]["mean"])
    """

    def __init__(self, step: int, report: Report, measured: Measured) -> None:
        self.step = step
        self.report = report
        self._measured = measured

    @cached_property
    def _host(self) -> NDArray[Any]:
        return np.asarray(self._measured.table)

    @cached_property
    def _rows(self) -> dict[str, int]:
        return {tensor.name: row for row, tensor in enumerate(self.report.traced) if self._host[row, 0, 0]}

    def _row(self, name: str) -> int:
        if name in self._rows:
            return self._rows[name]
        for tensor in self.report.tensors:
            if tensor.name == name:
                why = f"did not run in step {self.step}" if tensor.traced else f"was skipped: {tensor.reason}"
                raise KeyError(f'"{name}" {why}')
        raise KeyError(f'no tensor is named "{name}"; {did_you_mean(name, self._rows)}')

    def _named(self, columns: NDArray[Any]) -> dict[str, float]:
        return dict(zip(self.report.statistics, columns[1:].tolist(), strict=True))

    def __getitem__(self, name: str) -> dict[str, float]:
        return self._named(self._host[self._row(name), 0])

    def __contains__(self, name: object) -> bool:
        return name in self._rows

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return f"<Trace of step {self.step}: {self.report.mode}, {len(self.report.traced)} tensors>"

    def __str__(self) -> str:
        return tensor_table(self)

    def per_device(self, name: str) -> dict[str, dict[str, float]]:
        """The statistics of each device's part of a tensor, by device. It needs `per_device=True`.

        Args:
            name: The tensor's name.
        """
        if not self.report.devices:
            raise KeyError("this trace has no statistics by device; trace with per_device=True")
        places = zip(self.report.devices, self._host[self._row(name), 1:], strict=True)
        return {device: self._named(columns) for device, columns in places if columns[0]}

    def tensor(self, name: str) -> NDArray[Any]:
        """A tensor's values, in the modes "part-tensor" and "full-tensor".

        Each scan and shard_map around the tensor adds a leading axis.

        Args:
            name: The tensor's name.
        """
        self._row(name)
        if name not in self._measured.tensors:
            raise KeyError(f'mode "{self.report.mode}" keeps no values; use "part-tensor" or "full-tensor"')
        return np.asarray(self._measured.tensors[name])

    @cached_property
    def jumps(self) -> dict[str, tuple[float, float]]:
        """In "history" mode, the old and new norm of each tensor that moved beyond the threshold."""
        if self._measured.previous is None:
            return {}
        before = np.asarray(self._measured.previous)[:, 0, 1].tolist()
        pairs = {name: (before[row], self[name]["norm"]) for name, row in self._rows.items()}
        return {name: pair for name, pair in pairs.items() if _jumped(*pair, self.report.threshold)}


def raw_arrays(trace: Trace) -> Measured:
    """The arrays behind a trace, for storing it. Their layout is not public, so this is no method."""
    return trace._measured


def _jumped(before: float, now: float, threshold: float) -> bool:
    if not math.isfinite(before):
        return False
    # Biases and optimiser moments start at zero, from where any first step is an infinite relative change.
    return not math.isfinite(now) or (before > 0 and abs(now - before) > threshold * before)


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
