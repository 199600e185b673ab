"""The account of where a NaN or an infinity came from."""

from __future__ import annotations

import dataclasses
import math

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
    """`operation` made the first "nan" or "inf" (`kind`) on the way to the non-finite `outputs`.

    `code` is the text of its line, and `constant` says that it was given the value as a constant. If it made
    an infinity that later turned into NaN, `became_nan` is where. `iteration` counts its earlier runs in a
    loop. `rows` are the rows of the batch without which the fault goes away, and `records` say where a
    pipeline read them.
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
        operation, value = self.operation, "NaN" if self.kind == "nan" else "an infinity"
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
        more = f" and {len(self.outputs) - _SHOWN} more" if len(self.outputs) > _SHOWN else ""
        lines.append(f"  reached: {', '.join(self.outputs[:_SHOWN])}{more}")
        if self.rows:
            lines.append(f"  cause: row{'s' * (self.row is None)} {str(list(self.rows))[1:-1]} of the batch")
        lines += [f"  record: {record}" for record in self.records]
        return ("" if self.step is None else f"step {self.step}: ") + "\n".join(lines)
