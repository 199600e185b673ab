"""`Model`: a state, which is any pytree, held as a flat list of device arrays and a fixed structure."""

from __future__ import annotations

import contextlib
import copy
import sys
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pipeline.checkpoint.fingerprint.code import Code
from pipeline.checkpoint.store import RunFolder
from pipeline.data.randomness import stable
from pipeline.definition.context import Hosts
from pipeline.definition.functions import bind
from pipeline.device import weights
from pipeline.device.numbers import narrowed
from pipeline.device.options import ModelOptions
from pipeline.device.placement import Placement, gather, put
from pipeline.errors import CheckpointError
from pipeline.tracing.arrays import copied
from runners.jax_settings import JaxSettings


def seeded_key(seed: int, purpose: str) -> Any:
    """A PRNG key whose draws stay the same whatever JAX's default generator is."""
    bits: Any = stable(seed, purpose).randint(2**32, size=2, dtype=np.uint32)
    return jax.random.wrap_key_data(bits, impl="threefry2x32")


class StateStructure:
    """The static part of a state: its tree, and leaves that are not arrays, such as functions and text.

    `paths` are the dotted paths of the arrays.
    """

    def __init__(self, state: Any) -> None:
        found, self._tree = jax.tree.flatten_with_path(state)
        flags = _array_flags(state)
        self._static = [None if is_array else leaf for (_, leaf), is_array in zip(found, flags, strict=True)]
        self._places = [i for i, is_array in enumerate(flags) if is_array]
        self._all_paths = [dotted(path) for path, _ in found]
        self.paths = [self._all_paths[i] for i in self._places]

    def build(self, arrays: Sequence[Any]) -> Any:
        """Build the state from its flat list of `arrays`."""
        leaves = list(self._static)
        for place, array in zip(self._places, arrays, strict=True):
            leaves[place] = array
        return jax.tree.unflatten(self._tree, leaves)

    def arrays(self, state: Any) -> list[Any]:
        """Flatten `state` to its arrays. If its structure differs, `ValueError` says how: 'lacks "w"'."""
        found, tree = jax.tree.flatten_with_path(state)
        if tree != self._tree:  # type: ignore[operator]
            paths = [dotted(path) for path, _ in found]
            lost = [path for path in self._all_paths if path not in paths]
            gained = [path for path in paths if path not in self._all_paths]
            parts = [
                f'{verb} "{names[0]}"'
                for verb, names in (("lacks", lost), ("adds", gained))
                if names and names[0]
            ]
            raise ValueError(" and ".join(parts) or f"is {tree!s:.200} in place of {self._tree!s:.200}")
        return [found[i][1] for i in self._places]

    def settings(self) -> list[Any]:
        """Return the state's custom classes with their static fields, and its leaves that are not arrays."""
        found = [leaf for leaf in self._static if leaf is not None]
        pending: list[Any] = [self._tree]
        while pending:
            node = pending.pop()
            pending += node.children()
            if (data := node.node_data()) and data[0].__module__ != "builtins":
                found.append(data)
        return found


def dotted(path: Any) -> str:
    """A JAX key path as text, such as `params.dense.0`."""
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _array_flags(state: Any) -> list[bool]:
    """Return a flag for each leaf: True for an array, or for a Python number outside an Equinox module."""
    module = getattr(sys.modules.get("equinox"), "Module", ())
    arrays = jax.Array | jax.ShapeDtypeStruct | np.ndarray | np.generic
    return [
        isinstance(leaf, arrays) or (leaf is node and isinstance(leaf, bool | int | float | complex))
        for node in jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, module))
        for leaf in jax.tree.leaves(node)
    ]


def dtype_asked(leaf: Any) -> Any:
    """Return the dtype to restore `leaf` in, or None to keep the saved dtype.

    A weakly typed integer gives None, since a Python `0` may be the start of a sum of any dtype.
    """
    typed = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
    return None if typed.weak_type and jnp.issubdtype(typed.dtype, jnp.integer) else typed.dtype


