"""Values of `Reader.identity` and `Operator.identity` that the engine works out when it needs them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class Lazy:
    """A fact that is costly to find, such as a digest of all the data.

    `compute` is called at most once a run: when the run resumes, or else when it first saves a position.
    `stamp` is cheap evidence that nothing has changed, such as a digest of modification times. A resume that
    finds the same stamp keeps the stored value, and does not call `compute`.
    """

    compute: Callable[[], Any]
    stamp: Any = None


@dataclasses.dataclass(frozen=True)
class Version1:
    """A fact that only format 1 stored. `compute` is called only to resume a run of that format."""

    compute: Callable[[], Any]


@dataclasses.dataclass(frozen=True)
class Code:
    """A node's functions or objects by option, and the `args` that they get. The engine fingerprints them."""

    functions: Mapping[str, Any]
    args: Mapping[str, Any]
