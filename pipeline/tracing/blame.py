"""`Blame`: where a NaN or an infinity came from."""

from __future__ import annotations

import dataclasses
import math

from pipeline.errors import first_few
from pipeline.tracing.report import Operation, format_type

_SHOWN = 4


@dataclasses.dataclass(frozen=True)
class Operand:
    """An input of the blamed operation. `min` and `max` are of its finite values, and None without any."""

    shape: tuple[int, ...]
    dtype: str
    min: float | None
    max: float | None
    zeros: int
    nans: int
    infs: int

    def __str__(self) -> str:
        parts = []
        if self.min is not None:
            parts.append(f"{self.min:.6g}" if self.min == self.max else f"{self.min:.6g} to {self.max:.6g}")
        counts = {"zero": self.zeros, "NaN": self.nans, "inf": self.infs}
        parts += [f"{n} of {math.prod(self.shape)} {kind}" for kind, n in counts.items() if n]
        return f"{format_type(self.dtype, self.shape)}: {', '.join(parts) or 'empty'}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Blame:
    """Where a NaN or an infinity came from. `explain` returns one, and it prints as a short report.

    Attributes:
        operation: The operation that made the first non-finite value on the way to `outputs`.
        kind: What it made: "nan" or "inf".
        code: The text of its source line.
        inputs: A summary of each of its inputs, with `shape`, `dtype`, `min`, `max`, `zeros`, `nans` and
            `infs`.
        outputs: The names of the function's results that are not finite.
        constant: Whether the operation did not compute the value, but was given it as a constant.
        became_nan: If it made an infinity that later turned into NaN, the operation where that happened.
        iteration: If it is in a loop, the iteration, counted from 0.
        rows: The rows of the batch without which the fault goes away, if they were searched for and found.
        records: In a pipeline, the records that those rows came from.
        step: In a pipeline, the training step.

    Example:
        blame = explain(jnp.sqrt, -1.0)
        print(blame.kind, blame.operation.where)
    """

    operation: Operation
    kind: str
    code: str
    inputs: tuple[Operand, ...]
    outputs: tuple[str, ...]
    constant: bool = False
    became_nan: Operation | None = None
    iteration: int | None = None
    rows: tuple[int, ...] = ()
    records: tuple[str, ...] = ()
    step: int | None = None

    @property
    def row(self) -> int | None:
        """The row that is the cause, where there is exactly one."""
        return self.rows[0] if len(self.rows) == 1 else None

    def __str__(self) -> str:
        operation = self.operation
        value = "NaN" if self.kind == "nan" else "an infinity"
        if operation.primitive == "input":
            lines = [f'the argument "{operation.name}" already held {value}']
        else:
            act = f"a constant brought in {value}" if self.constant else f"{operation.primitive} made {value}"
            lines = [f"{act} in the {operation.direction} pass, at {operation.where}"]
            lines += [f"    {self.code}"] if self.code else []
            loop = "" if self.iteration is None else f", in iteration {self.iteration}"
            lines.append(f"  operation: {operation.name}{loop}")
        lines += [f"  input {position}: {operand}" for position, operand in enumerate(self.inputs)]
        if turn := self.became_nan:
            lines.append(f"  became NaN: in {turn.primitive} ({turn.direction}), at {turn.where}")
        lines.append(f"  reached: {first_few(self.outputs, _SHOWN)}")
        if self.rows:
            lines.append(f"  cause: row{'s' * (self.row is None)} {str(list(self.rows))[1:-1]} of the batch")
        lines += [f"  record: {record}" for record in self.records]
        return ("" if self.step is None else f"step {self.step}: ") + "\n".join(lines)
