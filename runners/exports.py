"""Imports a package's public names on first use, so that a program loads only what it needs."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Mapping
from typing import Any


def export_lazily(package: str, places: Mapping[str, str]) -> None:
    """Make `package` import each name in `places` when it is first used.

    `places` gives each name's submodule, followed by `:Name` if it has another name there, or by `:*` if it
    is the submodule itself.

    The package also imports them under `TYPE_CHECKING`, for editors and type checkers.
    """
    namespace = vars(sys.modules[package])

    def find(name: str) -> Any:
        if name not in places:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module, _, original = places[name].partition(":")
        found = importlib.import_module(f"{package}.{module}")
        namespace[name] = found if original == "*" else getattr(found, original or name)
        return namespace[name]

    namespace.update(__getattr__=find, __dir__=lambda: sorted({*namespace, *places}))
