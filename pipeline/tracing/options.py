"""`TraceOptions`: what to trace and how often, from code or from `PIPECTL_TRACE`. It loads without JAX."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pipeline.errors import DefinitionError, did_you_mean

VARIABLE = "PIPECTL_TRACE"
STATISTICS = ("norm", "max-abs", "min", "max", "mean", "variance", "size", "sparsity")
Mode = Literal["nan-inf", "norm", "max-abs", "summary", "history", "part-tensor", "full-tensor"]
_MODES = {
    "nan-inf": ("nan", "inf"),
    "norm": ("norm",),
    "max-abs": ("max-abs",),
    "summary": STATISTICS,
    "history": ("norm",),
    "part-tensor": ("norm",),
    "full-tensor": ("norm",),
}
_LISTS = ("statistics", "include", "exclude", "include_primitives", "exclude_primitives")
_SWITCHES = ("scalars", "tracepoints", "per_device", "check_numerics")
_WORDS = dict.fromkeys(("1", "true", "on", "yes"), True) | dict.fromkeys(("0", "false", "off", "no"), False)


@dataclasses.dataclass(kw_only=True)
class TraceOptions:
    """The tracer's settings. A value that is not valid raises `DefinitionError` here, not during the run.

    Args:
        mode: What to record of each tensor: "norm" (the default), "max-abs", "nan-inf" (counts), "summary"
            (several statistics), "history" (the norm, with a warning when it jumps), "part-tensor" (the first
            three entries along each axis) or "full-tensor" (all values).
        every: Trace one step in this many.
        statistics: For "summary", which to take of "norm", "max-abs", "min", "max", "mean", "variance",
            "size" and "sparsity". By default, all.
        threshold: For "history", the change in a norm that counts as a jump, as a multiple of its last value.
        include: Shell patterns, such as "grad/*". Only tensors whose names match are traced, whatever
            `level`, `scalars` and `tracepoints` say.
        exclude: Shell patterns. Tensors whose names match are never traced.
        include_primitives: Like `include`, but for the name of the primitive, such as "reduce_*".
        exclude_primitives: Like `exclude`, but for the name of the primitive.
        op_range: The numbers of the first and the last operation to trace.
        level: How much to trace. 0 is arguments and results; 1 adds matrix products; 2 non-linear functions
            and reductions; 3 arithmetic; 4 max, min and select; 5 slices and gathers; 6 reshapes and casts;
            7 integer and boolean tensors.
        scalars: Whether to trace tensors without axes.
        tracepoints: Whether a program that has tracepoints is traced only at them.
        per_device: Whether to measure each device's part of a tensor too.
        check_numerics: Whether a training state that turns non-finite is followed back to its operation and
            its record. If this is the only option given, no statistics are taken.
    """

    mode: Mode | None = None
    every: int = 1
    statistics: Sequence[str] | str = ()
    threshold: float = 1.0
    include: Sequence[str] | str = ()
    exclude: Sequence[str] | str = ()
    include_primitives: Sequence[str] | str = ()
    exclude_primitives: Sequence[str] | str = ()
    op_range: tuple[int, int] | None = None
    level: int = 3
    scalars: bool = True
    tracepoints: bool = True
    per_device: bool = False
    check_numerics: bool | None = None

    def __post_init__(self) -> None:
        for name in _LISTS:
            given = getattr(self, name)
            items = [given] if isinstance(given, str) else given
            texts = isinstance(items, list | tuple) and all(isinstance(item, str) for item in items)
            self._require(name, texts, "a string or a list of strings")
            object.__setattr__(self, name, tuple(dict.fromkeys(items)))
        for name in _SWITCHES:
            unset = name == "check_numerics" and self.check_numerics is None
            self._require(name, unset or isinstance(getattr(self, name), bool), "true or false")
        self._require("every", type(self.every) is int and self.every >= 1, "a number of steps, 1 or more")
        self._require("level", type(self.level) is int and 0 <= self.level <= 7, "a whole number from 0 to 7")
        positive = type(self.threshold) in (int, float) and self.threshold > 0
        self._require("threshold", positive, "a number above 0")
        if (span := self.op_range) is not None:
            pair = isinstance(span, list | tuple) and [type(end) for end in span] == [int, int]
            self._require("op_range", pair and 0 <= span[0] <= span[1], "[first, last] operation numbers")
            object.__setattr__(self, "op_range", tuple(span))
        self._settle_mode()

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise self._refusal(f'option "{name}" must be {expected}, not {getattr(self, name)!r}', name)

    def _refusal(self, message: str, option: str) -> DefinitionError:
        return DefinitionError(f"trace {message}", option=option)

    def _settle_mode(self) -> None:
        """Fill in the default mode. It stays None if `check_numerics` is all that was asked for."""
        fields = [field for field in dataclasses.fields(TraceOptions) if field.name != "check_numerics"]
        asked = self.check_numerics is None or any(
            getattr(self, each.name) != each.default for each in fields
        )
        if self.mode is None and (self.statistics or (asked and not self.check_numerics)):
            object.__setattr__(self, "mode", "summary" if self.statistics else "norm")
        if self.mode not in (None, *_MODES):
            raise DefinitionError(f'unknown trace mode "{self.mode}"; {did_you_mean(self.mode, _MODES)}')
        if self.statistics and self.mode != "summary":
            raise self._refusal(f'option "statistics" needs mode "summary", not "{self.mode}"', "statistics")
        for name in self.statistics:
            if name not in STATISTICS:
                raise self._refusal(
                    f'has no statistic "{name}"; {did_you_mean(name, STATISTICS)}', "statistics"
                )

    @property
    def measured(self) -> tuple[str, ...]:
        """The names of the statistics that a trace holds."""
        return () if self.mode is None else tuple(self.statistics) or _MODES[self.mode]

    @classmethod
    def from_mapping(cls, options: Mapping[str, Any]) -> TraceOptions:
        """Like the constructor, but an unknown key is a `DefinitionError` that names the nearest one."""
        valid = [field.name for field in dataclasses.fields(cls)]
        for name in options:
            if name not in valid:
                raise DefinitionError(f'unknown trace option "{name}"; {did_you_mean(name, valid)}')
        return cls(**options)

    @classmethod
    def from_environment(cls, declared: TraceOptions | None = None) -> TraceOptions | None:
        """The declared options with those in `PIPECTL_TRACE` laid over them. None means no tracing."""
        text = os.environ.get(VARIABLE, "").strip()
        if not text:
            return declared
        if text.lower() in _WORDS:
            on = declared if declared and (declared.mode or declared.check_numerics) else cls()
            return on if _WORDS[text.lower()] else None
        try:
            given = dict(map(_parse_setting, re.split(r"[\s,]+(?=\w+=)|(?<!,)\s+", text)))
            kept = {f.name: getattr(declared, f.name) for f in dataclasses.fields(cls)} if declared else {}
            if given == {"check_numerics": False} and not kept.get("mode"):
                return None
            if "mode" in given and given["mode"] != "summary":
                kept.pop("statistics", None)
            elif "statistics" in given:
                kept.pop("mode", None)
            return cls.from_mapping(kept | given)
        except DefinitionError as error:
            raise DefinitionError(error.message, where=VARIABLE) from None


def _parse_setting(setting: str) -> tuple[str, Any]:
    name, equals, text = setting.partition("=")
    if not equals:
        return (name, True) if name in _SWITCHES else ("mode", name)
    if name in _LISTS:
        return name, [item.strip() for item in text.split(",") if item.strip()]
    if name in _SWITCHES:
        return name, _WORDS.get(text.lower(), text)
    if name == "op_range":
        return name, [_number(end) for end in re.split("[:,]", text)]
    return name, _number(text)


def _number(text: str) -> int | float | str:
    try:
        return int(text) if text.isdecimal() else float(text)
    except ValueError:
        return text
