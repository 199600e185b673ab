"""A dump: one call's program, inputs, outputs and health counts, in a folder of its own."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pipeline.tracing.archive import write_json
from pipeline.tracing.calls import TracedCall
from pipeline.tracing.interpreter import compile_side_run
from pipeline.tracing.measuring import Measurer
from pipeline.tracing.moments import HEALTH
from pipeline.tracing.options import TraceOptions
from pipeline.tracing.program import Program
from pipeline.tracing.report import stored_form
from pipeline.tracing.results import Measured, Trace
from pipeline.tracing.selection import build_report
from pipeline.tracing.trees import named_arguments, named_leaves, save_leaves


class Dumper:
    def __init__(self, fn: Callable[..., Any], program: Program) -> None:
        self._fn, self._program = fn, program
        everything = build_report(program, TraceOptions(include="*"))
        self._report = dataclasses.replace(everything, mode="health", statistics=HEALTH)
        self.probe = Measurer(program, self._report)
        self.side_run = compile_side_run(program, self.probe, self.probe.finish)

    def begin(self, root: Path, call: TracedCall) -> Path:
        """Stores what is known before the call, which may donate its arguments or fail."""
        folder = _new_folder(root)
        (folder / "program.txt").write_text(str(self._program.body.jaxpr), encoding="utf-8")
        write_json(folder / "report.json", stored_form(self._report))
        save_leaves(folder / "inputs.npz", named_arguments(self._fn, call.args, call.kwargs))
        return folder

    def end(self, folder: Path, result: Any, table: Any) -> None:
        save_leaves(folder / "outputs.npz", named_leaves(result, "result"))
        trace = Trace(0, self._report, Measured(table, {}))
        counts = {name: {kind: int(count) for kind, count in found.items()} for name, found in trace.items()}
        write_json(folder / "health.json", {"tensors": counts})


def _new_folder(root: Path) -> Path:
    """Made atomically, so that threads and processes can share a root."""
    root.mkdir(parents=True, exist_ok=True)
    taken = [path.name.removeprefix("run-") for path in root.glob("run-*")]
    numbers = itertools.count(max((int(name) for name in taken if name.isdecimal()), default=-1) + 1)
    while True:
        folder = root / f"run-{next(numbers):06}"
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        return folder
