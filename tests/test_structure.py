"""The source tree stays easy to find one's way in."""

import ast
import collections
import graphlib
from pathlib import Path

ROOT = Path(__file__).parent.parent
FILES = [file for package in ("pipeline", "runners") for file in (ROOT / package).rglob("*.py")]
TREES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        file.read_bytes()
    )
    for file in FILES
}


def imported_by(tree):
    """Imports inside functions and under `TYPE_CHECKING` count too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            inner = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in TREES else node.module for name in inner)


def test_no_files_import_each_other_in_a_circle():
    graph = {name: set(imported_by(tree)) & set(TREES) for name, tree in TREES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)


def test_no_folder_has_more_than_twenty_modules():
    sizes = collections.Counter(file.parent for file in FILES if file.name != "__init__.py")
    assert {folder: size for folder, size in sizes.items() if size > 20} == {}


def test_a_class_name_means_one_thing():
    homes = collections.defaultdict(list)
    for name, tree in TREES.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(name)
    assert {name: modules for name, modules in homes.items() if len(modules) > 1} == {}
