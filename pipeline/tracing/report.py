"""The description of a traced program: its tensors, where each comes from, and why it is traced or not."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from functools import cached_property
from typing import Any

FORMAT = 1


@dataclasses.dataclass(frozen=True)
class Operation:
    """One primitive of the program, numbered in program order.

    The function's arguments and results count too, with the primitives "input" and "output". `file` and
    `line` are the innermost place in the user's code. `backward` holds for all that serves only a gradient.
    """

    index: int
    name: str
    primitive: str
    scope: str = ""
    file: str | None = None
    line: int | None = None
    backward: bool = False

    @property
    def direction(self) -> str:
        return "backward" if self.backward else "forward"

    @property
    def where(self) -> str:
        return f"{self.file}:{self.line}" if self.file else "an unknown line"


@dataclasses.dataclass(frozen=True)
class Tensor:
    """One output of an operation. `reason` says why it is traced, or why it is skipped."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    operation: Operation
    traced: bool
    reason: str

    @property
    def type(self) -> str:
        return format_type(self.dtype, self.shape)


@dataclasses.dataclass(frozen=True)
class Report:
    """Every tensor of one program.

    `fingerprint` covers the operations, their wiring, types and scalar constants, but not source lines.
    `sources` holds the user's files as they were when traced. `devices` is empty unless traced per device.
    """

    fingerprint: str
    mode: str
    statistics: tuple[str, ...]
    threshold: float
    devices: tuple[str, ...]
    tensors: tuple[Tensor, ...] = dataclasses.field(repr=False)
    sources: Mapping[str, str] = dataclasses.field(repr=False)

    @cached_property
    def traced(self) -> tuple[Tensor, ...]:
        return tuple(tensor for tensor in self.tensors if tensor.traced)


def stored_form(record: Any) -> dict[str, Any]:
    """A `Report` or a `Blame` as JSON data."""
    return {"format": FORMAT, **dataclasses.asdict(record)}


def restored_report(data: Mapping[str, Any]) -> Report:
    tensors = tuple(
        Tensor(**row | {"shape": tuple(row["shape"]), "operation": Operation(**row["operation"])})
        for row in data["tensors"]
    )
    return Report(
        fingerprint=data["fingerprint"],
        mode=data["mode"],
        statistics=tuple(data["statistics"]),
        threshold=data["threshold"],
        devices=tuple(data["devices"]),
        tensors=tensors,
        sources=data["sources"],
    )


def format_type(dtype: str, shape: tuple[int, ...]) -> str:
    return f"{dtype}[{','.join(map(str, shape))}]"
