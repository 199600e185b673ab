"""The description of a traced program: its tensors, where each comes from, and why it is traced or not."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from functools import cached_property
from typing import Any

FORMAT = 1


@dataclasses.dataclass(frozen=True)
class Operation:
    """One primitive of a traced program. The function's arguments and results count as operations too.

    Attributes:
        index: Its number, in program order.
        name: Its unique name, such as "attention/dot_general_38".
        primitive: The name of the JAX primitive, or "input" or "output".
        scope: The named scopes, jitted functions and control flow around it, joined by "/".
        file: The file of the innermost line of your own code that made it, if that is known.
        line: The number of that line.
        backward: Whether it serves only to compute a gradient.

    Example:
        operation = explain(jnp.sqrt, -1.0).operation
        print(operation.primitive, operation.direction, operation.where)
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
        """The pass that it belongs to: "forward" or "backward"."""
        return "backward" if self.backward else "forward"

    @property
    def where(self) -> str:
        """Its file and line, as text."""
        return f"{self.file}:{self.line}" if self.file else "an unknown line"


@dataclasses.dataclass(frozen=True)
class Tensor:
    """One output of an operation.

    Attributes:
        name: Its name in a `Trace`.
        shape: Its shape.
        dtype: The name of its dtype.
        operation: The operation that makes it.
        traced: Whether the options select it.
        reason: Why it is traced, or why it is skipped.

    Example:
        for tensor in trace(jnp.tanh).report(jnp.ones(3)).tensors:
            print(tensor.name, tensor.type, tensor.reason)
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    operation: Operation
    traced: bool
    reason: str

    @property
    def type(self) -> str:
        """Its dtype and shape, as in "float32[8,3]"."""
        return format_type(self.dtype, self.shape)


@dataclasses.dataclass(frozen=True)
class Report:
    """A description of every tensor in a program, traced or not.

    Attributes:
        fingerprint: A digest of the operations, their wiring, types and scalar constants. Moving code to
            other lines does not change it.
        mode: The mode of tracing.
        statistics: The names of the statistics that are taken.
        threshold: The change in a norm that counts as a jump, in "history" mode.
        devices: The devices that are measured one by one. It is empty without `per_device`.
        tensors: Every tensor, in program order.
        sources: The text of your source files when they were traced, by path.

    Example:
        report = trace(jnp.tanh).report(jnp.ones(3))
        print([tensor.name for tensor in report.traced])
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
        """The tensors that are traced."""
        return tuple(tensor for tensor in self.tensors if tensor.traced)


def stored_form(record: Any) -> dict[str, Any]:
    """A `Report` or a `Blame` as JSON data."""
    return {"format": FORMAT, **dataclasses.asdict(record)}


def restored_report(data: Mapping[str, Any]) -> Report:
    """The `Report` that `stored_form` turned into `data`."""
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
