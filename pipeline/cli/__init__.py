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
    """Pause the garbage collector while modules load. It would take a tenth of the time to start."""
    with contextlib.ExitStack() as afterwards:
        if gc.isenabled() and not gc.get_freeze_count():
            gc.disable()
            # Freezing and unfreezing makes the new objects old, so the first collection skips them too.
            for step in (gc.enable, gc.unfreeze, gc.freeze):
                afterwards.callback(step)
        yield
