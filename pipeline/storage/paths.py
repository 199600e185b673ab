"""`local_path` keeps a URL from being taken for the name of a local folder."""

from __future__ import annotations

import os
import re
from pathlib import Path

from pipeline.errors import DefinitionError

# One slash is enough, because `Path` turns "s3://bucket" into "s3:/bucket".
_URL = re.compile(r"([A-Za-z][\w+.:-]*):/+(?:[^/]*@)?([^?]*)")


class NotLocal(DefinitionError, ValueError):
    """A URL was given where only a local or mounted file system will do."""


def local_path(path: str | os.PathLike[str], what: str) -> Path:
    """`path` with `~` expanded and without `file://`. Any other URL is refused, and no file is touched.

    `what` is the path's purpose in the error message, such as "a run folder".
    """
    text = re.sub(r"^file:(//|(?=/))", "", os.fspath(path))
    if url := _URL.match(text):
        # The message leaves out the URL's password and query, which may be secret.
        raise NotLocal(
            f"cannot use {url[1]}://{url[2]} as {what}: "
            "give a path to a local or mounted folder, not to a URL"
        )
    return Path(text).expanduser()
