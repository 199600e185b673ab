"""`rewritten` changes the stages of a pipeline, those of the pipelines inside it included."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from pipeline.definition.declaration import Declaration
from pipeline.definition.nodes import Definition, Stage

D = TypeVar("D", bound=Declaration)


def rewritten(declaration: D, change: Callable[[Stage], Stage | None]) -> D:
    """`declaration` with each stage in it, at any depth, replaced by `change(stage)` or left out for `None`.

    The stages that stay keep their names, and so their random numbers.
    """
    if isinstance(declaration, Definition):
        declaration = declaration.with_fixed_names()
    changes: dict[str, Any] = {}
    for option in declaration.options():
        value = getattr(declaration, option)
        if isinstance(value, Declaration):
            changes[option] = rewritten(value, change)
        elif isinstance(value, tuple) and any(isinstance(member, Declaration) for member in value):
            members = [rewritten(member, change) for member in value]
            kept = [change(member) if isinstance(member, Stage) else member for member in members]
            changes[option] = [member for member in kept if member is not None]
    return dataclasses.replace(declaration, **changes) if changes else declaration
