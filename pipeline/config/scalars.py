"""What a scalar means: its variables filled in, then read by YAML 1.2's rules."""

from __future__ import annotations

import math
import os
import re

from pipeline.config.tree import Scalar, is_null

Value = str | int | float | bool | None

_VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)(?::-((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*))?\}")
_PIECE = re.compile(rf"{_VARIABLE.pattern}|\$\$\{{|\$\{{")
_DIGITS = r"[0-9]+(?:_[0-9]{3})*"
_WHOLE = re.compile(rf"[-+]?{_DIGITS}")
_BASED = re.compile(r"0o[0-7]+|0x[0-9a-fA-F]+")
_REAL = re.compile(rf"[-+]?(\.[0-9]+|{_DIGITS}(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_LONGEST_NUMBER = 4000
_WORDS: dict[str, Value] = {
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
    **dict.fromkeys((".nan", ".NaN", ".NAN"), math.nan),
    **{sign + word: float(f"{sign}inf") for sign in ("", "+", "-") for word in (".inf", ".Inf", ".INF")},
}


def meaning(scalar: Scalar) -> Value:
    """`no` is text, `010` is ten and `1e-3` is a number. Beyond YAML 1.2, so is `10_000`."""
    text = scalar.text
    if not scalar.plain or len(text) > _LONGEST_NUMBER:
        return text
    if is_null(scalar):
        return None
    if _WHOLE.fullmatch(text):
        return int(text)
    if _BASED.fullmatch(text):
        return int(text, 0)
    return float(text) if _REAL.fullmatch(text) else _WORDS.get(text, text)


class Variables:
    """Fills in `${NAME}` and `${NAME:-default}`. `used` has the values that came from the environment."""

    def __init__(self) -> None:
        self.used: dict[str, str] = {}

    def fill(self, scalar: Scalar) -> Scalar:
        """Only an unquoted value that is one variable stays plain. What is filled in is left as it is."""
        if "${" not in scalar.text:
            return scalar

        def replace(found: re.Match[str]) -> str:
            name, default = found.groups()
            if found[0] == "$${":
                return "${"
            if name is None:
                raise scalar.origin.refuse(
                    "a variable is written ${NAME} or ${NAME:-default}; write $${ for the characters ${"
                )
            value = os.environ.get(name)
            if default is not None and not value:
                return self.fill(scalar._replace(text=default)).text
            if value is None:
                raise scalar.origin.refuse(
                    f"the environment variable {name} is not set; set it, or write ${{{name}:-default}}"
                )
            self.used[name] = value
            return value

        text = _PIECE.sub(replace, scalar.text)
        return Scalar(text, bool(scalar.plain and text and _VARIABLE.fullmatch(scalar.text)), scalar.origin)
