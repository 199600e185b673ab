"""Imports the modules beside a YAML file as a private package, so that their names clash with no others.

The package's name encodes the folder. A worker process that unpickles one of its functions therefore imports
this module first, and can then find the function's module from the name alone.
"""

from __future__ import annotations

import builtins
import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

__path__: list[str] = []
_OURS = ("pipeline", "runners")


def local_name(folder: str, name: str) -> str:
    """The name to import for the module `name`: a private one if it lies in `folder` and needs one."""
    top = name.partition(".")[0]
    here = PathFinder.find_spec(top, [folder]) if top else None
    if here is None:
        return name
    try:
        ordinary = importlib.util.find_spec(top)
    except ValueError:
        ordinary = ModuleSpec(top, None)
    # As for Python itself, a folder without __init__.py hides nothing: it may well hold data.
    if ordinary is not None and (here.origin is None or _same_file(here.origin, ordinary.origin)):
        return name
    spelt = re.sub(rb"[^A-Za-z0-9]", lambda found: b"_%02x" % found[0][0], os.fsencode(folder))
    return f"{__name__}.{spelt.decode()}.{name}"


def _same_file(path: str, other: str | None) -> bool:
    return other is not None and os.path.realpath(path) == os.path.realpath(other)


def _folder(name: str) -> str:
    spelt = name.removeprefix(f"{__name__}.").partition(".")[0].encode()
    return os.fsdecode(re.sub(rb"_(..)", lambda found: bytes([int(found[1], 16)]), spelt))


class _ProjectFinder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if not name.startswith(f"{__name__}."):
            return None
        if name.rpartition(".")[0] == __name__:
            package = ModuleSpec(name, None, is_package=True)
            package.submodule_search_locations = [_folder(name)]
            return package
        spec = PathFinder.find_spec(name, path)
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


class _Loader(SourceFileLoader):
    """Gives a module an `import` statement that looks in its own folder first."""

    def exec_module(self, module: ModuleType) -> None:
        self._names: dict[str, str] = {}
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": self._import}
        super().exec_module(module)

    def _import(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        top, dot, rest = name.partition(".")
        if level == 0 and top not in self._names:
            self._names[top] = local_name(_folder(self.name), top)
        local = top if level else self._names[top]
        if top in _OURS:
            # The name means the library, unless something is asked of it that the library lacks.
            library = importlib.import_module(top)
            if dot or all(_offers(library, wanted) for wanted in fromlist or ()):
                local = top
        # A tokenize.py that imports tokenize does not mean itself.
        if local == top or (local == self.name and not self.is_package(self.name)):
            return builtins.__import__(name, globals, locals, fromlist or (), level)
        module = builtins.__import__(local + dot + rest, globals, locals, fromlist or ())
        return module if fromlist else sys.modules[local]


def _offers(package: ModuleType, name: str) -> bool:
    return name == "*" or hasattr(package, name) or bool(PathFinder.find_spec(name, package.__path__))


sys.meta_path.insert(0, _ProjectFinder())
