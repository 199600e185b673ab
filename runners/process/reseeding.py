"""Reseeds the random generators that every worker would otherwise have in the same state.

Each worker imports the same modules and unpickles the same functions. A generator that one of them seeds,
or holds, would make the same draws in every worker, in every shard, and again after every restart.
"""

from __future__ import annotations

import gc
import random
import sys
import threading
import types
from collections.abc import Iterable, Iterator
from typing import Any

from runners.process.pickling import module_locations, module_namespaces

_ATOMS = frozenset({bool, bytes, float, int, str, type(None), types.CodeType, types.FrameType})
_CONTAINERS = frozenset({dict, list, set, tuple})
# These packages' objects lead to the worker itself, and from there to the data of other tasks.
_MACHINERY = frozenset({"asyncio", "dask", "distributed", "logging", "runners"})


class Reseeder:
    """Seeds generators from the system's entropy, before a worker's first task and after any later import.

    A worker `in_driver` shares its modules with the main program, so only unpickled copies are seeded.
    """

    def __init__(self, in_driver: bool = False) -> None:
        self._in_driver = in_driver
        self._state: int | None = None
        self._packages: set[str] = set()
        self._searched: set[str] = set()
        self._module_count = 0
        self._lock = threading.Lock()

    def refresh(self, state: Any) -> None:
        """Reseed any new generators. Call it before each task, with the `state` that the task uses."""
        with self._lock:
            if state is None or (id(state) == self._state and len(sys.modules) == self._module_count):
                return
            self._module_count = len(sys.modules)
            namespaces = module_namespaces()
            seen = set(map(id, namespaces.values()))
            if id(state) != self._state:
                self._state = id(state)
                _seed(sent := list(_reachable([state], seen, self._in_driver)))
                self._packages = set(map(_package, sent)) - sys.stdlib_module_names - {"__main__", "numpy"}
            if not self._in_driver:
                _seed(_reachable(self._new_globals(namespaces), seen, False))
                _seed_globals()

    def _new_globals(self, namespaces: dict[str, dict[str, Any]]) -> list[Any]:
        """The globals of new modules that are not installed, or are in a package that the state came from."""
        own = module_locations([])
        values: list[Any] = []
        for name in namespaces.keys() - self._searched:
            package = name.partition(".")[0]
            if (name in own or package in self._packages) and package not in _MACHINERY:
                self._searched.add(name)
                values += namespaces[name].values()
        return values


def _package(value: Any) -> str:
    owner = value if issubclass(type(value), type | types.FunctionType) else type(value)
    return str(getattr(owner, "__module__", "")).partition(".")[0]


def _reachable(roots: list[Any], seen: set[int], in_driver: bool) -> Iterator[Any]:
    """Yield the objects reachable from `roots`, without entering other modules or running their code."""
    while roots:
        level = []
        for value in roots:
            kind = type(value)
            if kind in _ATOMS or id(value) in seen:
                continue
            # A container that the collector does not track is in no cycle, and a table may have millions.
            if kind not in _CONTAINERS or gc.is_tracked(value):
                seen.add(id(value))
            if kind in _CONTAINERS:
                level.append(value)
            elif _package(value) not in _MACHINERY and not (in_driver and _is_imported(value)):
                level.append(value)
                yield value
        roots = gc.get_referents(*level)


def _is_imported(value: Any) -> bool:
    """Whether a class or function was pickled by its name, so that it is the main program's own."""
    if not issubclass(type(value), type | types.FunctionType):
        return False
    return getattr(sys.modules.get(value.__module__), value.__qualname__, None) is value


def _seed_globals() -> None:
    random.seed()
    if seed := getattr(sys.modules.get("numpy.random"), "seed", None):
        seed()
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        generator.seed()


def _seed(values: Iterable[Any]) -> None:
    numpy_random: Any = sys.modules.get("numpy.random")
    bit_generator = getattr(numpy_random, "BitGenerator", ())
    random_state = getattr(numpy_random, "RandomState", ())
    torch_generator = getattr(sys.modules.get("torch"), "Generator", ())
    for value in values:
        kind = type(value)
        if issubclass(kind, (random.Random, torch_generator)):
            value.seed()
        elif issubclass(kind, bit_generator):
            # The pickled state includes the seed sequence, from which `spawn` makes other generators.
            value.__setstate__(kind().__getstate__())
        elif issubclass(kind, random_state):
            # Its bit generator is seeded separately, but it also caches one normal draw, so drop that.
            value.set_state({**value.get_state(legacy=False), "has_gauss": 0})
