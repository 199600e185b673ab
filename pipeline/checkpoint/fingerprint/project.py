"""`Project` tells the user's own code, which is fingerprinted, from the code of libraries."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import os
import re
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pipeline.checkpoint.fingerprint.bytecode import Import, summarize
from pipeline.definition.declaration import PACKAGE_FOLDER

_OURS = (PACKAGE_FOLDER, os.path.join(os.path.dirname(PACKAGE_FOLDER[:-1]), "runners", ""))
_STANDARD = (os.path.dirname(os.__file__) + os.sep, "<frozen")
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]([^/\\.]+)")
_HEAP_TYPE = 1 << 9
_NEVER_THE_USERS = ("jax", "numpy")


def namespace(module: types.ModuleType) -> dict[str, Any]:
    """Return a module's variables without loading it, as the usual access would do to a lazy module."""
    return object.__getattribute__(module, "__dict__")  # type: ignore[no-any-return]


def _installed(file: str) -> re.Match[str] | None:
    """Matches the path of the installed package that holds `file`, with the package's name as its group."""
    if found := _INSTALLED.match(file):
        return found
    for folder in sys.path:
        if folder and file.startswith(folder + os.sep) and (names := _packages_in(folder)):
            found = re.match(rf"{re.escape(folder + os.sep)}([^/\\.]+)", file)
            if found and found[1] in names:
                return found
    return None


@functools.cache
def _packages_in(folder: str) -> frozenset[str]:
    """Return the names of the packages that `pip install --target` has put in `folder`.

    The project's own code may be in the same folder.
    """
    records = (record.read_text("utf-8") for record in Path(folder).glob("*.dist-info/RECORD"))
    return frozenset(name for text in records for name in re.findall(r"^\w+", text, re.MULTILINE))


class Project:
    """The user's own code: everything outside the standard library, pipectl and the installed packages.

    A package that holds one of the stage's `functions` counts too, since a project may be installed.
    """

    def __init__(self, functions: list[types.FunctionType]) -> None:
        files = [function.__code__.co_filename for function in functions]
        self._packages = {found[1] for file in files if (found := _installed(file))}
        self._packages.difference_update(_NEVER_THE_USERS)
        self._classes: dict[type, bool] = {}
        self._modules: dict[Path, tuple[bytes, list[Path]]] = {}
        own = [file for file in files if self.has_file(file) and os.path.isfile(file)]
        self._folder = _top_folder(os.path.dirname(os.path.abspath(own[0]))) if own else os.getcwd()

    def has_file(self, file: str) -> bool:
        if file.startswith(_OURS):
            return False
        found = _installed(file)
        return found[1] in self._packages if found else not file.startswith(_STANDARD)

    def has_module(self, module: types.ModuleType) -> bool:
        variables = namespace(module)
        name = variables.get("__name__", "")
        file = variables.get("__file__") or next(iter(variables.get("__path__", ())), None)
        if file is not None:
            return self.has_file(file) and not file.endswith((".so", ".pyd"))
        # A notebook has no file, and nor has a module that native code made.
        top = name.partition(".")[0]
        return top not in sys.stdlib_module_names and (top == name or top not in sys.modules)

    def has_class(self, kind: type) -> bool:
        if kind not in self._classes:
            # A library may derive a class from the project's, as `flax.linen.remat` does.
            self._classes[kind] = self._defines(kind) or any(map(self.has_class, kind.__bases__))
        return self._classes[kind]

    def _defines(self, kind: type) -> bool:
        module = sys.modules.get(kind.__module__)
        if module is not None and kind.__module__ != "builtins":
            return self.has_module(module)
        # It was made by `exec`, or by native code.
        package = kind.__module__.partition(".")[0]
        is_native = not kind.__flags__ & _HEAP_TYPE or type(vars(kind).get("__new__")) is type(len)
        return not is_native and (package == "builtins" or package not in sys.modules)

    def relative(self, path: str) -> str:
        """`path` in a form that stays the same when the project's folder is moved."""
        inside = path.startswith(self._folder) and path[len(self._folder) :][:1] in ("", os.sep)
        return f"<project>{path[len(self._folder) :]}" if inside else path

    def imported(self, imports: tuple[Import, ...], importer: str) -> list[bytes]:
        """A digest of each of the project's files that `imports` lead to, whether or not it is loaded yet."""
        digests: dict[Path, bytes] = {}
        pending = [file for each in imports for file in self._files(each, importer)]
        while pending:
            if (file := pending.pop()) not in digests and str(file) != importer:
                if file not in self._modules:
                    self._modules[file] = self._read(file)
                digests[file], further = self._modules[file]
                pending += further
        return sorted(digests.values())

    def loaded(self, imports: tuple[Import, ...], package: str | None) -> Iterator[dict[str, Any]]:
        """Yield the variables of each project module in `imports` that was loaded before any run."""
        for each in imports:
            if package or not each.level:
                name = importlib.util.resolve_name("." * each.level + each.module, package)
                for full in filter(_was_loaded, (name, *(f"{name}.{inner}" for inner in each.names))):
                    if (module := sys.modules.get(full)) and self.has_module(module):
                        yield namespace(module)

    def _read(self, file: Path) -> tuple[bytes, list[Path]]:
        """A module's digest, and the files that it leads to."""
        if installed := _installed(str(file)):
            # Compiling a large package takes far longer than reading all of it.
            top = Path(installed[0])
            further = [*top.rglob("*.py")] if file == top / "__init__.py" else [top / "__init__.py"]
            return hashlib.sha256(file.read_bytes()).digest(), [each for each in further if each.is_file()]
        summary = summarize(compile(file.read_bytes(), file, "exec", dont_inherit=True, optimize=2))
        return summary.digest, [found for each in summary.imports for found in self._files(each, str(file))]

    def _files(self, statement: Import, importer: str) -> Iterator[Path]:
        beside = Path(importer).absolute().parents
        parts = statement.module.split(".") if statement.module else []
        # The modules beside a YAML file import one another, whether or not their folder is on the path.
        folders = [beside[max(statement.level - 1, 0)]]
        if not statement.level:
            folders += [Path(place).parent for place in _places(parts[0]) if self.has_file(place)]
        modules = [parts[:length] for length in range(1, len(parts) + 1)]
        for folder in folders:
            bases = [folder.joinpath(*each) for each in [*modules, *([*parts, n] for n in statement.names)]]
            files = [file for base in bases for file in (Path(f"{base}.py"), base / "__init__.py")]
            yield from (file for file in files if self.has_file(str(file)) and file.is_file())


@functools.cache
def _was_loaded(module: str) -> bool:
    """Whether `module` was already imported when this was first asked.

    The answer is cached, so that a run that imports the module later does not change its own fingerprint.
    """
    return module in sys.modules


def _places(package: str) -> list[str]:
    """The folders or the file of a top-level module, found without importing it."""
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return []
    if spec is None or not (spec.has_location or spec.submodule_search_locations):
        return []
    return [os.path.join(each, "") for each in spec.submodule_search_locations or ()] or [str(spec.origin)]


@functools.cache
def _top_folder(folder: str) -> str:
    for each in (Path(folder), *Path(folder).parents[:-1]):
        if (each / "pyproject.toml").exists() or (each / ".git").exists():
            return str(each)
    while os.path.exists(os.path.join(folder, "__init__.py")):
        folder = os.path.dirname(folder)
    return folder
