"""The `pipectl` command."""

from __future__ import annotations

from collections.abc import Sequence

from runners.exports import loading_modules

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run `pipectl` with `argv`, by default the process's own arguments, and return its exit status."""
    try:
        with loading_modules():
            from pipeline.cli import program

            arguments = program.parse(argv)
        return arguments if isinstance(arguments, int) else program.execute(arguments)
    except KeyboardInterrupt:  # It came while modules were loading, before there was a handler.
        return 130
