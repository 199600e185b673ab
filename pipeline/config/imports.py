"""The Python objects that YAML names as `module:name`."""

from __future__ import annotations

import importlib
import os
import re
import sys
from types import ModuleType
from typing import Any

from pipeline.config.local import local_name
from pipeline.config.tree import Origin
from pipeline.errors import DefinitionError, describe_exception, did_you_mean

_DOTTED = re.compile(r"\w[\w-]*(\.\w[\w-]*)*")


def import_object(reference: str, folder: str, origin: Origin) -> Any:
    """What `reference` names, in a module that lies in `folder` or else is installed."""
    name, colon, attributes = reference.rpartition(":")
    if not name or not _DOTTED.fullmatch(attributes):
        guess = ":".join(reference.rsplit(".", 1))
        example = (
            guess if not colon and guess != reference and _DOTTED.fullmatch(reference) else "model:prepare"
        )
        raise origin.refuse(f'"{reference}" must have the form module:name, such as "{example}"')
    found: Any = import_module(name, folder, origin)
    for attribute in attributes.split("."):
        if not hasattr(found, attribute):
            offered = [each for each in dir(found) if each[0] != "_" and callable(getattr(found, each, None))]
            raise origin.refuse(f'{name} has no "{attribute}"; {did_you_mean(attribute, offered)}')
        found, name = getattr(found, attribute), f"{name}.{attribute}"
    return found


def import_module(name: str, folder: str, origin: Origin) -> ModuleType:
    """The module with a dotted name, or at a path that ends in `.py`."""
    written = name
    if name.endswith(".py"):
        path = os.path.normpath(os.path.join(origin.folder, os.path.expanduser(name)))
        folder, name = os.path.split(path.removesuffix(".py"))
    if not _DOTTED.fullmatch(name):
        raise origin.refuse(f'"{written}" is neither the name of a module nor the path of a .py file')
    # The file may be younger than the listing of its folder that Python remembers.
    if (finder := sys.path_importer_cache.get(folder)) is not None:
        getattr(finder, "invalidate_caches", lambda: None)()
    full = local_name(folder, name)
    try:
        return importlib.import_module(full)
    except DefinitionError:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{full}.".startswith(f"{error.name}."):
            hint = did_you_mean(name, _modules(folder))
            hint = f"; {hint}" if hint.endswith("?") else ""
            raise origin.refuse(f'there is no module "{written}", in {folder} or installed{hint}') from None
        raise origin.refuse(f'importing "{written}" failed: {describe_exception(error)}') from error


def put_on_path(folder: str) -> None:
    """For the CLI: import from `folder` as a script there would, unless that hides a module in use."""
    if not any(name in sys.modules or name in sys.stdlib_module_names for name in _modules(folder)):
        sys.path.insert(0, folder)


def _modules(folder: str) -> list[str]:
    try:
        with os.scandir(folder) as entries:
            return [
                entry.name.removesuffix(".py")
                for entry in entries
                if entry.name.endswith(".py")
                or (entry.is_dir() and os.path.exists(os.path.join(entry.path, "__init__.py")))
            ]
    except OSError:
        return []
