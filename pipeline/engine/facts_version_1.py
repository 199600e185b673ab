"""The facts about code and `args` that format 1 stored, worked out anew to check a run of that format."""

from __future__ import annotations

import types
from collections.abc import Iterator
from typing import Any

from pipeline.definition.fingerprint.code import Code
from pipeline.definition.references import innermost, reachable
from pipeline.engine.facts import digest, fact_name, plain

CODE, VALUE = ".code", ".#value"
_TUPLE_DEPTH = 3


def code_facts(owner: str, code: Code) -> Iterator[tuple[str, Any]]:
    """`owner` is the start of the names of the facts of the code's stage."""
    # A source that reads other pipelines put their labels in front of the names of their facts.
    labels = owner.removesuffix(code.stage.rpartition("/")[2])
    for option, value in code.options.items():
        if option not in ("init", "class", "items"):
            yield fact_name(owner, option), plain(value)
        if callable(value) and option not in ("class", "items"):
            if own := _code_digest(value):
                yield f"{owner}.{option}{CODE}", own
            functions, values = reachable(value)
            if functions:
                used = digest([_code_facts(each.__code__) for each in functions])
                yield f"{labels}what {code.stage}.{option} uses{CODE}", used
            for label, each in values.items():
                if (glimpse := _glimpse(each, _TUPLE_DEPTH)) is not None:
                    yield f"{labels}{label}{VALUE}", digest(glimpse)


def _glimpse(value: Any, depth: int) -> Any:
    """Enough of a number, a text or a tuple of them to see that it has changed. Other things give `None`."""
    kind = type(value)
    if issubclass(kind, int | float):
        return hex(value) if issubclass(kind, int) else float.hex(value)
    if not issubclass(kind, str | bytes | tuple) or not depth:
        return None
    if issubclass(kind, tuple):
        return [len(value), *(_glimpse(item, depth - 1) for item in value[:: len(value) // 32 + 1])]
    return [len(value), ascii(value[:: len(value) // 65536 + 1])]


def _code_digest(function: Any) -> str | None:
    function = innermost(function)
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    defaults = [getattr(function, name, None) for name in ("__defaults__", "__kwdefaults__")]
    return code and digest([_code_facts(code), plain(defaults)])


def _code_facts(code: types.CodeType) -> list[Any]:
    constants = [
        _code_facts(each) if isinstance(each, types.CodeType) else plain(each) for each in code.co_consts
    ]
    return [code.co_code, code.co_names, constants]
