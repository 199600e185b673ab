"""`Model`: a state on its devices. No device or host holds more of it than its shardings give them."""

from __future__ import annotations

import contextlib
import itertools
import logging
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pipeline.checkpoint.fingerprint.code import Code
from pipeline.checkpoint.record import Damaged
from pipeline.checkpoint.store import Checkpoint
from pipeline.definition.context import Hosts
from pipeline.definition.functions import bind
from pipeline.device.numbers import narrowed
from pipeline.device.options import ModelOptions, Restore
from pipeline.device.placement import Placement, put, staging_array
from pipeline.device.state.initial import EagerState, InitialState, TracedState
from pipeline.device.state.layouts import OwnLayout
from pipeline.device.state.structure import dtype_asked, seeded_key
from pipeline.device.weights.chunks import as_region, raw
from pipeline.device.weights.origin import WeightsOrigin
from pipeline.device.weights.reading import SavedState, StoredWeights, Wanted
from pipeline.errors import CheckpointError, PipelineWarning, describe_exception
from pipeline.tracing.arrays import copied
from runners.jax_settings import JaxSettings

logger = logging.getLogger("pipeline")


class Model:
    """The state that a declaration asks for, on its devices.

    With `empty`, it is only described, and has no arrays until `fill` or `resume` is called. On several
    hosts, all must make those calls together.

    Attributes:
        placement: The devices.
        structure: Builds the state from its arrays.
        arrays: The state's arrays. They are copies of what the user gave, so they can be donated.
        shardings: The sharding of each array.
        stateless: Whether no state was given.
        initial: What `init` or `state` gives, until the state is filled.
        origin: Checksums of the path that the state is restored from, and of the files of its weights.
    """

    def __init__(
        self,
        declared: ModelOptions,
        seed: int,
        hosts: Hosts | None = None,
        *,
        empty: bool = False,
        resumes: bool = False,
    ) -> None:
        self._declared = declared
        self._hosts = hosts if hosts is not None and hosts.count > 1 else None
        self.placement = Placement(declared, self._hosts is not None)
        self._settings = JaxSettings.current()
        self.origin: list[int] | None = None
        self.arrays: list[Any] = []
        self._weights: WeightsOrigin | None = None
        self._restored: dict[int, str] = {}
        """For each array that `restore` fills, its number, and its path among the weights."""
        self._untraceable: str | None = None
        with self.placement.context():
            self._missing_weights = self._find_missing_weights() if resumes else None
            initial = self._describe(seed)
        self.initial: InitialState | None = initial
        self.stateless = initial.is_none
        self.structure = initial.structure
        self._shapes = [np.shape(leaf) for leaf in initial.leaves]
        if self._weights is not None:
            with self._refusing_restore():
                self._restored = self._weights.stored_paths(self.structure.paths)
            self._weights.newest.require_fit(
                {path: Wanted(self._shapes[i]) for i, path in self._restored.items()}
            )
        self.placement.adopt(
            next((own.mesh for own in initial.layouts if own and own.mesh), None), declared.state_sharding
        )
        self.placement.require_matches(declared.state_sharding, self.structure.paths)
        self.shardings = list(map(self._sharding, self.structure.paths, self._shapes, initial.layouts))
        self._warn_of_whole_state(initial)
        if not empty:
            self.fill()

    def _find_missing_weights(self) -> str | None:
        """Why the weights of `restore` cannot be opened, if a resume can do without them."""
        declared, reason = self._declared, None
        if declared.restore is None or (declared.init is None and declared.state is None):
            return None
        try:
            WeightsOrigin(Restore.of(declared.restore))
        except CheckpointError as error:
            reason = str(error)
        return self._on_any_host(reason)

    def _on_any_host(self, fault: str | None) -> str | None:
        if self._hosts is not None:
            fault = self._hosts.broadcast(self._hosts.reduce(fault, lambda one, other: one or other))
        return fault

    def _describe(self, seed: int) -> InitialState:
        declared = self._declared
        if declared.restore is not None and self._missing_weights is None:
            with self._refusing_restore():
                self._weights = WeightsOrigin(Restore.of(declared.restore), self._hosts)
            self.origin = self._weights.checksums
        if declared.init is None:
            if declared.state is None and self._weights is not None:
                return InitialState(self._weights.like(self._weights.newest))
            return InitialState(declared.state)
        function = bind(declared.init, 1, declared.args)
        with jax.default_device(self.placement.mesh.local_devices[0]):
            initial = self._trace(lambda: function(seeded_key(seed, "init")))
        if initial.is_none:
            raise declared.refuse("init must return the state, but it returned None", "init")
        return initial

    def _trace(self, init: Callable[[], Any]) -> InitialState:
        """Trace `init`, or if that fails or jit is off, run it as it is."""
        if not jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            try:
                return TracedState(init)
            except Exception as error:
                self._untraceable = describe_exception(error).partition("\n")[0]
        return EagerState(init)

    @contextlib.contextmanager
    def _refusing_restore(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            raise self._declared.refuse(str(error), "restore") from None

    def _sharding(self, path: str, shape: tuple[int, ...], own: OwnLayout | None) -> Any:
        spec = own and (self.placement.known_axes(own.spec) if own.is_annotation else own.spec)
        return self.placement.for_state(self._declared.state_sharding, path, shape, spec)

    def _warn_of_whole_state(self, initial: InitialState) -> None:
        """Warn if the state is to be split, or says that it is, but is whole on some device."""
        mesh = self.placement.mesh
        made = zip(initial.leaves, self.shardings, strict=True)
        split = (leaf for leaf, sharding in made if not sharding.is_fully_replicated)
        if self._untraceable and any(isinstance(a, jax.Array) and len(a.devices()) == 1 for a in split):
            self._warn(f"init built the state on one device, since JAX cannot trace it: {self._untraceable}")
        if mesh.size == 1 or self._declared.state_sharding is not None:
            return
        for path, own in zip(self.structure.paths, initial.layouts, strict=True):
            if own and own.is_annotation and any(own.spec) and not any(self.placement.known_axes(own.spec)):
                self._warn(
                    f'Flax splits the state\'s "{path}" over {tuple(own.spec)}, but the mesh is '
                    f"{dict(mesh.shape)}, so each device holds all of it; give mesh or state_sharding"
                )
                return

    def _warn(self, message: str) -> None:
        warnings.warn(f"{self._declared.where}: {message}", PipelineWarning, stacklevel=1)

    @property
    def is_filled(self) -> bool:
        return self.initial is None

    def fill(self) -> None:
        """Give the state its first values, from `restore`, `init` or `state`."""
        self.arrays = self.first_arrays()
        self.initial = self._weights = None

    def first_arrays(self) -> list[Any]:
        """Make the arrays that the state starts with."""
        initial = self.initial
        assert initial is not None
        if self._missing_weights is not None:
            raise self._declared.refuse(self._missing_weights, "restore")
        with self.placement.context():
            arrays = self._made(initial, [i for i in range(len(self._shapes)) if i not in self._restored])
            if self._weights is not None:
                dtypes = list(map(dtype_asked, initial.leaves))
                arrays |= self._weights.load(lambda saved: self.read(saved, dtypes, self._restored))
        return [arrays[i] for i in range(len(arrays))]

    def _made(self, initial: InitialState, numbers: list[int]) -> dict[int, Any]:
        """The arrays with these `numbers`, as `init` or `state` gives them."""
        computable = set(initial.computed)
        shardings = {i: self.shardings[i] for i in numbers if i in computable}
        computed = dict(zip(shardings, initial.compute(shardings), strict=True))
        leaves = {i: computed.get(i, initial.leaves[i]) for i in numbers}
        arrays = {i: leaf if i in computed else self.placed(i, leaf) for i, leaf in leaves.items()}
        self._require_equal(leaves)
        return arrays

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

    def _require_equal(self, leaves: Mapping[int, Any]) -> None:
        """Refuse a state that differs between hosts, since the replicas would silently stay different."""
        if (hosts := self._hosts) is None:
            return
        own = {
            f"{path} {part}": [f'"{path}"', checksum, hosts.index]
            for path, leaf in ((self.structure.paths[i], leaf) for i, leaf in leaves.items())
            for part, checksum in _checksums(leaf)
        }
        own[""] = ["structure", zlib.crc32(ascii((self.structure.paths, self._shapes)).encode()), hosts.index]
        merged = hosts.reduce([own, None], _merged)
        if difference := hosts.broadcast(merged and merged[1]):
            what, one, other = difference
            raise self._declared.refuse(
                f"the state's {what} differs between host {one} and host {other}; make it from "
                "init's key, or from the same seed on every host"
            )

    def place(self, state: Any) -> list[Any]:
        """A copy of the arrays of `state`, each on its devices."""
        return list(itertools.starmap(self.placed, enumerate(self.structure.arrays(state))))

    def placed(self, number: int, leaf: Any) -> Any:
        """A copy of `leaf` on the devices of the array with that `number`."""
        what = f'the state\'s "{self.structure.paths[number]}"'
        if isinstance(leaf, jax.ShapeDtypeStruct):
            raise self._declared.refuse(
                f"{what} is only a shape and a dtype; give restore to fill it with values"
            )
        sharding = self.shardings[number]
        if not isinstance(leaf, jax.Array) or jax.typeof(leaf).weak_type:
            array = narrowed(np.asarray(leaf), what)
            # A CPU device would share the user's memory.
            return jax.make_array_from_callback(array.shape, sharding, lambda index: _staged(array[index]))
        # One array at a time, so that only one is on the devices twice.
        return jax.block_until_ready(copied([put(leaf, sharding)])[0])

    def read(self, saved: StoredWeights, dtypes: Sequence[Any], paths: Mapping[int, str]) -> dict[int, Any]:
        """Load the arrays in `paths` onto the devices, by number. A dtype of `None` keeps the saved one.

        If a part of it is damaged, every host raises `Damaged`, whichever of them reads that part.
        """
        wanted = {path: Wanted(self._shapes[i], dtypes[i], self.shardings[i]) for i, path in paths.items()}
        if self.initial is not None:
            self.initial.release()
        with self._sharing_damage():
            if self._hosts is None or self._hosts.index == 0:
                saved.check_files()
        with self._sharing_damage():
            return dict(zip(paths, saved.load(wanted), strict=True))

    @contextlib.contextmanager
    def _sharing_damage(self) -> Iterator[None]:
        damage = None
        try:
            yield
        except Damaged as fault:
            damage = str(fault)
        if damage := self._on_any_host(damage):
            raise Damaged(damage)

    def resume(self, checkpoint: Checkpoint) -> None:
        """Load this run's own checkpoint. Its dtypes are kept, since a step may have changed `init`'s."""
        saved, paths = SavedState(checkpoint), dict(enumerate(self.structure.paths))
        for leaf in saved.leaves.values():
            if jax.dtypes.canonicalize_dtype(dtype := jnp.dtype(leaf.dtype)) != dtype:
                raise CheckpointError(
                    f'the state\'s "{leaf.path}" is {dtype} in the checkpoint {checkpoint.folder}, but JAX '
                    "now has 32 bits; set JAX_ENABLE_X64=1, as that run did"
                )
        self.arrays = list(self.read(saved, [None] * len(paths), paths).values())
        if self._missing_weights is not None:
            logger.info("a resume does not need the weights of restore: %s", self._missing_weights)
        self.initial = self._weights = None

    def like(self) -> Any:
        """The state with a `jax.ShapeDtypeStruct` for each array."""
        return self.structure.build([jax.ShapeDtypeStruct(array.shape, array.dtype) for array in self.arrays])

    def fingerprint(self) -> list[Any]:
        """Return a few values sampled from each array, to tell one set of weights from another."""
        sample = jax.jit(lambda arrays: list(map(_sampled, arrays)))
        with self.placement.context():
            return [values.tobytes() for values in jax.device_get(sample(self.arrays))]


def _sampled(array: Any) -> Any:
    """Evenly spaced values of `array`. A slice of its flattened form would gather the whole of it."""
    data = raw(array)
    if array.size < 8:
        return data
    places = np.unravel_index(np.arange(0, data.size, array.size // 8 + 1), data.shape)
    is_explicit = jax.typeof(data).sharding.mesh.explicit_axes
    return data.at[places].get(
        out_sharding=jax.typeof(data).sharding.update(spec=()) if is_explicit else None
    )


def _staged(values: Any) -> Any:
    copy = staging_array(values.shape, values.dtype)
    copy[...] = values
    return copy


def _checksums(leaf: Any) -> Iterator[tuple[Any, int]]:
    """Yield the place and the CRC-32 of each part of `leaf` that this host has, and another may have too."""
    if not isinstance(leaf, jax.Array):
        yield (), zlib.crc32(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data)
        return
    leaf = raw(leaf)
    if leaf.is_fully_addressable:
        yield (), zlib.crc32(np.asarray(leaf).tobytes())
    elif len(leaf.sharding.device_set) * np.prod(leaf.sharding.shard_shape(leaf.shape)) > leaf.size:
        for region, shard in {
            as_region(each.index, leaf.shape): each for each in leaf.addressable_shards
        }.items():
            yield region, zlib.crc32(np.asarray(shard.data).tobytes())


def _merged(one: Any, other: Any) -> list[Any]:
    """Join two pairs of checksums by part and the first difference: a path, and two hosts that disagree."""
    difference = one[1] or other[1]
    for part in sorted(one[0].keys() & other[0].keys()):
        (path, first, host), (_, second, another) = one[0][part], other[0][part]
        if first != second:
            difference = difference or [path, *sorted((host, another))]
    return [other[0] | one[0], difference]
