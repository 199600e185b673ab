"""Lists stored arrays, such as a checkpoint's, and reads them, or the parts that this host's devices need."""

from __future__ import annotations

import collections
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pipeline.checkpoint.store import WEIGHTS, Checkpoint, reading
from pipeline.device.placement import put, staging_array
from pipeline.device.weights import chunks, version_1
from pipeline.device.weights.chunks import Region, SavedLeaf
from pipeline.device.weights.outline import filled, pruned
from pipeline.errors import CheckpointError, did_you_mean
from pipeline.storage.paths import Location

_GROUP_BYTES = 32 << 20  # Small arrays are read together, up to this much, since each request takes time.


class Wanted(NamedTuple):
    """How to restore an array. Without `dtype` it keeps the saved one; without `sharding` it is NumPy."""

    shape: tuple[int, ...]
    dtype: Any = None
    sharding: Any = None


class _Target(NamedTuple):
    """An array to read: the dtype to give it, and the shards that this host needs, or the whole."""

    leaf: SavedLeaf
    dtype: Any
    sharding: Any
    regions: Sequence[Region]


class StoredWeights:
    """Arrays that are stored in chunks. A subclass implements `_fill`, which reads a part of a chunk.

    Attributes:
        name: How messages call them.
        leaves: Each array's shape and dtype, by its dotted path. Listing them reads no file.
        outline: That of the state, or `None` if it holds other classes than dicts, lists and tuples.
    """

    def __init__(self, name: str, place: Location, leaves: dict[str, SavedLeaf], outline: Any) -> None:
        self.name = name
        self._place = place
        self.leaves = leaves
        self.outline = outline

    def leaf(self, path: str) -> SavedLeaf:
        """The array at `path`. Raises `CheckpointError` if there is none."""
        if path in self.leaves:
            return self.leaves[path]
        inner = next((own for own in self.leaves if path.endswith(f".{own}")), None)
        hint, advice = did_you_mean(path, self.leaves), " (to fill a part of the state, give only)"
        if inner is not None:
            hint, advice = "", f'it has "{inner}", so give into="{path[: -len(inner) - 1]}" beside its path'
        raise CheckpointError(f'the state has "{path}", which {self.name} lacks; {hint:.400}{advice}')

    def like(self, paths: Collection[str]) -> Any:
        """The state with only the shapes and dtypes of the arrays at `paths`. It needs an `outline`."""
        if self.outline is None:
            raise CheckpointError(
                f"the state in {self.name} holds objects of your own classes, so it needs a state of the "
                "same structure to fill: give init as well, or like to load_state"
            )
        kept = set(paths)
        shapes = (self.leaf(path).abstract for path in self.leaves if path in kept)
        narrow = (each.update(dtype=_on_device(each.dtype)) for each in shapes)
        return filled(pruned(self.outline, (path in kept for path in self.leaves)), narrow)

    def check_files(self) -> None:
        """Check what loading does not."""

    def read(self, path: str, dtype: Any) -> Any:
        """One array as NumPy, in `dtype`. A PRNG key gives its data."""
        leaf = self.leaf(path)
        return self._load([_Target(leaf, dtype, None, [leaf.whole])])[0]

    def require_fit(self, wanted: Mapping[str, Wanted]) -> None:
        """Raise `CheckpointError` if an array is missing or has another shape. It reads nothing."""
        for path, like in wanted.items():
            self._target(path, like)

    def load(self, wanted: Mapping[str, Wanted]) -> list[Any]:
        """Load the arrays at the paths in `wanted`. Raises `CheckpointError` if one does not fit.

        One host must have called `check_files`, which is all the checking that version 1 gets.
        """
        targets = [self._target(path, like) for path, like in wanted.items()]
        return [
            jax.random.wrap_key_data(array, impl=target.leaf.key) if target.leaf.key else array
            for target, array in zip(targets, self._load(targets), strict=True)
        ]

    def _target(self, path: str, like: Wanted) -> _Target:
        leaf = self.leaf(path)
        saved = leaf.abstract
        if saved.shape != like.shape:
            raise CheckpointError(
                f'the state\'s "{path}" has shape {like.shape}, but {saved.shape} in {self.name}'
            )
        if (
            like.dtype is not None
            and (leaf.key or chunks.is_key(like))
            and str(saved.dtype) != str(like.dtype)
        ):
            raise CheckpointError(f'the state\'s "{path}" is {like.dtype}, but {saved.dtype} in {self.name}')
        dtype = _on_device(jnp.dtype(leaf.dtype) if leaf.key or like.dtype is None else like.dtype)
        if like.sharding is None:
            return _Target(leaf, dtype, None, [leaf.whole])
        indices = like.sharding.addressable_devices_indices_map(leaf.shape).values()
        return _Target(
            leaf, dtype, like.sharding, [*{chunks.as_region(each, leaf.shape) for each in indices}]
        )

    def _load(self, targets: Sequence[_Target]) -> list[Any]:
        return [array for group in _groups(targets) for array in self._load_group(group)]

    def _load_group(self, targets: Sequence[_Target]) -> list[Any]:
        """Read the shards into memory, and send them to the devices before the next group is read."""
        shards = [{region: staging_array(_shape(region), t.dtype) for region in t.regions} for t in targets]
        jobs = []
        for target, own in zip(targets, shards, strict=True):
            needs: dict[tuple[int, ...], dict[Region, Any]] = collections.defaultdict(dict)
            for region, shard in own.items():
                for index in target.leaf.chunks_in(region):
                    needs[index][region] = shard
            jobs += [(target.leaf, index, each) for index, each in needs.items()]
        chunks.for_each_file(self._place, lambda job: self._read_chunk(*job), jobs)
        return jax.block_until_ready(list(map(_assembled, targets, shards)))  # type: ignore[no-any-return]

    def _read_chunk(self, leaf: SavedLeaf, index: tuple[int, ...], shards: Mapping[Region, Any]) -> None:
        """Read what `shards` need of one chunk, and copy the values there."""
        place = leaf.region_of(index)
        parts = [chunks.overlap(place, region) for region in shards]
        chunk = staging_array(leaf.chunks, jnp.dtype(leaf.dtype))
        self._fill(leaf, index, chunk, [chunks.view(chunk, place, part) for part in parts])
        for (region, shard), part in zip(shards.items(), parts, strict=True):
            values = _converted(chunks.view(chunk, place, part), shard.dtype, self._naming(leaf))
            chunks.view(shard, region, part)[...] = values

    def _fill(self, leaf: SavedLeaf, index: tuple[int, ...], chunk: Any, parts: Sequence[Any]) -> None:
        """Read at least `parts`, which are views of `chunk`, the chunk of `leaf` at `index`."""
        raise NotImplementedError

    def _naming(self, leaf: SavedLeaf) -> str:
        return f'the state\'s "{leaf.path}" in {self.name}'


