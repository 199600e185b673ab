"""Fresh seeds for the random generators that a worker has in common with every other worker.

Each worker imports the same modules and unpickles the same functions. A generator that one of them seeds,
or holds, would make the same draws in every worker, in every shard, and again after every restart.
"""

from __future__ import annotations

import gc
import random
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from runners.process import module_locations

_ATOMS = frozenset({bool, bytes, float, int, str, type(None), types.CodeType, types.FrameType})
# Their objects lead to the worker itself, and from there to the data of other tasks.
_MACHINERY = frozenset({"asyncio", "dask", "distributed", "logging", "runners"})


class Reseeder:
    """Seeds generators from the system's entropy, before a worker's first task and after any later import.

    A worker `in_driver` shares its modules with the main program, so only unpickled copies are seeded.
    """

    def __init__(self, in_driver: bool = False) -> None:
        self._in_driver = in_driver
        self._seeded: tuple[int, int] | None = None

    def refresh(self, state: Any) -> None:
        """Call before each task. `state` holds the functions that the task will call."""
        now = id(state), len(sys.modules)
        if state is None or now == self._seeded:
            return
        modules = {
            name: object.__getattribute__(module, "__dict__")  # Plain access would wake a lazy module.
            for name, module in sys.modules.copy().items()
            if issubclass(type(module), types.ModuleType)
        }
        seen = set(map(id, modules.values()))
        found = list(_reachable([state], seen, self._in_driver))
        if not self._in_driver:
            found += _reachable(_users_globals(modules, found), seen, False)
            _seed_globals()
        _seed(found)
        self._seeded = now


def _package(value: Any) -> str:
    owner = value if issubclass(type(value), type | types.FunctionType) else type(value)
    return str(getattr(owner, "__module__", "")).partition(".")[0]


def _users_globals(modules: dict[str, dict[str, Any]], sent: list[Any]) -> Iterator[Any]:
    """The globals of the modules that are not installed, and of the packages of what was `sent`."""
    own = module_locations([])
    packages = set(map(_package, sent)) - sys.stdlib_module_names - {"__main__", "numpy"}
    for name, namespace in modules.items():
        package = name.partition(".")[0]
        if (name in own or package in packages) and package not in _MACHINERY:
            yield from list(namespace.values())


def _reachable(roots: Iterable[Any], seen: set[int], in_driver: bool) -> Iterator[Any]:
    """The objects that `roots` hold, at any depth, short of other modules. No code of theirs is run."""
    while roots:
        level = []
        for value in roots:
            if type(value) not in _ATOMS and id(value) not in seen:
                seen.add(id(value))
                if not (_package(value) in _MACHINERY or (in_driver and _is_imported(value))):
                    level.append(value)
        yield from level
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
            # Its bit generator is among the values, but it also keeps one normal draw in hand.
            value.set_state({**value.get_state(legacy=False), "has_gauss": 0})
