"""Decides which of a program's tensors are traced, and writes down why."""

from __future__ import annotations

import linecache
from collections.abc import Sequence
from fnmatch import fnmatchcase

from pipeline.tracing.nodes import JaxprNode, is_recomputed
from pipeline.tracing.options import TraceOptions
from pipeline.tracing.placement import is_inexact, is_measurable
from pipeline.tracing.primitives import level_of
from pipeline.tracing.program import Program
from pipeline.tracing.report import Report, Tensor


def build_report(program: Program, options: TraceOptions, devices: Sequence[str] = ()) -> Report:
    marked = options.tracepoints and any(node.operation.primitive == "tracepoint" for node in program.nodes)
    tensors = []
    for node, position in program.tensors():
        aval = node.avals[position]
        shape, dtype = tuple(getattr(aval, "shape", ())), str(getattr(aval, "dtype", aval))
        verdict = _judge(node, position, options, marked)
        tensors.append(Tensor(node.tensor_name(position), shape, dtype, node.operation, *verdict))
    files = sorted({tensor.operation.file for tensor in tensors if tensor.operation.file})
    return Report(
        fingerprint=program.fingerprint,
        mode=options.mode or "norm",
        statistics=options.measured,
        threshold=options.threshold,
        devices=tuple(devices),
        tensors=tuple(tensors),
        sources={file: "".join(linecache.getlines(file)) for file in files},
    )


def _judge(node: JaxprNode, position: int, options: TraceOptions, marked: bool) -> tuple[bool, str]:
    aval, name, primitive = node.avals[position], node.tensor_name(position), node.operation.primitive
    if not is_measurable(aval):
        return False, "not an array of numbers"
    if not aval.size:
        return False, "empty"
    if pattern := _match(name, options.exclude) or _match(primitive, options.exclude_primitives):
        return False, f'excluded by "{pattern}"'
    if options.op_range and not options.op_range[0] <= node.operation.index <= options.op_range[1]:
        return False, "outside op_range"
    if options.include or options.include_primitives:
        pattern = _match(name, options.include) or _match(primitive, options.include_primitives)
        return (True, f'included by "{pattern}"') if pattern else (False, "matches no include pattern")
    if is_recomputed(node):
        return False, "recomputed by remat"
    if marked:
        return (True, "tracepoint") if primitive == "tracepoint" else (False, "not a tracepoint")
    if not aval.shape and not options.scalars:
        return False, "scalar"
    level = level_of(primitive) if is_inexact(aval) else 7
    return (True, f"level {level}") if level <= options.level else (False, f"needs level {level}")


def _match(name: str, patterns: Sequence[str]) -> str | None:
    return next((pattern for pattern in patterns if fnmatchcase(name, pattern)), None)
