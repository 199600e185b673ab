"""`SavedLeaf`: how one array of a state is cut into the chunks of a Zarr array, and how those are checked."""

from __future__ import annotations

import functools
import itertools
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from pipeline.storage.bucket import REQUESTS, in_parallel
from pipeline.storage.paths import Location

CHUNK_BYTES = 8 << 20
BLOCK_BYTES = 1 << 18
"""The least of a chunk that can be read and checked."""

_MOST_PARTS = 64  # An axis is not cut by a larger prime, which would leave very small chunks.
T = TypeVar("T")
R = TypeVar("R")
Region = tuple[tuple[int, int], ...]
"""A part of an array: where it starts and stops on each axis."""


class SavedLeaf(NamedTuple):
    """One array in a checkpoint.

    Attributes:
        path: Its dotted path in the state.
        shape: The shape of what is stored. A PRNG key is stored as its data, which has one more axis.
        dtype: The name of the stored dtype.
        key: For a PRNG key, the name of its generator.
        name: Its folder among the weights.
        chunks: The shape of a chunk.
        block: The bytes in a block.
        sums: For each chunk in turn, its CRC-32 up to the end of each block, as little-endian uint32.
    """

    path: str
    shape: tuple[int, ...]
    dtype: str
    key: str | None
    name: str = ""
    chunks: tuple[int, ...] = ()
    block: int = 0
    sums: bytes = b""

    @property
    def abstract(self) -> jax.ShapeDtypeStruct:
        """The shape and dtype that the array had in the state."""
        if self.key:
            return jax.ShapeDtypeStruct(self.shape[:-1], jax.random.key_dtype(self.key))
        return jax.ShapeDtypeStruct(self.shape, jnp.dtype(self.dtype))

    @property
    def whole(self) -> Region:
        return tuple((0, size) for size in self.shape)

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunks) * int(jnp.dtype(self.dtype).itemsize)

    def chunks_in(self, region: Region) -> Iterator[tuple[int, ...]]:
        """The index in the grid of each chunk that holds a part of `region`."""
        axes = zip(region, self.chunks, strict=True)
        return itertools.product(*(range(start // size, -(-stop // size)) for (start, stop), size in axes))

    def region_of(self, index: Sequence[int]) -> Region:
        """The place of a chunk. At the array's edge it reaches beyond, and is padded with zeros."""
        return tuple((i * size, (i + 1) * size) for i, size in zip(index, self.chunks, strict=True))

    def file(self, index: Sequence[int]) -> str:
        return f"{self.name}/{'.'.join(map(str, index)) or 0}"

    def sums_of(self, index: Sequence[int]) -> list[int]:
        number = 0
        for i, size, chunk in zip(index, self.shape, self.chunks, strict=True):
            number = number * -(-size // chunk) + i
        blocks = -(-self.chunk_bytes // self.block)
        return np.frombuffer(self.sums, "<u4", blocks, 4 * blocks * number).tolist()  # type: ignore[no-any-return]


def running_sums(data: Any, block: int, before: int = 0) -> list[int]:
    """The CRC-32 up to the end of each block of `data`. `before` is that of the bytes that precede it.

    The last is thus the checksum of the file, and any run of blocks can be checked without the rest.
    """
    blocks = (data[start : start + block] for start in range(0, len(data), block))
    return list(itertools.accumulate(blocks, lambda crc, each: zlib.crc32(each, crc), initial=before))[1:]


@functools.lru_cache(1024)
def chunk_shape(shape: tuple[int, ...], shard: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    """Cut a shard's longest axes until a chunk is small enough, so that any other mesh reads little extra.

    No chunk may lie across two shards, so an axis that is split among devices is cut only into equal parts.
    """
    chunks = [max(1, size) for size in shard]

    def cut(axis: int) -> int:
        size = chunks[axis]
        if shard[axis] == shape[axis]:
            return -(-size // 2)
        return next((size // parts for parts in range(2, _MOST_PARTS) if not size % parts), size)

    while math.prod(chunks) * itemsize > CHUNK_BYTES:
        if not (axes := [axis for axis, size in enumerate(chunks) if cut(axis) < size]):
            break
        longest = max(axes, key=chunks.__getitem__)
        chunks[longest] = cut(longest)
    return tuple(chunks)


def as_region(index: Sequence[slice], shape: Sequence[int]) -> Region:
    return tuple(each.indices(size)[:2] for each, size in zip(index, shape, strict=True))


def overlap(one: Region, other: Region) -> Region:
    return tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(one, other, strict=True))


def view(array: Any, holds: Region, part: Region) -> Any:
    """A view of `part` in `array`, which holds the region `holds`."""
    axes = zip(part, holds, strict=True)
    return array[(*(slice(start - first, stop - first) for (start, stop), (first, _) in axes), ...)]


def for_each_file(folder: Location, work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Call `work` for each item, on few enough threads that their chunks take little memory."""
    return in_parallel(work, items, REQUESTS if folder.remote else 2)


def is_key(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jax.dtypes.prng_key))


def raw(array: Any) -> Any:
    """Return the integer data of a PRNG key. Any other array is returned unchanged."""
    return jax.random.key_data(array) if is_key(array) else array
