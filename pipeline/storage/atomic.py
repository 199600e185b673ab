"""Files and folders that appear whole or not at all, and that survive a loss of power."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO

# 524 is Linux's internal ENOTSUPP, which some cluster file systems pass on.
UNSUPPORTED = frozenset({errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, 524})
"""The errors with which network and FUSE file systems say that they lack a feature."""


def sync(path: Path) -> bool:
    """Make a file's bytes or a folder's names durable. Returns false where folders cannot be synced."""
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    except OSError as error:
        if error.errno not in (*UNSUPPORTED, errno.EBADF) or not path.is_dir():
            raise
        return False
    finally:
        os.close(handle)
    return True


def commit(draft: Path, path: Path) -> None:
    """Make `draft`, a file or a folder with all that it holds, durable under the name `path`."""
    for each in [*draft.rglob("*"), draft]:
        sync(each)
    draft.replace(path)
    sync(path.parent)


@contextlib.contextmanager
def replacing(path: Path, *, durable: bool = False) -> Iterator[IO[bytes]]:
    """A new file that takes the place of `path` when the block ends, or is removed if the block raises.

    Until then it is `.NAME.RANDOM.partial`, so any number of writers may replace one file at a time.
    """
    draft = path.with_name(f".{path.name}.{os.urandom(8).hex()}.partial")
    try:
        with draft.open("xb") as file:
            yield file
        if durable:
            commit(draft, path)
        else:
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
