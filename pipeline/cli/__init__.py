"""The `pipectl` command."""

from __future__ import annotations

from collections.abc import Sequence

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run `pipectl` with `argv`, by default the process's own arguments, and return its exit status."""
    try:
        from pipeline.cli import program

        return program.main(argv)
    except KeyboardInterrupt:  # It came while modules were loading, before there was a handler.
        return 130
