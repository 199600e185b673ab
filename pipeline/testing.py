"""Checks for your own sources and stages."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from pipeline.builder import Pipeline

__all__ = ["check_resume"]


def check_resume(
    pipe: Pipeline,
    *,
    resume_with: Pipeline | None = None,
    at: Iterable[int] | None = None,
    ordered: bool = True,
) -> list[Any]:
    """Assert that a pipeline resumes exactly after each of its items, and return the items.

    Each resumed run is saved and resumed again, at once or one item later.

    Args:
        pipe: The pipeline to check. It runs twice for each item, so keep it short.
        resume_with: The same pipeline with other workers or another runner, to resume with.
        at: The numbers of items after which to try. By default, all.
        ordered: If false, the remaining items may come in any order.

    Example:
        from pipeline.testing import check_resume

        assert check_resume(Pipeline(range(6)).filter(lambda x: x % 2)) == [1, 3, 5]
    """
    with pipe.open() as run:
        items = []
        positions = [run.position()]
        for item in run:
            items.append(item)
            positions.append(run.position())
        end = run.position()
    other = resume_with or pipe
    # It may have async functions in place of plain ones.
    differs = resume_with is not None
    for done in range(len(positions)) if at is None else at:
        with other.open(position=positions[done], accept_changes=differs) as run:
            again, tail = run.position(), []
            for item in run:
                tail.append(item)
                again = run.position() if len(tail) == 1 and done % 2 else again
        _compare(tail, items[done:], ordered, f"resuming after {done} items")
        with pipe.open(position=again, accept_changes=differs) as run:
            _compare(
                list(run), tail[done % 2 :], ordered, f"resuming again from a run resumed after {done} items"
            )
    with other.open(position=end, accept_changes=differs) as run:
        _compare(list(run), [], ordered, "resuming at the end")
    return items


def _compare(found: list[Any], expected: list[Any], ordered: bool, what: str) -> None:
    got, wanted = [_comparable(item) for item in found], [_comparable(item) for item in expected]
    if not ordered:
        got, wanted = sorted(got), sorted(wanted)
    for i, (one, other) in enumerate(zip(got, wanted, strict=False)):
        if one != other:
            raise AssertionError(f"{what}, item {i} is {one:.300} but should be {other:.300}")
    if len(got) != len(wanted):
        raise AssertionError(f"{what} gives {len(got)} items but should give {len(wanted)}")


def _comparable(item: Any) -> str:
    if isinstance(item, Mapping):
        fields = (f"{name!r}: {_comparable(item[name])}" for name in sorted(item, key=repr))
        return "{" + ", ".join(fields) + "}"
    if isinstance(item, list | tuple):
        return "[" + ", ".join(map(_comparable, item)) + "]"
    if hasattr(item, "shape") and hasattr(item, "dtype"):
        return f"{item.dtype}{_comparable(np.asarray(item).tolist())}"
    # A dataclass's repr abridges its arrays, and the default repr gives only an address.
    kind = type(item)
    if dataclasses.is_dataclass(kind):
        return kind.__name__ + _comparable({f.name: getattr(item, f.name) for f in dataclasses.fields(kind)})
    if hasattr(item, "__dict__") and repr(item) == object.__repr__(item):
        return kind.__name__ + _comparable(vars(item))
    return repr(item)
