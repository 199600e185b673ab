"""The `pipectl` command."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator, Sequence

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run `pipectl` with `argv`, by default the process's own arguments, and return its exit status."""
    try:
        with _loading():
            from pipeline.cli import program

            arguments = program.parse(argv)
        return arguments if isinstance(arguments, int) else program.execute(arguments)
    except KeyboardInterrupt:  # It came while modules were loading, before there was a handler.
        return 130


@contextlib.contextmanager
def _loading() -> Iterator[None]:
    """Modules make no garbage worth the collector's time, which would be a tenth of the time to start."""
    with contextlib.ExitStack() as afterwards:
        if gc.isenabled() and not gc.get_freeze_count():
            gc.disable()
            # Thawed objects count as old, so the first collection does not go through them all either.
            for step in (gc.enable, gc.unfreeze, gc.freeze):
                afterwards.callback(step)
        yield
