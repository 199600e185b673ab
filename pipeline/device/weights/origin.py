"""`WeightsOrigin` finds the weights that `restore` names, and says which arrays of a state they fill."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from pipeline.checkpoint.address import Address
from pipeline.checkpoint.catalog import CHECKPOINTS
from pipeline.checkpoint.store import Checkpoint, RunFolder, load_newest
from pipeline.data.trees import matches
from pipeline.definition.context import Hosts
from pipeline.device.options import Restore
from pipeline.device.weights.reading import SavedState, StoredWeights
from pipeline.device.weights.safetensors import INDEX_SUFFIX, SafetensorsWeights
from pipeline.errors import CheckpointError, did_you_mean
from pipeline.formats.safetensors import SUFFIX
from pipeline.storage.paths import Location, locate

T = TypeVar("T")


class WeightsOrigin:
    """A run's checkpoints or a safetensors file, of which only the description has been read.

    Raises `CheckpointError` if there are no weights. With `hosts`, all of them must make one together.

    Attributes:
        newest: The weights that `load` tries first.
        checksums: Those of the path and of the weights, which a resume compares.
    """

    def __init__(self, restore: Restore, hosts: Hosts | None = None) -> None:
        self._restore = restore
        self._checkpoints: Iterator[Checkpoint] = iter(())
        place, at = locate(restore.path, "weights"), None
        if file := _safetensors_at(place):
            self.newest: StoredWeights = (weights := SafetensorsWeights(file))
            checksum = weights.checksum
            if hosts and hosts.broadcast(len(set(hosts.gather(checksum) or ()))) > 1:
                raise CheckpointError(f"{file} is not the same file on all hosts")
        else:
            folder = RunFolder.existing(restore.path)
            checkpoint, place, at = self._agreed(folder.trained(), hosts), folder.path, folder.at
            self.newest, checksum = SavedState(checkpoint), checkpoint.weights_checksum
        part = ascii((restore.only, restore.into)).encode() if restore.is_partial else b""
        where = zlib.crc32(str(Address(place.resolve(), at)).encode(errors="surrogateescape"))
        self.checksums = [zlib.crc32(part, where), zlib.crc32(part, checksum)]

    def _agreed(self, checkpoints: Iterator[Checkpoint], hosts: Hosts | None) -> Checkpoint:
        newest = next(checkpoints)
        if hosts is not None:  # That run may have saved again since another host looked.
            agreed = hosts.broadcast(hosts.reduce(newest.folder.name, min))
            while newest.folder.name != agreed:
                newest = next(checkpoints)
        self._checkpoints = itertools.chain([newest], checkpoints)
        return newest

    def load(self, read: Callable[[StoredWeights], T]) -> T:
        """Return `read(weights)`. If a run's checkpoint proves to be damaged, the one before it is tried."""
        if isinstance(self.newest, SafetensorsWeights):
            with self.newest.unchanged():
                return read(self.newest)
        self._checkpoints, checkpoints = itertools.tee(self._checkpoints)
        return load_newest(checkpoints, lambda checkpoint: read(SavedState(checkpoint)))

    def like(self, weights: StoredWeights) -> Any:
        """The state that `weights` make by themselves, with only shapes and dtypes."""
        state = weights.like(self.chosen(weights))
        for name in reversed(self._prefix.split(".")[:-1]):
            state = {name: state}
        return state

    def chosen(self, weights: StoredWeights) -> list[str]:
        """The paths in `weights` that `only` asks for."""
        paths = [self._prefix + path for path in weights.leaves]
        return list(self.stored_paths(paths, weights.name).values())

    def stored_paths(self, paths: Sequence[str], holder: str = "the state") -> dict[int, str]:
        """For each of a state's `paths` that is to be filled, its number, and its path among the weights."""
        prefix, only = self._prefix, self._restore.patterns
        inside = [path for path in paths if path.startswith(prefix)]
        if prefix and not inside:
            hint = did_you_mean(prefix[:-1], {path[: path.find(".", len(prefix) - 1)]: 0 for path in paths})
            raise CheckpointError(
                f'into is "{prefix[:-1]}", but {holder} has nothing inside that; {hint:.400}'
            )
        for pattern in only:
            if not any(matches(path, pattern) for path in inside):
                hint = did_you_mean(pattern, inside)
                raise CheckpointError(f'only has "{pattern}", which matches nothing in {holder}; {hint:.400}')
        return {
            number: path.removeprefix(prefix)
            for number, path in enumerate(paths)
            if path.startswith(prefix) and (not only or any(matches(path, pattern) for pattern in only))
        }

    @property
    def _prefix(self) -> str:
        return f"{self._restore.into}." if self._restore.into else ""


def _safetensors_at(place: Location) -> Location | None:
    """The safetensors file or index that `place` is or holds, or `None` if it may be a run's folder."""
    try:
        names = place.names()
        if not names:
            return place if place.name.endswith((SUFFIX, INDEX_SUFFIX)) or place.is_file() else None
    except OSError as error:
        raise CheckpointError(f"{place} cannot be read: {error}") from None
    if CHECKPOINTS in names:
        return None
    indexes = [name for name in names if name.endswith(INDEX_SUFFIX)]
    found = indexes or [name for name in names if name.endswith(SUFFIX) and not name.startswith(".")]
    if len(found) > 1:
        raise CheckpointError(f"{place} holds both {found[0]} and {found[1]}; name the one to read")
    return place / found[0] if found else None
