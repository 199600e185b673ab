"""A library that needs locks or syncs can write through a temporary folder where a file system lacks them."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from pipeline.storage.atomic import sync
from pipeline.storage.locks import flock


def has_locks_and_sync(folder: Path) -> bool:
    """Whether files in `folder` can be locked, and the folder itself synced."""
    with tempfile.TemporaryFile(dir=folder) as probe:
        return flock(probe.fileno()) and sync(folder)


@contextlib.contextmanager
def through_scratch(folder: Path) -> Iterator[Path]:
    """Yield a path in the system's temporary folder, and copy what the block writes there to `folder`."""
    with tempfile.TemporaryDirectory(prefix="pipectl-") as scratch:
        yield (written := Path(scratch, folder.name))
        # `shutil.copytree` also sets permissions and times, which such file systems may refuse too.
        for parent, _, names in os.walk(written):
            (target := folder / Path(parent).relative_to(written)).mkdir()
            for name in names:
                shutil.copyfile(Path(parent, name), target / name)
