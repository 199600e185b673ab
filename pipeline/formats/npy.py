"""Reads the header of NumPy's .npy format."""

from __future__ import annotations

import io
from typing import Any, NamedTuple

import numpy as np

from pipeline.errors import StageError
from pipeline.formats.dtypes import named_dtype

# NumPy's own limit would refuse a structured array of some 400 fields.
_MAX_HEADER = 1 << 20
_NAMELESS = (
    "it holds one of the float8, float4 or int4 types, and the format does not say which; save the array as "
    "bfloat16, or its view as uint8"
)


class NpyHeader(NamedTuple):
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]


def read_header(stream: Any) -> NpyHeader:
    """Read the header from `stream`.

    Raises `ValueError` unless the values after it are usable as raw bytes.
    """
    npy = np.lib.format
    version = npy.read_magic(stream)
    read = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
    try:
        shape, fortran, dtype = read(_escaped(stream) if version == (3, 0) else stream, _MAX_HEADER)
    except (StageError, MemoryError):
        raise
    # NumPy's parser raises many kinds of exception.
    except Exception as error:
        raise ValueError(_NAMELESS if "<f1" in str(error) else f"its header is damaged: {error}") from error
    if dtype.hasobject:
        raise ValueError("it holds Python objects, which are never unpickled; save numbers or text instead")
    if min(shape, default=0) < 0:
        raise ValueError(f"its header gives the shape {shape}")
    return NpyHeader(shape, fortran, _named(dtype))


def _escaped(stream: Any) -> io.BytesIO:
    """Rewrite a UTF-8 header of version 3 as version 2, because NumPy has no public reader for version 3."""
    header = (
        stream.read(int.from_bytes(stream.read(4), "little")).decode().encode("ascii", "backslashreplace")
    )
    return io.BytesIO(len(header).to_bytes(4, "little") + header)


def _named(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Replace the two-byte void type in `dtype` with bfloat16, as `jax.numpy.load` does.

    NumPy stores JAX's small types as bare bytes, and only bfloat16 has two. The one-byte types cannot be told
    apart, so they raise `ValueError`.
    """
    if dtype.names and dtype.fields:
        formats = [_named(dtype[name]) for name in dtype.names]
        offsets = [dtype.fields[name][1] for name in dtype.names]
        return np.dtype(
            {"names": dtype.names, "formats": formats, "offsets": offsets, "itemsize": dtype.itemsize}
        )
    if dtype.subdtype:
        return np.dtype((_named(dtype.base), dtype.shape))
    if dtype == "V1":
        raise ValueError(_NAMELESS)
    return named_dtype("bfloat16") if dtype == "V2" else dtype
