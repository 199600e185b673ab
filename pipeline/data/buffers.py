"""Large arrays come from a pool of buffers that are used again, since a fresh one costs more than a copy.

An array from the pool is its holder's to keep. Every view of it refers to one `Lease`, and the buffer goes
back only when that is collected. JAX, Arrow and PyTorch all hold such a reference while they read the memory.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import operator
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from runners.process.arena import Arena

Array = np.ndarray[Any, Any]

SMALLEST = 128 << 10
"""Below this many bytes, the allocator itself reuses memory."""

SMALLEST_ROW = 2 << 10

IDLE_BYTES, IDLE_BUFFERS, IDLE_SECONDS = 2 << 30, 256, 10.0
"""The limits on the buffers that wait to be used again."""

_PAGE = 4096


@dataclasses.dataclass(eq=False, repr=False)
class HostBuffer:
    """A block of memory that starts on a page, so that a device can take it as it is."""

    memory: Array
    address: int
    arena: Arena | None = None
    """Set if worker processes can write to the block. It is then at `offset` in the arena."""
    offset: int = 0
    idle_since: float = 0.0
    process: int = dataclasses.field(default_factory=os.getpid)
    on_free: dict[object, Callable[[], object]] = dataclasses.field(default_factory=dict)
    """What to call, latest first, before the memory is given up."""

    @property
    def reused(self) -> bool:
        return self.idle_since > 0

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit, modules may be empty already. A fork must not free what its parent still uses.
        if not is_exiting() and os.getpid() == self.process:
            for callback in reversed(self.on_free.values()):
                callback()


class Lease:
    """The base of an array from the pool."""

    __slots__ = ("__array_interface__", "_forks", "_pool", "buffer", "rows")

    def __init__(self, pool: _BufferPool, buffer: HostBuffer, size: int) -> None:
        self.buffer = buffer
        self.rows: list[Callable[[], Array | None]] = []
        """Weak references to the views that `split_rows` has made."""
        self._pool, self._forks = pool, pool.forks
        self.__array_interface__ = {"data": (buffer.address, False), "shape": (size,), "typestr": "|u1"}

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_exiting():
            return
        if self.buffer.arena is not None and self._forks != self._pool.forks:
            # A fork of this process may still be reading the batch, so its memory is left as it is.
            del self.buffer.on_free[self.buffer.arena]
        else:
            self._pool.give_back(self.buffer)


class _BufferPool:
    """The idle buffers of this process. It keeps some only while a run is open."""

    def __init__(self) -> None:
        self.forks = self.runs = 0
        # Reentrant, because the garbage collector may end a lease at any point.
        self.lock = threading.RLock()
        self._idle: list[HostBuffer] = []
        self._idle_bytes = 0
        self._arena: Callable[[], Arena | None] = lambda: None

    def lease(self, size: int, arena: Arena | None) -> Lease | None:
        with self.lock:
            for buffer in self._idle[::-1]:
                if buffer.arena is arena and size <= len(buffer.memory) <= 2 * size:
                    with contextlib.suppress(ValueError):
                        self._idle.remove(buffer)
                        self._idle_bytes -= len(buffer.memory)
                        return Lease(self, buffer, size)
        fresh = _private(size) if arena is None else _shared(size, arena)
        return None if fresh is None else Lease(self, fresh, size)

    def give_back(self, buffer: HostBuffer) -> None:
        buffer.idle_since = now = time.monotonic()
        with self.lock:
            idle = self._idle
            idle.append(buffer)
            self._idle_bytes += len(buffer.memory)
            while idle and (
                self._idle_bytes > (IDLE_BYTES if self.runs else 0)
                or len(idle) > IDLE_BUFFERS
                or idle[0].idle_since < now - IDLE_SECONDS
            ):
                oldest = idle.pop(0)
                self._idle_bytes -= len(oldest.memory)

    def arena(self) -> Arena | None:
        from runners.process.arena import Arena

        with self.lock, contextlib.suppress(OSError):
            arena = self._arena() or Arena()
            self._arena = weakref.ref(arena)
            return arena
        return None

    def count_run(self, change: int) -> None:
        with self.lock:
            self.runs += change
            if not self.runs:
                self._idle, self._idle_bytes = [], 0

    def before_fork(self) -> None:
        self.lock.acquire()
        self.forks += 1

    def in_child(self) -> None:
        self._idle, self._idle_bytes = [], 0
        self._arena = lambda: None
        self.lock.release()


_pool = _BufferPool()
os.register_at_fork(
    before=_pool.before_fork, after_in_parent=_pool.lock.release, after_in_child=_pool.in_child
)


def _address(array: Array) -> int:
    return array.__array_interface__["data"][0]  # type: ignore[no-any-return]


def _private(size: int) -> HostBuffer:
    size += -size % _PAGE
    block = np.empty(size + _PAGE, np.uint8)
    memory = block[-_address(block) % _PAGE :][:size]
    return HostBuffer(memory, _address(memory))


def _shared(size: int, arena: Arena) -> HostBuffer | None:
    if (block := arena.allocate(size)) is None:
        return None
    memory = np.frombuffer(arena.map, np.uint8, len(block), block.start)
    return HostBuffer(
        memory, _address(memory), arena, block.start, on_free={arena: lambda: arena.free(block)}
    )


@contextlib.contextmanager
def reusing() -> Iterator[None]:
    """Keep buffers for reuse during the block. The idle ones are freed when the last such block ends."""
    _pool.count_run(1)
    try:
        yield
    finally:
        _pool.count_run(-1)


def shared_arena() -> Arena | None:
    """The memory that this process shares with its workers, or `None` if the system gives it none."""
    return _pool.arena()


def is_large_row(value: Any) -> bool:
    """Whether `value` is an array of numbers that costs more to copy than to keep track of."""
    return (
        type(value) is np.ndarray
        and value.nbytes >= SMALLEST_ROW
        and value.dtype.kind in "biufcV"
        and value.dtype.isnative
        and value.dtype.names is None
        and value.ndim > 0
    )


def empty(shape: Sequence[int], dtype: Any, arena: Arena | None = None) -> Array:
    """As `numpy.empty`, but from the pool if it is large. It lies in `arena` if that has room."""
    dtype = np.dtype(dtype)
    size = math.prod(shape) * dtype.itemsize
    lease = _pool.lease(size, arena) if size >= SMALLEST and _pool.runs and not dtype.hasobject else None
    return np.empty(shape, dtype) if lease is None else np.ndarray(shape, dtype, np.asarray(lease))


def lease_of(array: Any) -> Lease | None:
    """The lease that `array` is a view of, if it is from the pool."""
    while isinstance(array, np.ndarray):
        array = array.base
    return array if type(array) is Lease else None


def split_rows(array: Array) -> list[Array]:
    """A view of each row of an array that `empty` gave. `stack` joins neighbours again without a copy."""
    rows = list(array)
    if (lease := lease_of(array)) is not None:
        lease.rows = list(map(weakref.ref, rows))
    return rows


def stack(rows: Sequence[Any]) -> Array | None:
    """`numpy.stack`, or `None` unless the rows are all like the first, which `is_large_row`."""
    first = rows[0]
    # A missing value would match the dead reference of a row that nobody wrote.
    if set(map(type, rows)) != {np.ndarray}:
        return None
    if (lease := lease_of(first)) is not None:
        at = (_address(first) - lease.buffer.address) // first.nbytes
        made = lease.rows[at : at + len(rows)]
        if len(made) == len(rows) and all(map(operator.is_, map(operator.call, made), rows)):
            # If these rows are in a second field too, that one must get a copy.
            lease.rows[at] = lambda: None
            return np.ndarray((len(rows), *first.shape), first.dtype, np.asarray(lease), at * first.nbytes)
    if not all(row.shape == first.shape and row.dtype == first.dtype for row in rows):
        return None
    batch = empty((len(rows), *first.shape), first.dtype)
    np.concatenate(rows, out=batch.reshape(-1, *first.shape[1:]))
    return batch


def gather(array: Array, index: Array) -> Array:
    """`array[index]`, for a C-contiguous array and an index of rows."""
    if len(index) * array[:1].nbytes < SMALLEST:
        return array.take(index, axis=0)
    if index.min() < -len(array) or index.max() >= len(array):
        raise IndexError(f"an index is out of bounds for {len(array)} rows")
    # In its default mode, `take` fills an array of its own and then copies that to `out`.
    return array.take(index, axis=0, out=empty((len(index), *array.shape[1:]), array.dtype), mode="wrap")


def concatenate(arrays: Sequence[Array]) -> Array:
    """`numpy.concatenate`, for arrays of one dtype."""
    first = arrays[0]
    return np.concatenate(arrays, out=empty((sum(map(len, arrays)), *first.shape[1:]), np.result_type(first)))
