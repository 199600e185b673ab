"""Error messages about a model's functions: what they raised, and what they wrongly returned."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from pipeline.data import trees
from pipeline.data.keys import Key
from pipeline.definition.functions import function_name
from pipeline.device.numbers import as_numbers
from pipeline.errors import PipelineError, StageError, describe_exception


def call_model(
    function: Callable[[], Any], key: Key | None, batch: Any = None, stateless: bool = False
) -> Any:
    """Call `function`, and turn its failure into a `StageError` that names the batch `key`.

    Both `batch` and `stateless` are used only to add a hint; see `describe_failure`.
    """
    try:
        return function()
    except PipelineError:
        raise
    except Exception as error:
        raise StageError(describe_failure(error, batch, stateless), key=key) from error


def describe_failure(error: Exception, batch: Any, stateless: bool) -> str:
    """`error` as text, with a hint if the function asked for a text field of `batch`, or had no state."""
    text = describe_exception(error)
    if isinstance(error, KeyError) and error.args:
        for path, leaf in trees.leaves(batch):
            if path and path.rpartition(".")[2] == str(error.args[0]) and as_numbers(leaf) is None:
                return (
                    f'{text}; field "{path}" is not numbers, and text and other objects stay on the host, '
                    "so turn it into numbers first"
                )
    if stateless and "NoneType" in text:
        return f"{text}; the state is None, since no init, state or restore was given"
    return text


def describe_arrays(tree: Any) -> str:
    """The dtype and shape of each leaf."""
    leaves = [f"{path} {leaf.dtype}{list(leaf.shape)}" for path, leaf in trees.leaves(tree)]
    return ", ".join(leaves) or "nothing"


def describe_value(value: Any) -> str:
    """Describe a returned value for an error message, such as "a tuple of 3"."""
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    if isinstance(value, Mapping):
        return f"a dict with the keys {list(value)!s:.100}"
    if hasattr(value, "shape"):
        return f"an array of shape {value.shape}" if value.shape else "a single number"
    return "None" if value is None else f"a {type(value).__name__}"


def wrong_rows(function: Callable[..., Any], outputs: Any, rows: int | None) -> str | None:
    """Return an error message unless each of `outputs` is an array with `rows` rows, and else None."""
    for path, leaf in list(trees.leaves(outputs)) or [("", outputs)]:
        if getattr(leaf, "shape", ())[:1] != (rows,):
            what = f'"{path}" is' if path else "it returned"
            return (
                f"{function_name(function)} must return a value for each of the batch's {rows} rows, "
                f"but {what} {describe_value(leaf)}"
            )
    return None
