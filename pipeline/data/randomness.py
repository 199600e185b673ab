"""Random numbers that depend on the seed and on names and indices, never on what ran before."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np

from pipeline.data.keys import Index, Key, as_array, pick

_LARGEST_STORED = 1 << 20


def _digest(salt: tuple[Any, ...]) -> np.ndarray[Any, Any]:
    return np.frombuffer(hashlib.blake2b("\0".join(map(str, salt)).encode(), digest_size=32).digest(), "<u4")


def generator(*salt: int | str) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(_digest(salt)))


def item_generator(seed: int, stage: str, key: Key) -> np.random.Generator:
    """Return the generator that a stage's function gets as `rng` for the item `key`."""
    return generator(seed, stage, key.epoch, *key.record)


def stable(*salt: int | str) -> np.random.RandomState:
    """Return a `RandomState` for draws that stored positions rely on.

    NumPy keeps the streams of that class the same in every release.
    """
    return np.random.RandomState(np.random.PCG64(_digest(salt)))


class Permutation:
    """A permutation of `range(length)`. A long one is computed piece by piece, and takes no memory."""

    def __init__(self, length: int, *salt: int | str) -> None:
        self._length = length
        self._stored = stable(*salt).permutation(length) if length <= _LARGEST_STORED else None
        self._round_keys = _digest(salt)[:6].astype(np.uint64)

    def __getitem__(self, places: Index) -> np.ndarray[Any, Any]:
        if self._stored is not None:
            return as_array(pick(self._stored, places))
        # A Feistel network permutes a power of two; values past the end go through it again.
        values = self._scramble(as_array(places).astype(np.uint64))
        outside = np.flatnonzero(values >= self._length)
        while len(outside):
            values[outside] = self._scramble(values[outside])
            outside = outside[values[outside] >= self._length]
        return values.astype(np.int64)

    def _scramble(self, values: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        bits = (self._length - 1).bit_length()
        left_bits, right_bits = bits // 2, bits - bits // 2
        left, right = values >> right_bits, values & ((1 << right_bits) - 1)
        for key in self._round_keys:
            mixed = (right + key) * 0x9E3779B97F4A7C15
            mixed = (mixed ^ (mixed >> 32)) * 0xBF58476D1CE4E5B9
            left, right = right, left ^ (mixed >> (64 - left_bits))
            left_bits, right_bits = right_bits, left_bits
        return (left << right_bits) | right  # type: ignore[no-any-return]
