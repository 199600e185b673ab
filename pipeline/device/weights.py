"""Saves and loads a state's arrays with Orbax.

The arrays are stored by number. Their paths, shapes and dtypes, and the containers around them, are in a
description, which the caller keeps. Finding a checkpoint is the business of `pipeline.checkpoint.store`.
"""

from __future__ import annotations

import collections
import contextlib
import glob
import logging
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pipeline.device.placement import put
from pipeline.errors import CheckpointError
from pipeline.storage.scratch import has_locks_and_sync, through_scratch


class Wanted(NamedTuple):
    """How to restore an array. Without `dtype` it keeps the saved one; without `sharding` it is NumPy."""

    shape: tuple[int, ...]
    dtype: Any = None
    sharding: Any = None


def _is_key(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jax.dtypes.prng_key))


def raw(array: Any) -> Any:
    """Return the integer data of a PRNG key. Any other array is returned unchanged."""
    return jax.random.key_data(array) if _is_key(array) else array


def to_memory(array: Any) -> Any:
    """Move `array` to host memory, as NumPy, since JAX may have no CPU back end.

    A PRNG key is small, and stays on its device.
    """
    return array if _is_key(array) else np.asarray(array)


@contextlib.contextmanager
def _plain_path(folder: Path) -> Iterator[Path]:
    """Yield `folder`, or a link to it if Orbax would misread glob characters or backslashes in its path."""
    folder = folder.absolute()
    if not glob.has_magic(str(folder)) and "\\" not in str(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory() as temporary:
        (link := Path(temporary, "checkpoint")).symlink_to(folder.parent)
        yield link / folder.name


@contextlib.contextmanager
def _readable(folder: Path) -> Iterator[Path]:
    """A path at which Orbax can read `folder`.

    If Orbax saved it under a path with glob characters, it lacks the top-level index of its arrays. The index
    of the one process that wrote it is then used instead.
    """
    if (folder / "manifest.ocdbt").exists():
        with _plain_path(folder) as path:
            yield path
        return
    with tempfile.TemporaryDirectory() as temporary:
        for entry in (*folder.iterdir(), *folder.glob("ocdbt.process_*/*")):
            Path(temporary, entry.name).symlink_to(entry.absolute())
        yield Path(temporary)


@contextlib.contextmanager
def _orbax() -> Iterator[tuple[Any, Any]]:
    # Orbax logs through absl, which sets up the root logger if nobody has. That is the program's to do.
    untouched = not logging.root.handlers
    try:
        import orbax.checkpoint as ocp

        # Each host works alone: Orbax's own barriers are collectives, and would cross those of training.
        here, alone = jax.process_index(), {}
        if jax.process_count() > 1:
            alone["multiprocessing_options"] = ocp.options.MultiprocessingOptions(here, {here})
        with ocp.Checkpointer(ocp.StandardCheckpointHandler(**alone), **alone) as checkpointer:
            yield ocp, checkpointer
    finally:
        handlers = logging.root.handlers
        if untouched and len(handlers) == 1 and type(handlers[0]) is logging.StreamHandler:
            logging.root.removeHandler(handlers[0])


def save(folder: Path, state: Any, paths: Sequence[str], arrays: Sequence[Any]) -> dict[str, Any]:
    """Write `arrays`, the leaves of `state` at `paths`, and return their description."""
    leaves, stored = [], {}
    for number, (name, array) in enumerate(zip(paths, arrays, strict=True)):
        data = raw(array)
        impl = str(jax.random.key_impl(array)) if _is_key(array) else None
        leaves.append({"path": name, "shape": data.shape, "dtype": data.dtype.name, "key": impl})
        if data.size:  # Orbax refuses an empty array.
            stored[str(number)] = data if jax.process_count() == 1 else np.asarray(data)
    if stored:
        # TensorStore, which writes for Orbax, locks each file and syncs each folder.
        place = _plain_path if has_locks_and_sync(folder.parent) else through_scratch
        with place(folder) as path, _orbax() as (ocp, checkpointer):
            checkpointer.save(path, args=ocp.args.StandardSave(stored))
        # Orbax's marker names the folder, which is about to be renamed.
        for marker in folder.glob("commit_success.txt"):
            marker.write_bytes(b"")
    try:
        outline = _outline(state)
    except TypeError:
        outline = None
    return {"leaves": leaves, "outline": outline}


def load(folder: Path, description: Any, wanted: Mapping[str, Wanted]) -> list[Any]:
    """Load the arrays at the paths in `wanted`. Raises `CheckpointError` if one is missing or mismatched."""
    leaves = {
        leaf["path"]: {**leaf, "name": str(number)} for number, leaf in enumerate(description["leaves"])
    }
    for path, like in wanted.items():
        _require_fit(path, like, leaves.get(path), folder)
    found = {leaf["name"]: _target(leaf, wanted.get(path)) for path, leaf in leaves.items()}
    if stored := {name: target for name, target in found.items() if target.size}:
        with _readable(folder) as readable, _orbax() as (ocp, checkpointer):
            found.update(checkpointer.restore(readable, args=ocp.args.StandardRestore(stored)))
    arrays = []
    for path, like in wanted.items():
        array, impl = found.pop(leaves[path]["name"]), leaves[path]["key"]
        if isinstance(array, np.ndarray):
            dtype = array.dtype if impl or like.dtype is None else like.dtype
            what = f'the state\'s "{path}" in the checkpoint {folder.parent}'
            array = _converted(array, jax.dtypes.canonicalize_dtype(dtype), what)
            array = array if like.sharding is None else put(array, like.sharding)
        arrays.append(jax.random.wrap_key_data(array, impl=impl) if impl else array)
    return arrays


def _shape(leaf: Mapping[str, Any]) -> tuple[int, ...]:
    return tuple(leaf["shape"][: -1 if leaf["key"] else None])


def _require_fit(path: str, like: Wanted, leaf: Mapping[str, Any] | None, folder: Path) -> None:
    if leaf is None:
        raise CheckpointError(f'the state has "{path}", which the checkpoint {folder.parent} lacks')
    if _shape(leaf) != like.shape:
        raise CheckpointError(
            f'the state\'s "{path}" has shape {like.shape}, but {_shape(leaf)} in the checkpoint '
            f"{folder.parent}"
        )
    if like.dtype is not None and (leaf["key"] or _is_key(like)):
        saved = jax.random.key_dtype(leaf["key"]) if leaf["key"] else jnp.dtype(leaf["dtype"])
        if str(saved) != str(like.dtype):
            raise CheckpointError(
                f'the state\'s "{path}" is {like.dtype}, but {saved} in the checkpoint {folder.parent}'
            )


def _target(leaf: Mapping[str, Any], like: Wanted | None) -> Any:
    """Return the target for Orbax to restore into: on the devices, or in memory if it must be converted."""
    shape, dtype = tuple(leaf["shape"]), jnp.dtype(leaf["dtype"])
    if like is not None and like.sharding is not None and all(shape):
        asked = dtype if leaf["key"] or like.dtype is None else like.dtype
        if jax.dtypes.canonicalize_dtype(asked) == dtype:
            return jax.ShapeDtypeStruct(shape, dtype, sharding=like.sharding)
    return np.empty(shape, dtype)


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


def load_whole(folder: Path, description: Any) -> Any:
    """Load the state without a template. It must be made of dicts, lists and tuples alone."""
    if description["outline"] is None:
        raise CheckpointError(
            f"the state in {folder.parent} holds objects of your own classes, so it needs a state of the "
            "same structure to fill: give init as well"
        )
    everything = {leaf["path"]: Wanted(_shape(leaf)) for leaf in description["leaves"]}
    return _filled(description["outline"], iter(load(folder, description, everything)))


def _outline(node: Any) -> Any:
    """Describe a state's tree as [kind, names, children], or "array". Other classes raise `TypeError`."""
    if isinstance(node, jax.Array | np.ndarray):
        return "array"
    if node is None or type(node) is str:
        return ["value", node, []]
    if type(node) is dict and all(type(name) in (str, int) for name in node):
        return ["dict", sorted(node), [_outline(node[name]) for name in sorted(node)]]
    if type(node) in (list, tuple):
        return [type(node).__name__, None, [_outline(child) for child in node]]
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return ["namedtuple", [type(node).__name__, *node._fields], [_outline(child) for child in node]]
    raise TypeError


def _filled(outline: Any, arrays: Iterator[Any]) -> Any:
    if outline == "array":
        return next(arrays)
    kind, names, children = outline
    values = [_filled(child, arrays) for child in children]
    if kind == "value":
        return names
    if kind == "dict":
        return dict(zip(names, values, strict=True))
    if kind == "namedtuple":
        return collections.namedtuple(names[0], names[1:])(*values)
    return values if kind == "list" else tuple(values)
