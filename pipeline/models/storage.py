"""A state in a checkpoint: its arrays by number in Orbax's format, and a description in the record."""

from __future__ import annotations

import collections
import contextlib
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pipeline.definition.stored import Damaged, load_checkpoint, numbered
from pipeline.errors import CheckpointError, PipelineWarning
from pipeline.storage.paths import local_path

logger = logging.getLogger("pipeline")


def _is_key(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jax.dtypes.prng_key))


def raw(array: Any) -> Any:
    return jax.random.key_data(array) if _is_key(array) else array


def to_memory(array: Any) -> Any:
    return jax.block_until_ready(jax.device_put(array, jax.local_devices(backend="cpu")[0]))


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
    for number, (path, array) in enumerate(zip(paths, arrays, strict=True)):
        data = raw(array)
        impl = str(jax.random.key_impl(array)) if _is_key(array) else None
        leaves.append({"path": path, "shape": data.shape, "dtype": data.dtype.name, "key": impl})
        if data.size:  # Orbax refuses an empty array.
            stored[str(number)] = data if jax.process_count() == 1 else np.asarray(data)
    if stored:
        with _orbax() as (ocp, checkpointer):
            checkpointer.save(folder.absolute(), args=ocp.args.StandardSave(stored))
        # Orbax's marker names the folder, which is about to be renamed.
        for marker in folder.glob("commit_success.txt"):
            marker.write_bytes(b"")
    try:
        outline = _outline(state)
    except TypeError:
        outline = None
    return {"leaves": leaves, "outline": outline}


def load(folder: Path, description: Any, wanted: Mapping[str, Any] | None = None) -> list[Any]:
    """The arrays at the paths in `wanted`, with its shapes and on its devices, or else all, on the CPU."""
    leaves = description["leaves"]
    numbers = {leaf["path"]: number for number, leaf in enumerate(leaves)}
    for path, like in (wanted or {}).items():
        if path not in numbers:
            raise CheckpointError(f'the state has "{path}", which the checkpoint {folder.parent} lacks')
        leaf = leaves[numbers[path]]
        shape = tuple(leaf["shape"][: -1 if leaf["key"] else None])
        if shape != like.shape:
            raise CheckpointError(
                f'the state\'s "{path}" has shape {like.shape}, but {shape} in the checkpoint {folder.parent}'
            )
    host = jax.sharding.make_single_device_sharding(jax.local_devices(backend="cpu")[0])
    targets = {}
    for number, leaf in enumerate(leaves):
        sharding = getattr((wanted or {}).get(leaf["path"]), "sharding", None) or host
        targets[str(number)] = jax.ShapeDtypeStruct(
            tuple(leaf["shape"]), jnp.dtype(leaf["dtype"]), sharding=sharding
        )
    found: dict[str, Any] = {name: like for name, like in targets.items() if like.size}
    if found:
        with _orbax() as (ocp, checkpointer):
            found = checkpointer.restore(folder.absolute(), args=ocp.args.StandardRestore(found))
    arrays = []
    for number in range(len(leaves)) if wanted is None else map(numbers.__getitem__, wanted):
        like, impl = targets[str(number)], leaves[number]["key"]
        array = found[str(number)] if like.size else jnp.zeros(like.shape, like.dtype, device=like.sharding)
        arrays.append(jax.random.wrap_key_data(array, impl=impl) if impl else array)
    return arrays


def load_whole(folder: Path, description: Any) -> Any:
    """The state as it was saved, if it is made of dicts, lists and tuples alone."""
    if description["outline"] is None:
        raise CheckpointError(
            f"the state in {folder.parent} holds objects of your own classes, so it needs a state of the "
            "same structure to fill: give init as well"
        )
    return _filled(description["outline"], iter(load(folder, description)))


def newest(run_dir: Path) -> tuple[Path, Any]:
    """The folder and description of the newest intact model of a run, or of one of its checkpoints."""
    run_dir = local_path(run_dir, "a run folder")
    if not run_dir.is_dir():
        raise CheckpointError(f"the run folder {run_dir} does not exist")
    single = (run_dir / "checkpoint.msgpack").exists()
    for folder in [run_dir] if single else reversed(numbered(run_dir / "checkpoints")):
        try:
            record = load_checkpoint(folder).record
        except Damaged as fault:
            warnings.warn(f"{fault}; trying the one before", PipelineWarning, stacklevel=1)
            continue
        if record["model"] is not None:
            unfinished = "" if record["finished"] else ", saved when that run had not finished"
            logger.info("restoring step %d from %s%s", _step(record), folder, unfinished)
            return folder / "model", record["model"]
    raise CheckpointError(f"{run_dir} holds no checkpoint of a trained model")


def _step(record: Mapping[str, Any]) -> int:
    """The count of items out of the train stage, which is the one that has `steps`, whatever its name."""
    counts = record["position"].get("#", {})
    return next((count for name, count in counts.items() if f"{name}.steps.limit" in record["identity"]), 0)


def _outline(node: Any) -> Any:
    """A state's containers as [kind, names, children], or "array". Other objects raise `TypeError`."""
    if isinstance(node, jax.Array):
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
