"""A YAML document as immutable values that know where they were written, and what its scalars mean."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from pipeline.definition.declaration import Where
from pipeline.errors import DefinitionError

Value = str | int | float | bool | None

# These are compiled on first use, since compiling them all would slow every start.
_VARIABLE = r"\$\{([A-Za-z_]\w*)(?::-((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*))?\}"
_PIECE = rf"{_VARIABLE}|\$\$\{{|\$\{{"
_DIGITS = r"[0-9]+(?:_[0-9]{3})*"
_WHOLE = rf"[-+]?{_DIGITS}"
_BASED = r"0o[0-7]+|0x[0-9a-fA-F]+"
_REAL = rf"[-+]?(\.[0-9]+|{_DIGITS}(\.[0-9]*)?)([eE][-+]?[0-9]+)?"
_LONGEST_NUMBER = 4000
_WORDS: dict[str, Value] = {
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
    **dict.fromkeys((".nan", ".NaN", ".NAN"), math.nan),
    **{sign + word: float(f"{sign}inf") for sign in ("", "+", "-") for word in (".inf", ".Inf", ".INF")},
}


class Origin(NamedTuple):
    """Where a value was written: `where` for messages, and the `folder` that its paths are relative to."""

    where: str
    folder: str

    def refuse(self, message: str) -> DefinitionError:
        return DefinitionError(message, where=self.where)


class Scalar(NamedTuple):
    """Text as it was written. Only a `plain` one, without quotes, can be a number, a boolean or null."""

    text: str
    plain: bool
    origin: Origin


class YamlList(NamedTuple):
    items: tuple[Tree, ...]
    origin: Origin


class YamlEntry(NamedTuple):
    key: Scalar
    value: Tree


class YamlMapping(NamedTuple):
    entries: Mapping[str, YamlEntry]
    origin: Origin

    def with_entry(self, name: str, value: Tree, origin: Origin) -> YamlMapping:
        return self._replace(entries={**self.entries, name: YamlEntry(Scalar(name, True, origin), value)})


Tree: TypeAlias = Scalar | YamlList | YamlMapping


def is_blank(tree: Tree) -> bool:
    """Whether nothing was written after the key."""
    return isinstance(tree, Scalar) and tree.plain and not tree.text


def is_null(tree: Tree) -> bool:
    return isinstance(tree, Scalar) and tree.plain and tree.text in ("", "~", "null", "Null", "NULL")


def shown(tree: Tree) -> str:
    """A value in the words of an error message."""
    if isinstance(tree, Scalar):
        return "nothing" if is_blank(tree) else f'"{tree.text:.60}"'
    return "a list" if isinstance(tree, YamlList) else "a mapping"


def pinpoint(error: DefinitionError) -> None:
    """Move `error` from its declaration's line to that of the option at fault."""
    if isinstance(error.where, Where) and error.option is not None:
        error.where = error.where.options.get(error.option, error.where)


def meaning(scalar: Scalar) -> Value:
    """A scalar's value by YAML 1.2, in which `no` is text and `010` is ten. `10_000` is a number too."""
    text = scalar.text
    if not scalar.plain or len(text) > _LONGEST_NUMBER:
        return text
    if is_null(scalar):
        return None
    if text in _WORDS or text[0].isalpha():
        return _WORDS.get(text, text)
    if re.fullmatch(_WHOLE, text):
        return int(text)
    if re.fullmatch(_BASED, text):
        return int(text, 0)
    return float(text) if re.fullmatch(_REAL, text) else text


class Variables:
    """Fills in `${NAME}` and `${NAME:-default}`. `used` has the values that came from the environment."""

    def __init__(self) -> None:
        self.used: dict[str, str] = {}

    def fill(self, scalar: Scalar) -> Scalar:
        """`scalar` with its variables filled in. Their values are not searched for more variables.

        The result can be a number or a boolean only if the scalar is one variable, without quotes.
        """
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

        text = re.sub(_PIECE, replace, scalar.text)
        return Scalar(
            text, bool(scalar.plain and text and re.fullmatch(_VARIABLE, scalar.text)), scalar.origin
        )