class Model:
    """The state that a declaration asks for, on its devices.

    Attributes:
        placement: The devices.
        structure: Builds the state from its arrays.
        arrays: The state's arrays. They are copies of what the user gave, so they can be donated.
        shardings: The sharding of each array.
        stateless: Whether no state was given.
    """

    def __init__(self, declared: ModelOptions, seed: int, hosts: Hosts | None = None) -> None:
        self._declared = declared
        self.placement = Placement(declared, hosts is not None and hosts.count > 1)
        self._settings = JaxSettings.current()
        with self.placement.context():
            self._start(seed, hosts)

    def _start(self, seed: int, hosts: Hosts | None) -> None:
        declared = self._declared
        state, saved = declared.state, None
        self.origin: list[int] | None = None
        """Checksums of the path that the state was restored from, and of the files of its weights."""
        if declared.restore is not None:
            try:
                checkpoint = RunFolder.existing(declared.restore).newest_weights()
            except CheckpointError as error:
                raise declared.refuse(str(error), "restore") from None
            saved = checkpoint.weights
            self.origin = [zlib.crc32(bytes(Path(declared.restore).resolve())), checkpoint.weights_checksum]
        if declared.init is not None:
            with jax.default_device(self.placement.mesh.local_devices[0]):
                state = bind(declared.init, 1, declared.args)(seeded_key(seed, "init"))
            if state is None:
                raise declared.refuse("init must return the state, but it returned None", "init")
        elif state is None and saved is not None:
            state = weights.load_whole(*saved)
            saved = None
        self.stateless = state is None
        self.structure = StateStructure(state)
        self.placement.require_matches(declared.state_sharding, self.structure.paths)
        leaves = self.structure.arrays(state)
        self.shardings = [
            self.placement.for_state(declared.state_sharding, path, leaf)
            for path, leaf in zip(self.structure.paths, leaves, strict=True)
        ]
        self._shapes = [np.shape(leaf) for leaf in leaves]
        if hosts is not None and hosts.count > 1:
            self._require_equal(hosts, leaves if saved is None else [])
        if saved is None:
            self.arrays = self.place(state)
        else:
            dtypes = list(map(dtype_asked, leaves))
            del state, leaves  # Frees the devices' memory before it is needed again.
            self.arrays = self.read(*saved, dtypes)

    def code(self, stage: str) -> dict[str, Code]:
        """Return the code that the `state` option holds, so that a resume can notice changes to it.

        An example is a model class that none of the functions refers to.
        """
        settings = [] if self._declared.state is None else self.structure.settings()
        return {"#state": Code(stage, {"state": settings})} if settings else {}

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        """Apply the model's mesh, and the JAX settings from when it was made, for work in another thread."""
        with self._settings.applied(), self.placement.context():
            yield

    def _require_equal(self, hosts: Hosts, leaves: list[Any]) -> None:
        """Refuse a state that differs between hosts, since the replicas would silently stay different."""
        sums = list(map(_checksum, leaves))
        first, *others = hosts.all_gather(dict(zip(self.structure.paths, sums, strict=False)))
        for index, other in enumerate(others, 1):
            for path in {**first, **other}:
                if first.get(path) != other.get(path):
                    raise self._declared.refuse(
                        f'the state\'s "{path}" differs between host 0 and host {index}; make it from '
                        "init's key, or from the same seed on every host"
                    )

    def on_this_host(self) -> Model:
        """Return a model on this host's part of the mesh. It has no arrays until `copy_from` is called."""
        local = copy.copy(self)
        local.placement = Placement(self._declared, mesh=self.placement.mesh)
        local.arrays = []
        local.shardings = [
            local.placement.for_state(self._declared.state_sharding, path, array)
            for path, array in zip(self.structure.paths, self.arrays, strict=True)
        ]
        return local

    def copy_from(self, spanning: Model) -> None:
        """Copy the arrays of the multi-host model `spanning` to this host. Every host must call this.

        The copy is valid only until `spanning` takes its next step.
        """
        pairs = zip(spanning.arrays, self.shardings, strict=True)
        self.arrays = [jax.device_put(gather(array), sharding) for array, sharding in pairs]

    def place(self, state: Any) -> list[Any]:
        """A copy of the arrays of `state`, each on its devices."""
        arrays = []
        for path, leaf in zip(self.structure.paths, self.structure.arrays(state), strict=True):
            if isinstance(leaf, jax.ShapeDtypeStruct):
                raise self._declared.refuse(
                    f'the state\'s "{path}" is only a shape and a dtype; give restore to fill it with values'
                )
            strong = isinstance(leaf, jax.Array) and not jax.typeof(leaf).weak_type
            arrays.append(leaf if strong else narrowed(np.asarray(leaf), f'the state\'s "{path}"'))
        return copied(list(map(put, arrays, self.shardings)))  # type: ignore[no-any-return]

    def read(self, folder: Path, description: Any, dtypes: Sequence[Any]) -> list[Any]:
        """Load a checkpoint's arrays onto this model's devices. A dtype of `None` keeps the saved one."""
        wanted = map(weights.Wanted, self._shapes, dtypes, self.shardings)
        return weights.load(folder, description, dict(zip(self.structure.paths, wanted, strict=True)))

    def resume(self, folder: Path, description: Any) -> None:
        """Load this run's own checkpoint. Its dtypes are kept, since a step may have changed `init`'s."""
        for leaf in description["leaves"]:
            if jax.dtypes.canonicalize_dtype(dtype := jnp.dtype(leaf["dtype"])) != dtype:
                raise CheckpointError(
                    f'the state\'s "{leaf["path"]}" is {dtype} in the checkpoint {folder.parent}, but JAX '
                    "now has 32 bits; set JAX_ENABLE_X64=1, as that run did"
                )
        self.arrays = []  # Frees the devices' memory before it is needed again.
        self.arrays = self.read(folder, description, [None] * len(self._shapes))

    def fingerprint(self) -> list[Any]:
        """Return a few values sampled from each array, to tell one set of weights from another."""
        sample = jax.jit(lambda arrays: [weights.raw(a).ravel()[:: a.size // 8 + 1] for a in arrays])
        with self.placement.context():
            return [values.tobytes() for values in jax.device_get(sample(self.arrays))]


def _checksum(leaf: Any) -> int | None:
    """Return the CRC-32 of `leaf`, or None if it is sharded across hosts and has no replicas to compare."""
    if isinstance(leaf, jax.Array):
        if not leaf.is_fully_addressable and not leaf.is_fully_replicated:
            return None
        leaf = weights.raw(leaf)
    return zlib.crc32(np.asarray(leaf).tobytes())