class SavedState(StoredWeights):
    """The weights in a checkpoint. Whatever is read is checked, and `Damaged` says that it has changed.

    Attributes:
        description: What the snapshot put in the checkpoint's record.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._folder, self.description = checkpoint.weights
        self._by_orbax = "format" not in self.description
        self._is_checked = False
        stored = self.description["leaves"]
        leaves = {
            path: SavedLeaf(**{"name": str(number), **leaf, "shape": tuple(leaf["shape"])})
            for number, (path, leaf) in enumerate(
                zip(distinct(e["path"] for e in stored), stored, strict=True)
            )
        }
        super().__init__(
            f"the checkpoint {checkpoint.folder}", self._folder, leaves, self.description["outline"]
        )

    def check_files(self) -> None:
        """Check what loading does not: that every file is there, and the contents of all but the chunks."""
        if self._is_checked:
            return
        leaves = () if self._by_orbax else self.leaves.values()
        read_later = {f"{WEIGHTS}/{leaf.file(i)}" for leaf in leaves for i in leaf.chunks_in(leaf.whole)}
        self._checkpoint.verify(read_later)
        self._is_checked = True

    def _load(self, targets: Sequence[_Target]) -> list[Any]:
        return self._load_version_1(targets) if self._by_orbax else super()._load(targets)

    def _fill(self, leaf: SavedLeaf, index: tuple[int, ...], chunk: Any, parts: Sequence[Any]) -> None:
        spans = list(map(np.lib.array_utils.byte_bounds, parts))
        first = (min(start for start, _ in spans) - chunk.ctypes.data) // leaf.block
        last = (max(stop for _, stop in spans) - 1 - chunk.ctypes.data) // leaf.block
        data = chunk.reshape(-1).view(np.uint8)[first * leaf.block : (last + 1) * leaf.block]
        with reading(self._checkpoint.folder):
            count = (self._folder / leaf.file(index)).read_into(data, first * leaf.block)
        sums = [0, *leaf.sums_of(index)]
        if count < len(data) or chunks.running_sums(data, len(data), sums[first]) != [sums[last + 1]]:
            raise self._checkpoint.corrupt(f"{WEIGHTS}/{leaf.file(index)}")

    def _load_version_1(self, targets: Sequence[_Target]) -> list[Any]:
        """Have Orbax load each array onto its devices, or into memory if it must be converted."""
        found = {
            leaf.name: jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=sharding)
            if sharding is not None and all(leaf.shape) and dtype == jnp.dtype(leaf.dtype)
            else np.empty(leaf.shape, jnp.dtype(leaf.dtype))
            for leaf, dtype, sharding, _ in targets
        }
        if stored := {name: like for name, like in found.items() if like.size}:
            with reading(self._checkpoint.folder):
                found |= version_1.restore(self._folder, stored)
        arrays = []
        for leaf, dtype, sharding, _ in targets:
            array = _converted(found.pop(leaf.name), dtype, self._naming(leaf))
            arrays.append(array if sharding is None or isinstance(array, jax.Array) else put(array, sharding))
        return arrays


def distinct(paths: Iterable[str]) -> list[str]:
    """Number the repeats among `paths`, such as that of `{"a.b": 1, "a": {"b": 2}}`."""
    seen: collections.Counter[str] = collections.Counter()
    names = []
    for path in paths:
        seen[path] += 1
        names.append(path if seen[path] == 1 else f"{path}#{seen[path]}")
    return names


def _on_device(dtype: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)


def _shape(region: Region) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in region)


def _groups(targets: Sequence[_Target]) -> Iterator[list[_Target]]:
    group: list[_Target] = []
    total = 0
    for target in targets:
        size = sum(math.prod(_shape(region)) for region in target.regions) * target.dtype.itemsize
        if group and total + size > _GROUP_BYTES:
            yield group
            group, total = [], 0
        group.append(target)
        total += size
    yield group


def _assembled(target: _Target, shards: Mapping[Region, Any]) -> Any:
    shape = target.leaf.shape
    if target.sharding is None:
        return shards[target.leaf.whole]
    return jax.make_array_from_callback(
        shape, target.sharding, lambda index: shards[chunks.as_region(index or (), shape)]
    )


def _converted(array: Any, dtype: Any, what: str) -> Any:
    """Cast `array` to `dtype`. Floats may be rounded; any other change raises `CheckpointError`."""
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        real = array if jnp.issubdtype(dtype, jnp.complexfloating) else array.real
        converted = real.astype(dtype)
        if jnp.issubdtype(array.dtype, jnp.inexact) and jnp.issubdtype(dtype, jnp.inexact):
            changed = (np.isfinite(array) & ~np.isfinite(converted)) | ((real != array) & ~np.isnan(array))
        else:
            changed = (converted.real.astype(array.dtype) != array) | ((converted < 0) != (array < 0))
    if changed.any():
        wider = (
            " or set JAX_ENABLE_X64=1" if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype else ""
        )
        raise CheckpointError(
            f"{what} is {array.dtype} and holds {array[changed][0]}, which {dtype} cannot hold; "
            f"ask for a dtype that can{wider}"
        )
    return np.asarray(converted)
