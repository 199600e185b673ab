"""`RUN@STEP` and `RUN@best` name one of the checkpoints in the run folder `RUN`."""

from __future__ import annotations

import contextlib
import os
import re
from typing import Literal, NamedTuple

from pipeline.storage.bucket import BucketPath
from pipeline.storage.paths import AnyPath, Location, locate

_ADDRESS = re.compile(r"(.+)@([0-9][0-9_]{0,23}|best)/?", re.DOTALL)


class Address(NamedTuple):
    """A run's folder, and the checkpoint `at` a step or the best one. Without `at`, it is the newest."""

    folder: Location
    at: int | Literal["best"] | None = None

    @classmethod
    def of(cls, path: AnyPath) -> Address:
        """Parse `path`. A folder that exists is taken as it is, even if its name ends like an address."""
        whole = locate(path, "a run folder")
        match = _ADDRESS.fullmatch(path.url if isinstance(path, BucketPath) else os.fspath(path))
        with contextlib.suppress(OSError):  # Whoever reads the folder reports that.
            match = None if match is None or whole.exists() else match
        if match is None:
            return cls(whole)
        folder = locate(match[1], "a run folder")
        return cls(folder, "best" if match[2] == "best" else int(match[2].replace("_", "")))

    def __str__(self) -> str:
        return str(self.folder) if self.at is None else f"{self.folder}@{self.at}"
