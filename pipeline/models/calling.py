"""Calling a model's functions, and putting their failures and results into words."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from pipeline.definition import trees
from pipeline.definition.keys import Key
from pipeline.errors import PipelineError, StageError, describe_exception


def call_model(function: Callable[[], Any], key: Key | None) -> Any:
    """Call JAX, and blame a failure on the batch."""
    try:
        return function()
    except PipelineError:
        raise
    except Exception as error:
        raise StageError(describe_exception(error), key=key) from error


def describe(tree: Any) -> str:
    """The dtype and shape of each leaf."""
    leaves = [f"{path} {leaf.dtype}{list(leaf.shape)}" for path, leaf in trees.leaves(tree)]
    return ", ".join(leaves) or "nothing"


def kind_of(value: Any) -> str:
    """What a function returned, for a message."""
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    if isinstance(value, Mapping):
        return f"a dict with the keys {list(value)!s:.100}"
    if hasattr(value, "shape"):
        return f"an array of shape {value.shape}" if value.shape else "a single number"
    return "None" if value is None else f"a {type(value).__name__}"
