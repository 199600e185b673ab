"""A fact in a reader's identity that is too costly to work out each time a run opens."""

from __future__ import annotations

from typing import Any, NamedTuple


class DataChange(NamedTuple):
    """How data differs from what a run began with. Unless it is `certain`, the data may be only a copy."""

    message: str
    certain: bool


class Contents:
    """Stands for the contents of a source's data. Its methods may block, and are thread-safe."""

    def prepare(self) -> None:
        """Begin, in the background, the work that `stored` needs. A run that will save itself calls it."""

    def stored(self) -> Any:
        """What a position or checkpoint keeps, in msgpack values. A later call may know more."""
        raise NotImplementedError

    def change_since(self, stored: Any) -> DataChange | None:
        """How the data differs from that which gave `stored`, or `None` if it is the same."""
        raise NotImplementedError

    def signature(self) -> str:
        """A quick digest that differs whenever the data does. It may differ for a copy too."""
        raise NotImplementedError
